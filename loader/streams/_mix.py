"""Draws from several streams by weight."""

import reprlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Generic, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from headrace._core.sources import END
from headrace.samplers._checks import word
from headrace.samplers._permutation import random_words
from headrace.samplers._weights import Interleaving, Weights, as_weights

from ._source import Input, as_stream
from ._stream import COUNT, FLAG, Path, Place, Reader, Stream, start_of

T = TypeVar("T")

OnEnd = Literal["drop", "stop", "restart", "cycle"]


def mix(
    streams: Sequence[Input[T]], weights: ArrayLike, *, seed: int = 0, on_end: OnEnd = "drop"
) -> Stream[T]:
    """Interleave streams, so that any stretch of samples has their proportions.

    Args:
        streams: iterable datasets, map-style datasets or lists.
        weights: each one's share of the samples, in any scale. One of weight 0 is never read.
        seed: with the epoch, the only source of the order.
        on_end: what happens when a source runs out. "drop" goes on with the others, so that every
            sample comes once. "stop" ends the epoch. "restart" reads it again, until every source
            has run out once. "cycle" reads it again, and the epoch never ends.
    """
    if not isinstance(streams, Sequence):
        raise ValueError(f"streams must be a list of datasets, not {reprlib.repr(streams)}")
    if on_end not in get_args(OnEnd):
        raise ValueError(f"on_end must be one of {get_args(OnEnd)}, not {on_end!r}")
    sources = [as_stream(stream) for stream in streams]
    shares = as_weights(weights, len(sources), "stream")
    return _Mix(sources, shares, word("seed", seed), on_end)


class _Mix(Stream[T]):
    """Its place is the number of draws, and four things for each source: how often it has run out,
    whether it has yielded since, whether it has left the mix, and its own place."""

    def __init__(self, sources: list[Stream[T]], weights: Weights, seed: int, on_end: OnEnd):
        cursors = [dataset for source in sources for dataset in source._cursors]
        if len(set(map(id, cursors))) < len(cursors):
            raise ValueError(
                "a dataset that keeps its position on itself is in the mix twice, so its two "
                "readers would move each other: make a second one"
            )
        super().__init__(
            f"mix({sources}, {weights.tolist()}, seed={seed}, on_end={on_end!r})",
            (COUNT, tuple((COUNT, FLAG, FLAG, source._form) for source in sources)),
            cursors,
        )
        self._sources, self._weights, self._seed, self._on_end = sources, weights, seed, on_end

    def _read(self, epoch: int, place: Place, path: Path) -> Reader[T]:
        draws, places = place[0], list(place[1])
        parts = [
            _Part(source, epoch, places[n], (*path, n)) for n, source in enumerate(self._sources)
        ]
        moved: set[int] = set()  # the parts whose entry in `places` is out of date
        latest = 0  # the part that was drawn last

        def items() -> Iterator[T]:
            nonlocal draws, latest
            while (weights := self._weights * [not part.has_left for part in parts]).any():
                for latest in Interleaving(weights, self._seed, epoch).stream(draws):
                    moved.add(latest)
                    part = parts[latest]
                    if (sample := next(part.reader.items, END)) is END:
                        break
                    draws, part.has_yielded = draws + 1, 1
                    yield sample
                self._after_end(latest, parts)
                moved.update(range(len(parts)))

        def place_now(again: bool) -> Place:
            for number in moved:
                places[number] = parts[number].place(again and number == latest)
            moved.intersection_update([latest] if again else [])
            return draws - again, tuple(places)

        return Reader(items(), place_now)

    def _after_end(self, number: int, parts: "list[_Part[T]]") -> None:
        """A part that has run out starts again, leaves the mix, or makes all of them leave."""
        part = parts[number]
        part.ends += 1
        all_have_ended = all(parts[other].ends for other in np.flatnonzero(self._weights))
        if self._on_end == "drop":
            part.has_left = 1
        elif not part.has_yielded:
            warnings.warn(
                f"Source {number} of a mix yields nothing from its start, so it is left out. "
                "It may have fewer shards than there are workers.",
                RuntimeWarning,
                stacklevel=2,
            )
            part.has_left = 1
        elif self._on_end != "stop":
            part.restart()
        has_run_out = self._on_end == "stop" and not part.has_left
        if has_run_out or (self._on_end == "restart" and all_have_ended):
            for other in parts:
                other.has_left = 1


class _Part(Generic[T]):
    """One source, during one pass over the mix."""

    def __init__(self, source: Stream[T], epoch: int, place: Place, path: Path) -> None:
        self._source, self._epoch, self._path = source, epoch, path
        self.ends, self.has_yielded, self.has_left, inner = place
        self.reader = self._open(inner)

    def restart(self) -> None:
        self.reader, self.has_yielded = self._open(start_of(self._source._form)), 0

    def place(self, again: bool) -> Place:
        return self.ends, self.has_yielded, self.has_left, self.reader.place(again)

    def _open(self, place: Place) -> Reader[T]:
        # A source that starts again is told an unrelated epoch, so that its order is new.
        # That has 31 bits, which any generator takes as a seed.
        unrelated = int(random_words(1, self._epoch, self.ends)[0]) >> 33
        return self._source._read(unrelated if self.ends else self._epoch, place, self._path)
