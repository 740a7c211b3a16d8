"""Shuffles a stream one window at a time."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from headrace.samplers._checks import integer, word
from headrace.samplers._permutation import Permutation, random_words

from ._indexed import Indices, Loaded
from ._source import Input, as_stream
from ._state import COUNT, Form, Place
from ._stream import Reader, Reading, Split, Stream, ended_early, read_again, this_worker

T = TypeVar("T")


def shuffle(stream: Input[T], size: int, *, seed: int = 0) -> Stream[T]:
    """Read a window of `size` samples, yield them in random order, and go on to the next window.

    Args:
        stream: an iterable dataset, a map-style dataset or a list.
        size: the samples in a window. Those of an iterable dataset are held in memory, and are
            read again on resuming. The windows of a list come in random order too.
        seed: with the epoch, the only source of the order.
    """
    source = as_stream(stream)
    size, seed = integer("size", size, 1), word("seed", seed)
    if not isinstance(source, Loaded):
        return _Windows(source, size, seed)
    order = source.order
    return Loaded(
        _ShuffledIndices(order, size, seed)
        if type(order) is Indices
        else _Windows(order, size, seed)
    )


class _Windows(Stream[T]):
    """Its place is the source's before the window, the window's number, and its samples yielded."""

    def __init__(self, source: Stream[T], size: int, seed: int) -> None:
        super().__init__(_describe(source, size, seed))
        self._source, self._window, self._seed = source, size, seed
        self._sources, self._is_order = [source], source._is_order

    def _form(self, is_old: bool) -> Form:
        return self._source._form(is_old), COUNT, range(self._window)

    def _with_split(self, split: Split) -> Stream[T]:
        return _Windows(self._source._with_split(split), self._window, self._seed)

    def _position(self, place: Place) -> int:
        return int(place[1] * self._window + place[2])

    def _read(self, reading: Reading, place: Place) -> Reader[T]:
        before, number, used = place
        source = self._source._read(read_again(reading), before)
        # Workers and ranks take neighbouring samples, so one permutation would keep them in step.
        worker = 0 if self._is_order else this_worker()[0]
        rank = max((split.ranks.rank for split in self._splits()), default=0)
        own = (worker, rank) if (worker or rank) and not reading.is_old else ()
        after: Place | None = None  # the source's place, between this window and the next

        def items() -> Iterator[T]:
            nonlocal before, number, used, after
            while len(window := list(islice(source.items, self._window))) > used:
                order = Permutation(len(window), self._seed, reading.epoch, number, *own)[used:]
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


class _ShuffledIndices(Indices):
    """A source that can be read anywhere needs no window to be held, or to be read again."""

    def __init__(self, source: Indices, size: int, seed: int) -> None:
        super().__init__(source._dataset, source._split)
        self._description = _describe(source, size, seed)
        self._window, self._seed = size, seed

    def _with_split(self, split: Split) -> Stream[Any]:
        return _ShuffledIndices(Indices(self._dataset, split), self._window, self._seed)

    def _order(self, positions: range, epoch: int) -> Iterable[int]:
        size, (whole, rest) = self._window, divmod(self._size, self._window)
        numbers = Permutation(whole, self._seed, epoch)
        # The short window starts here, among the others.
        short = int(random_words(1, self._seed, epoch)[0]) % (whole + 1) * size
        while positions:
            if short <= (position := positions[0]) < short + rest:
                first, number = short, whole
            else:
                turn, offset = divmod(position - rest * (position >= short), size)
                first, number = position - offset, int(numbers[turn : turn + 1][0])
            window = range(number * size, min(number * size + size, self._size))
            inside = range(position - first, len(window), positions.step)
            order = Permutation(len(window), self._seed, epoch, number)
            yield from map(window.__getitem__, order.stream(inside))
            positions = positions[len(inside) :]

    def _old_order(self, indices: range, epoch: int, start: int) -> Iterable[int]:
        number, used = divmod(start, self._window)
        while window := indices[number * self._window : (number + 1) * self._window]:
            order = Permutation(len(window), self._seed, epoch, number)
            yield from map(window.__getitem__, order.stream(range(used, len(window))))
            number, used = number + 1, 0


def _describe(source: Stream[T], size: int, seed: int) -> str:
    return f"shuffle({source}, {size}, seed={seed})"
