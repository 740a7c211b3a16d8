"""A renderer that reads and fills the cache.

An entry holds a decoded image, after a leading resize and centre crop if there are any. Those are
part of its key, and run in the same way on a miss, so the cache never changes a batch.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib import metadata
from typing import NamedTuple, cast

import numpy as np
import PIL
import torch
import torchvision
from PIL import ImageFile

from headrace._images.cache.store import FROM_CACHE, Entry, Store
from headrace._images.codecs import dali
from headrace._images.codecs.files import File, Info, Warn
from headrace._images.kernels import geometry, tensors
from headrace._images.pixels import Array, Box, Pixels, Shape, Size, as_array, cropped
from headrace._images.plan import Cut, fold_crops
from headrace._images.program import Op, crop_op
from headrace._images.run.cpu import Renderer, Report, apply

# The size of an entry that says that a file is sound. It holds what loading adds to `Image.info`.
_VERDICT_BYTES = 1000
# A transform that resizes to more different shorter sides than this is taken to draw them.
_MOST_SIDES = 4
_RESIZES = geometry.resize, geometry.other_resize


class _Head(NamedTuple):
    """The start of a cut, which an entry may hold, and what the cut then does with that."""

    cut: Cut
    shape: Shape
    needed: Box
    rest: list[Op]


def _heads(cut: Cut) -> list[_Head]:
    """What may be stored for a cut, the smallest first. The last is the whole image."""
    source, window, ops = cut
    channels, height, width = source.shape
    whole = _Head(Cut(source, (0, 0, height, width), ()), source.shape, window, list(ops))
    # A crop in front of a resize is nearly always a random one.
    if window != whole.cut.window and (ops or not _is_centred(window, (height, width))):
        return [whole]
    size, own, rest = window[2:], [], list(ops)
    # A tensor's resize is stored too, and the pixels become a tensor again after they are read.
    start = rest[:1] if rest and rest[0].kernel is tensors.unchanged else []
    for end, op in enumerate(ops[len(start) :], len(start) + 1):
        if op.kernel in _RESIZES:
            size, own, rest = cast(Size, op.shared[0]), rest[:end], start + rest[end:]
        if op.kernel not in (geometry.transpose, geometry.flip, geometry.pad):
            break
    needed, rest = fold_crops(size, rest)
    if own and _is_centred(needed, size):
        own, size, needed = [*own, crop_op(needed)], needed[2:], (0, 0, *needed[2:])
    head = _Head(Cut(source, window, own), (channels, *size), needed, rest)
    return [whole] if head.cut[1:] == (whole.cut.window, []) else [head, whole]


def _is_centred(box: Box, size: Size) -> bool:
    return abs(2 * box[0] + box[2] - size[0]) <= 1 and abs(2 * box[1] + box[3] - size[1]) <= 1


class CachedRenderer(Renderer):
    def __init__(self, uses_dali: bool, threads: int, store: Store) -> None:
        super().__init__(uses_dali, threads)
        self._store = store
        self._can_write = True
        self._sides: set[int] = set()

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
        self, cuts: Sequence[Cut], report: Report
    ) -> Iterator[tuple[int, Pixels, Sequence[Op], str]]:
        to_store: dict[Entry, list[tuple[int, _Head]]] = {}
        others = []
        for index, cut in enumerate(cuts):
            heads = []
            if isinstance(file := cut.source.content, File):
                heads, file.was_used = _heads(cut), True
            for head in heads:
                if (hit := self._read(head)) is not None:
                    yield index, hit, head.rest, f"decode: worker, {FROM_CACHE}"
                    break
            else:
                best = self._worth_storing(heads) if heads and self._can_write else None
                if best and self._store.has_room(entry := self._entry_for(best)):
                    to_store.setdefault(entry, []).append((index, best))
                else:
                    others.append(index)

        stored = list(to_store.items())
        missing = [
            *(waiting[0][1].cut for _, waiting in stored),
            *(cuts[index] for index in others),
        ]
        for number, pixels, ops, origin in super()._windows(missing, report):
            if number >= len(stored):
                yield others[number - len(stored)], pixels, ops, origin
                continue
            for op in ops:
                pixels = apply(op, pixels)
            entry, waiting = stored[number]
            whole = np.ascontiguousarray(as_array(pixels))
            self._write(entry, whole.data, report.notices.append)
            for index, head in waiting:
                yield index, cropped(whole, head.needed), head.rest, origin

    def _worth_storing(self, heads: list[_Head]) -> _Head:
        """A resize to ever other sizes is a random one, and its results would never be hit."""
        for op in heads[0].cut.ops:
            if op.kernel in _RESIZES and len(self._sides) <= _MOST_SIDES:
                self._sides.add(min(cast(Size, op.shared[0])))
        return heads[0 if len(self._sides) <= _MOST_SIDES else -1]

    def _read(self, head: _Head) -> Array | None:
        """Only the rows that are needed are read."""
        (top, left, height, width), (channels, _, whole_width) = head.needed, head.shape
        row_bytes = whole_width * channels
        data = self._store.read(self._entry_for(head), top * row_bytes, height * row_bytes)
        if data is None:
            return None
        return data.reshape(height, whole_width, channels)[:, left : left + width]

    def _write(self, entry: Entry, data: memoryview, warn: Warn) -> None:
        try:
            if self._can_write:
                self._store.write(entry, data)
        except OSError as error:
            self._can_write = False
            warn(f"The cache in {self._store.folder} takes no more images: {error.strerror}.")

    def _entry_for(self, head: _Head) -> Entry:
        source, window, ops = head.cut
        assert isinstance(source.content, File)
        content = source.shape, window, [(op.kernel.name, op.own, op.shared) for op in ops]
        return self._entry(source.content, content, math.prod(head.shape))

    def _entry(self, file: File, content: object, size: int) -> Entry:
        text = f"{self._versions} {ImageFile.LOAD_TRUNCATED_IMAGES} {content}"
        return Entry(hashlib.sha256(file.digest + text.encode()).digest()[:20], size)

    @cached_property
    def _versions(self) -> str:
        """Everything that could make other pixels from the same file and steps."""
        versions = [metadata.version("headrace"), torch.backends.cpu.get_cpu_capability()]
        libraries = PIL, torch, torchvision, *([dali.library()] if self.windows.uses_dali else [])
        return " ".join([*versions, *(library.__version__ for library in libraries)])
