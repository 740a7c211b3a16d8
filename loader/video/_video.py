"""A video as a sequence of frames."""

import io
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import IO, Any

import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from torchvision.transforms import v2
from xxhash import xxh3_128_digest

from headrace._cache import identity, memo, values
from headrace._cache.code import environment
from headrace._cache.store import key_of
from headrace._config import check_count
from headrace._images.record import clip

from . import _frames
from ._container import BadVideo, check_size, check_whole, video_stream
from ._frames import Index

Pixels = NDArray[np.uint8]
MAX_PIXELS = 8192 * 4320
# A miss stores this many neighbours, so that a few random clips bring a video into the cache.
_STORED_FRAMES = 256


class Video:
    """`video[n]` is frame `n` of a plain decode, as uint8 RGB of shape (C, H, W).

    A slice or a list of numbers gives (T, C, H, W). It keeps no file or decoder open.

    Args:
        source: A path, bytes or a binary file object. It is never taken for a URL.
        size: Resize each frame as torchvision's `Resize(size)` does.
        max_pixels: Larger frames are refused from the file's header.
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | IO[bytes],
        size: int | Sequence[int] | None = None,
        *,
        max_pixels: int = MAX_PIXELS,
    ) -> None:
        check_count("max_pixels", max_pixels, least=1)
        self._size, self._max_pixels = _checked_size(size), max_pixels
        self._source, self._name = _path_or_bytes(source)
        self._status = _status_of(self._source) if isinstance(self._source, str) else None
        with self._opened() as file:
            self._index = self._read_index(file)
            check_size(*self._index.size, max_pixels)

    def __len__(self) -> int:
        return len(self._index.times)

    @property
    def fps(self) -> float:
        """The nominal rate, or the mean one if frames come at uneven times."""
        seconds, nominal = self.timestamps[-1] - self.timestamps[0], self._index.fps
        is_even = abs(seconds * nominal - (len(self) - 1)) < 0.5
        return nominal if is_even or not seconds else (len(self) - 1) / float(seconds)

    @cached_property
    def timestamps(self) -> NDArray[np.float64]:
        """When each frame is shown, in seconds by the file's own clock."""
        numerator, denominator = self._index.tick
        return self._index.times.astype(np.float64) * numerator / denominator

    def __getitem__(self, index: Any) -> torch.Tensor:
        index = index.tolist() if isinstance(index, np.ndarray | torch.Tensor) else index
        if isinstance(index, tuple):
            raise TypeError("a video has one axis: pass a list of frames, and index the result")
        if isinstance(index, slice):
            numbers = list(range(len(self))[index])
        elif isinstance(index, Sequence):
            numbers = [self._number(each) for each in index]
        else:
            return clip.frame_tensor(self._read([self._number(index)])[0])
        if not numbers:
            return torch.empty(0, *next(iter(self)).shape, dtype=torch.uint8)
        return clip.clip_tensor(self._read(numbers))

    def __iter__(self) -> Iterator[torch.Tensor]:
        """It decodes the video once, where indexing would go back to a keyframe for each frame."""
        for _, pixels in self._decode(range(len(self))):
            yield torch.from_numpy(pixels).permute(2, 0, 1)

    def __repr__(self) -> str:
        return f"Video({self._name}, {len(self)} frames)"

    def _number(self, index: Any) -> int:
        if isinstance(index, bool):
            raise TypeError("frames are chosen by their numbers, and not by True and False")
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"{self._name} has {len(self)} frames, and no frame {number}")
        return number % len(self)

    def _read_index(self, file: IO[bytes]) -> Index:
        visit = memo.current()
        key = key_of(self._identity(file, visit), "index") if visit else b""
        if visit and (stored := visit.store.read(key)) is not None:
            return Index(*values.decode(stored))
        check_whole(file)
        with video_stream(file, self._max_pixels) as stream:
            index = _frames.read_index(stream)
        if not len(index.times):
            with video_stream(file, self._max_pixels) as stream:
                index = _frames.counted(stream, index)
        self._check_unchanged(file)
        if visit:
            visit.write(key, values.encode(tuple(index)))
        return index

    def _read(self, numbers: list[int]) -> list[Pixels]:
        wanted = sorted(set(numbers))
        visit = memo.current()
        found = self._through_cache(wanted, visit) if visit else dict(self._decode(wanted))
        return [found[number] for number in numbers]

    def _through_cache(self, wanted: list[int], visit: memo.Visit) -> dict[int, Pixels]:
        found: dict[int, Pixels] = {}
        with self._opened() as file:
            video = key_of(self._identity(file, visit), self._size)
            for number in wanted:
                if (stored := visit.store.read(key_of(video, number))) is not None:
                    found[number] = values.decode(stored)
                visit.count("PyAV", is_hit=stored is not None)
            if not (missing := set(wanted) - found.keys()):
                return found
            numbers, (height, width) = sorted(missing), self._index.size
            if visit.store.has_room(video, 3 * height * width):
                firsts = sorted({number - number % _STORED_FRAMES for number in missing})
                numbers = [
                    n for first in firsts for n in range(len(self))[first : first + _STORED_FRAMES]
                ]
        with suppress(BadVideo):  # Damage beside the wanted frames must not cost them.
            for number, pixels in self._decode(numbers):
                visit.write(key_of(video, number), values.encode(pixels))
                found |= {number: pixels} if number in missing else {}
        return found | dict(self._decode(sorted(missing - found.keys())))

    def _decode(self, numbers: Sequence[int]) -> Iterator[tuple[int, Pixels]]:
        """`numbers` are sorted and distinct."""
        converter, done = VideoReformatter(), 0
        for frames_of in _frames.by_seeking, _frames.from_start:
            if done == len(numbers) or (
                frames_of is _frames.by_seeking and not len(self._index.keyframes)
            ):
                continue
            with self._opened() as file, video_stream(file, self._max_pixels) as stream:
                try:
                    for number, frame in frames_of(stream, self._index, numbers[done:]):
                        pixels = self._resized(_frames.as_pixels(frame, self._index, converter))
                        self._check_unchanged(file)
                        done += 1
                        yield number, pixels
                except _frames.Lost:  # Some keyframes are no place to start from.
                    if frames_of is _frames.from_start:
                        raise

    def _resized(self, pixels: Pixels) -> Pixels:
        if self._size is None:
            return pixels
        frame = torch.from_numpy(pixels).permute(2, 0, 1)
        return np.ascontiguousarray(
            v2.functional.resize(frame, self._size).permute(1, 2, 0).numpy()
        )

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        source = self._source
        with open(source, "rb") if isinstance(source, str) else io.BytesIO(source) as file:
            try:
                self._check_unchanged(file)
                yield file
            except BadVideo as error:
                raise BadVideo(f"cannot read {self._name}: {error}") from None

    def _check_unchanged(self, file: IO[bytes]) -> None:
        if self._status and _status_of(file.fileno()) != self._status:
            raise BadVideo("it has changed since this Video was made")

    def _identity(self, file: IO[bytes], visit: memo.Visit) -> tuple[str, bytes]:
        if isinstance(self._source, str):
            return environment(), visit.digest_of(file.fileno())
        return environment(), xxh3_128_digest(self._source)


def _status_of(file: int | str) -> identity.Status:
    """Without the time of change, which a new link or owner moves too."""
    return identity.status_of(file)[:-1]


def _checked_size(size: Any) -> list[int] | None:
    sides = [] if size is None else list(size) if isinstance(size, Sequence) else [size]
    if size is not None and len(sides) not in (1, 2):
        raise ValueError(f"size must be the shorter side, or a height and a width, not {size!r}")
    for side in sides:
        check_count("size", side, least=1)
    return [*map(int, sides)] or None


def _path_or_bytes(source: Any) -> tuple[str | bytes, str]:
    """With its name for errors. An open file would share its position with every fork."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), "a video in memory"
    if isinstance(source, str | os.PathLike):
        if os.path.exists(source) and not os.path.isfile(source):  # A pipe would block for ever.
            raise OSError(f"cannot read {os.fsdecode(source)}: it is not a regular file")
        return os.path.abspath(os.fsdecode(source)), os.fsdecode(source)
    if (descriptor := identity.descriptor_of(source)) is not None and not source.tell():
        with suppress(OSError, TypeError):  # A file with a name need not be held in memory.
            if identity.status_of(os.fspath(source.name)) == identity.status_of(descriptor):
                return _path_or_bytes(source.name)
    if not (hasattr(source, "read") and isinstance(data := source.read(), bytes)):
        raise TypeError(f"source must be a path, bytes or a binary file, not {source!r}")
    name = getattr(source, "name", None)
    return data, name if isinstance(name, str) else "a video in memory"
