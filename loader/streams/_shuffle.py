"""Shuffles a stream one window at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from headrace.samplers._checks import integer, word
from headrace.samplers._permutation import Permutation

from ._source import IndexedSource, Input, as_stream
from ._stream import COUNT, Path, Place, Reader, Stream, ended_early

T = TypeVar("T")


def shuffle(stream: Input[T], size: int, *, seed: int = 0) -> Stream[T]:
    """Read a window of `size` samples, yield them in random order, and go on to the next window.

    Args:
        stream: an iterable dataset, a map-style dataset or a list.
        size: the samples in a window. Those of an iterable dataset are held in memory, and are
            read again on resuming.
        seed: with the epoch, the only source of the order.
    """
    source = as_stream(stream)
    size, seed = integer("size", size, 1), word("seed", seed)
    if type(source) is IndexedSource:
        return _ShuffledIndices(source, size, seed)
    return _ShuffledSamples(source, size, seed)


class _ShuffledSamples(Stream[T]):
    """Its place is the source's before the window, the window's number, and its samples yielded."""

    def __init__(self, source: Stream[T], size: int, seed: int) -> None:
        form = source._form, COUNT, range(size)
        super().__init__(_describe(source, size, seed), form, source._cursors)
        self._source, self._window, self._seed = source, size, seed

    def _read(self, epoch: int, place: Place, path: Path) -> Reader[T]:
        before, number, used = place
        source = self._source._read(epoch, before, path)
        after: Place | None = None  # the source's place, between this window and the next

        def items() -> Iterator[T]:
            nonlocal before, number, used, after
            while len(window := list(islice(source.items, self._window))) > used:
                order = Permutation(len(window), self._seed, epoch, number)[used:]
                # Samples are popped from the end, so that each is let go once it is yielded.
                window = [window[index] for index in order[::-1].tolist()]
                while window:
                    used += 1
                    if len(window) == 1:
                        after = source.place(False)
                    yield window.pop()
                (before, number, used), after = place_now(False), None
            if used:
                raise ended_early(self._source)

        def place_now(again: bool) -> Place:
            return (after, number + 1, 0) if after and not again else (before, number, used - again)

        return Reader(items(), place_now)


class _ShuffledIndices(IndexedSource[T]):
    """The same order, from a source that can be read anywhere. So it holds and rereads nothing."""

    def __init__(self, source: IndexedSource[T], size: int, seed: int) -> None:
        super().__init__(source._dataset)
        self._description = _describe(source, size, seed)
        self._window, self._seed = size, seed

    def _order(self, indices: range, epoch: int, start: int) -> Iterable[int]:
        number, used = divmod(start, self._window)
        while window := indices[number * self._window : (number + 1) * self._window]:
            order = Permutation(len(window), self._seed, epoch, number)
            yield from map(window.__getitem__, order.stream(range(used, len(window))))
            number, used = number + 1, 0


def _describe(source: Stream[T], size: int, seed: int) -> str:
    return f"shuffle({source}, {size}, seed={seed})"
