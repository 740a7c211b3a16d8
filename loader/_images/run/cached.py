"""A renderer that reads and fills the cache.

An entry holds a decoded image, after a leading resize and centre crop if there are any. Those are
part of its key, and run in the same way on a miss, so the cache never changes a batch.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import ImageFile

from headrace._cache import identity
from headrace._cache.code import environment
from headrace._cache.memo import FROM_CACHE
from headrace._cache.store import Store, key_of
from headrace._images.codecs.files import File, Info, Name
from headrace._images.kernels import geometry, tensors
from headrace._images.pixels import Array, Box, Pixels, Shape, Size, as_array, cropped
from headrace._images.plan import Cut, fold_crops
from headrace._images.program import Op, crop_op
from headrace._images.run.cpu import Renderer, Report, apply, read_file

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
        self._sides: set[int] = set()

    def admit(self, image: Any, name: Name, report: Report) -> File | None:
        """A new file that is no plain JPEG is decoded now, so a bad one fails in its dataset."""
        file = self._known(image, name, report)
        if file.is_plain_jpeg:
            return file
        key = self._key(file, "what loading adds")
        added: Info | None
        if (verdict := self._store.read(key)) is not None:
            added = json.loads(verdict.tobytes())
        else:
            added = file.try_loading()
            self._store.write(key, json.dumps(added).encode(), report.notices.append)
        image.info.update(added or {})
        return None if added is None else file

    def _known(self, image: Any, name: Name, report: Report) -> File:
        """A stamp leads to the file's digest, and to whether it is a plain JPEG."""
        descriptor = identity.descriptor_of(image.fp)
        if descriptor is None or not (stamp := identity.stamp_of(descriptor)):
            return read_file(image, name)
        key, path = key_of(stamp, "image"), image.fp.name
        if isinstance(path, str | os.PathLike) and (known := self._store.read(key)) is not None:
            file = File(os.path.abspath(path), image.height, image.width, name, bool(known[0]))
            file.digest = known[1:].tobytes()
            return file
        file = read_file(image, name)
        if stamp == identity.stamp_of(descriptor):
            self._store.write(key, bytes([file.is_plain_jpeg]) + file.digest, report.notices.append)
        return file

    def _windows(
        self, cuts: Sequence[Cut], report: Report
    ) -> Iterator[tuple[int, Pixels, Sequence[Op], str]]:
        to_store: dict[bytes, list[tuple[int, _Head]]] = {}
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
                best = self._worth_storing(heads) if heads else None
                if best and self._store.has_room(
                    entry := self._key_for(best), math.prod(best.shape)
                ):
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
            self._store.write(entry, whole.data, report.notices.append)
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
        data = self._store.read(self._key_for(head), top * row_bytes, height * row_bytes)
        if data is None:
            return None
        return data.reshape(height, whole_width, channels)[:, left : left + width]

    def _key_for(self, head: _Head) -> bytes:
        source, window, ops = head.cut
        assert isinstance(source.content, File)
        steps = [(op.kernel.name, op.own, op.shared) for op in ops]
        return self._key(source.content, (source.shape, window, steps))

    def _key(self, file: File, content: object) -> bytes:
        return key_of(self._decoders, file.digest, ImageFile.LOAD_TRUNCATED_IMAGES, content)

    @cached_property
    def _decoders(self) -> str:
        return f"{environment()} {self.windows.uses_dali}"
