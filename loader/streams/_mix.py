"""Draws from several streams by weight."""

import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Generic, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from headrace._core.sources import END
from headrace.samplers._checks import word
from headrace.samplers._permutation import random_words
from headrace.samplers._weights import Interleaving, Weights, as_weights

from ._indexed import Loaded
from ._source import Input, as_stream
from ._state import ALL_DRAWS, COUNT, FLAG, Form, Parts, Place, start_of
from ._stream import Reader, Reading, Split, Stream, this_worker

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
    settings = shares, word("seed", seed), on_end
    if len(orders := [each.order for each in sources if isinstance(each, Loaded)]) == len(sources):
        return Loaded(_Mix(orders, *settings))
    return _Mix(sources, *settings)


class _Mix(Stream[T]):
    """Its place is the number of draws, and four things for each source: how often it has run out,
    whether it has yielded since, whether it has left the mix, and its own place."""

    def __init__(self, sources: list[Stream[T]], weights: Weights, seed: int, on_end: OnEnd):
        cursors = [p._cursor for each in sources for p in each._parts() if p._cursor is not None]
        if len(set(map(id, cursors))) < len(cursors):
            raise ValueError(
                "a dataset that keeps its position on itself is in the mix twice, so its two "
                "readers would move each other: make a second one"
            )
        super().__init__(f"mix({sources}, {weights.tolist()}, seed={seed}, on_end={on_end!r})")
        self._sources, self._weights, self._seed, self._on_end = sources, weights, seed, on_end
        self._is_order = sources[0]._is_order

    def _form(self, is_old: bool) -> Form:
        return COUNT, Parts((COUNT, FLAG, FLAG, each._form(is_old)) for each in self._sources)

    def _with_split(self, split: Split) -> Stream[T]:
        sources = [source._with_split(split) for source in self._sources]
        return _Mix(sources, self._weights, self._seed, self._on_end)

    def _read(self, reading: Reading, place: Place) -> Reader[T]:
        draws, places = place[0], list(place[1])
        parts = [
            _Part(source, replace(reading, path=(*reading.path, number)), places[number])
            for number, source in enumerate(self._sources)
        ]
        moved: set[int] = set()  # the parts whose entry in `places` is out of date
        latest = 0  # the part that was drawn last
        has_run_out = False
        if not reading.path:
            reading.draws.append(lambda: ALL_DRAWS if has_run_out else draws)

        def items() -> Iterator[T]:
            nonlocal draws, latest, has_run_out
            for until, given in (*(() if reading.path else reading.earlier), (0, self._weights)):
                shares, is_last = np.array(given), given is self._weights
                while (is_last or draws < until) and (
                    weights := shares * [not part.has_left for part in parts[: len(shares)]]
                ).any():
                    turns = Interleaving(weights, self._seed, reading.epoch).stream(draws)
                    for latest in turns if is_last else islice(turns, until - draws):
                        moved.add(latest)
                        part = parts[latest]
                        if (sample := next(part.reader.items, END)) is END:
                            self._after_end(latest, parts, shares, reading.is_old)
                            moved.update(range(len(parts)))
                            break
                        draws, part.has_yielded = draws + 1, 1
                        yield sample
                if until == ALL_DRAWS:
                    break
            has_run_out = True

        def place_now(again: bool) -> Place:
            for number in moved:
                places[number] = parts[number].place(again and number == latest)
            moved.intersection_update([latest] if again else [])
            return draws - again, tuple(places)

        return Reader(items(), place_now)

    def _after_end(
        self, number: int, parts: "list[_Part[T]]", shares: Weights, is_old: bool
    ) -> None:
        """A part that has run out starts again, leaves the mix, or makes all of them leave."""
        part = parts[number]
        if not (part.has_yielded or is_old):
            self._refuse_empty(number)
        part.ends += 1
        all_have_ended = all(parts[other].ends for other in np.flatnonzero(shares))
        if self._on_end == "drop" or not part.has_yielded:
            part.has_left = 1
        elif self._on_end != "stop":
            part.restart()
        has_run_out = self._on_end == "stop" and not part.has_left
        if has_run_out or (self._on_end == "restart" and all_have_ended):
            for other in parts:
                other.has_left = 1

    def _refuse_empty(self, number: int) -> None:
        worker, workers = (0, 1) if self._is_order else this_worker()
        problem = f"source {number} of a mix, {self._sources[number]}, yields nothing"
        if workers > 1 and len(self._sources) > 1:
            raise RuntimeError(
                f"{problem} in worker {worker} of {workers}, so the mix cannot keep its weights. "
                "Give each source at least a shard for each worker, or use fewer workers."
            )
        if workers == 1 and self._on_end != "drop":
            raise RuntimeError(f"{problem}, so the mix cannot keep its weights: give it weight 0")


class _Part(Generic[T]):
    """One source, during one pass over the mix."""

    def __init__(self, source: Stream[T], reading: Reading, place: Place) -> None:
        self._source, self._reading = source, reading
        self.ends, self.has_yielded, self.has_left, inner = place
        self.reader = self._open(inner)

    def restart(self) -> None:
        start = start_of(self._source._form(self._reading.is_old))
        self.reader, self.has_yielded = self._open(start), 0

    def place(self, again: bool) -> Place:
        return self.ends, self.has_yielded, self.has_left, self.reader.place(again)

    def _open(self, place: Place) -> Reader[T]:
        # A source that starts again is told an unrelated epoch, so that its order is new.
        # That has 31 bits, which any generator takes as a seed.
        unrelated = int(random_words(1, self._reading.epoch, self.ends)[0]) >> 33
        reading = replace(self._reading, epoch=unrelated) if self.ends else self._reading
        return self._source._read(reading, place)
