"""A renderer that reads and fills the cache.

An entry holds an image after the head of its program: the decode, and the leading steps that draw
nothing. Those run in the same way on a miss, so the cache never changes a batch.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib import metadata

import numpy as np
import PIL
import torch
import torchvision
from PIL import ImageFile
from torch import Tensor

from headrace._decode.cache.store import Entry, Store
from headrace._decode.codecs import dali
from headrace._decode.codecs.files import File, Info, Warn
from headrace._decode.pixels import Box
from headrace._decode.program import Program
from headrace._decode.render import Renderer, leading_crops, run_alone
from headrace._decode.routes import FROM_CACHE, settled

# The size of an entry that says that a file is sound. It holds what loading adds to `Image.info`.
_VERDICT_BYTES = 1000


class CachedRenderer(Renderer):
    def __init__(self, uses_dali: bool, threads: int, store: Store) -> None:
        super().__init__(uses_dali, threads)
        self._store = store
        self._can_write = True

    def vouch(self, file: File, warn: Warn) -> Info | None:
        """What loading would add to the file's `info`. None if only Pillow may load it.

        A file that has not been seen before is decoded now, so that a bad one fails in its dataset.
        """
        entry = self._entry(file, "verdict", _VERDICT_BYTES)
        if (verdict := self._store.read(entry, 0, entry.size)) is not None:
            known: Info | None = json.loads(verdict.tobytes())
            return known
        added = file.try_loading()
        if len(json.dumps(added)) > entry.size:
            added = None
        self._write(entry, memoryview(json.dumps(added).encode().ljust(entry.size)), warn)
        return added

    def _windows(
        self, programs: Sequence[Program], ends: Sequence[int], warn: Warn
    ) -> Iterator[tuple[int, Tensor, int]]:
        to_store: dict[Entry, list[int]] = {}
        others = []
        for row, program in enumerate(programs):
            entry = self._entry_for(program)
            box, done = leading_crops(program, ends[row], program.head)
            if entry and (pixels := self._read(entry, program, box)) is not None:
                program.decoded_by = FROM_CACHE
                program.marks = settled(program.marks, program.head.length, FROM_CACHE)
                yield row, pixels, done
            elif entry and self._can_write and self._store.has_room(entry):
                to_store.setdefault(entry, []).append(row)
            else:
                others.append(row)

        entries = list(to_store)
        heads = [programs[rows[0]] for rows in to_store.values()]
        decoded = super()._windows(
            [*heads, *(programs[row] for row in others)],
            [*(program.head.length for program in heads), *(ends[row] for row in others)],
            warn,
        )
        for number, pixels, done in decoded:
            if number >= len(heads):
                yield others[number - len(heads)], pixels, done
                continue
            ops = heads[number].ops[done : heads[number].head.length]
            whole = run_alone(pixels, ops).permute(1, 2, 0).contiguous()
            self._write(entries[number], whole.numpy().data, warn)
            for row in to_store[entries[number]]:
                program = programs[row]
                (top, left, height, width), done = leading_crops(program, ends[row], program.head)
                yield row, whole[top : top + height, left : left + width].permute(2, 0, 1), done

    def _read(self, entry: Entry, program: Program, box: Box) -> Tensor | None:
        """Only the rows of the box are read."""
        top, left, height, width = box
        channels, _, whole_width = program.head.shape
        row_bytes = whole_width * channels
        if (data := self._store.read(entry, top * row_bytes, height * row_bytes)) is None:
            return None
        rows = data.reshape(height, whole_width, channels)
        return torch.from_numpy(rows[:, left : left + width].transpose(2, 0, 1))

    def _write(self, entry: Entry, data: memoryview, warn: Warn) -> None:
        try:
            if self._can_write:
                self._store.write(entry, data)
        except OSError as error:
            self._can_write = False
            warn(f"The cache in {self._store.folder} takes no more images: {error.strerror}.")

    def _entry_for(self, program: Program) -> Entry | None:
        if not isinstance(program.source, File):
            return None
        length, (channels, height, width) = program.head
        ops = [
            (kernel, [np.asarray(value).tolist() for value in own], shared)
            for kernel, own, shared in program.ops[:length]
        ]
        return self._entry(program.source, (channels, ops), channels * height * width)

    def _entry(self, file: File, content: object, size: int) -> Entry:
        text = f"{self._versions} {ImageFile.LOAD_TRUNCATED_IMAGES} {content}"
        return Entry(hashlib.sha256(file.digest + text.encode()).digest()[:20], size)

    @cached_property
    def _versions(self) -> str:
        """Everything that could make other pixels from the same file and steps."""
        versions = [metadata.version("headrace"), torch.backends.cpu.get_cpu_capability()]
        libraries = PIL, torch, torchvision, *([dali.library()] if self.windows.uses_dali else [])
        return " ".join([*versions, *(library.__version__ for library in libraries)])
