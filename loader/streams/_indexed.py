"""Streams over lists and map-style datasets, whose order is arithmetic on indices.

Every worker works out the whole order, and then loads its share. So neither the order nor the
proportions of a mix depend on the number of workers.
"""

from collections.abc import Iterable, Iterator, Sized
from itertools import compress, cycle, islice
from typing import Any, Protocol, TypeVar, runtime_checkable

from headrace._core import context, keys
from headrace._core.errors import FailedSample
from headrace._core.scoped import as_own_call
from headrace._core.seeds import Key

from ._state import COUNT, Form, Place
from ._stream import Reader, Reading, Split, Stream, this_worker

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
# Seeding takes as long as reading many cheap samples, so it is done once for this many.
# Saved states depend on it.
_CHUNK = 128


@runtime_checkable
class MapStyle(Sized, Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


class Indices(Stream[Any]):
    """Its place is the number of items so far. In the old order, they are this worker's samples."""

    _is_order = True

    def __init__(self, dataset: MapStyle[Any], split: Split | None = None) -> None:
        self._dataset, self._size, self._split = dataset, len(dataset), split
        super().__init__(described(f"<{self._size} samples>", split))

    def _form(self, is_old: bool) -> Form:
        return (range(self._size + 1),)

    def _with_split(self, split: Split) -> Stream[Any]:
        return Indices(self._dataset, split)

    def _read(self, reading: Reading, place: Place) -> Reader[Any]:
        (count,), dataset = place, self._dataset

        def items() -> Iterator[Any]:
            nonlocal count
            if hasattr(dataset, "set_epoch"):
                as_own_call(dataset.set_epoch, reading.epoch)
            rank, ranks = self._split.ranks if self._split else (0, 1)
            own = range(rank, self._size, ranks)
            if not reading.is_old:
                for index in self._order(own[count:], reading.epoch):
                    count += 1
                    yield dataset, index
                return
            number, workers = this_worker()
            for index in self._old_order(own[number::workers], reading.epoch, count):
                sample = _load((dataset, index))
                count += 1
                yield sample

        return Reader(items(), lambda again: (count - again,))

    def _order(self, positions: range, epoch: int) -> Iterable[int]:
        """The indices at these positions of the whole order."""
        return positions

    def _old_order(self, indices: range, epoch: int, start: int) -> Iterable[int]:
        """A worker's indices in the order in which it reads them, without the first `start`."""
        return indices[start:]


class Loaded(Stream[T]):
    """Loads this worker's share of an order. Its place is the order's, and the samples since."""

    def __init__(self, order: Stream[Any]) -> None:
        super().__init__(order._description)
        self.order, self._sources = order, [order]

    def _form(self, is_old: bool) -> Form:
        return self.order._form(True) if is_old else (self.order._form(False), COUNT)

    def _with_split(self, split: Split) -> Stream[T]:
        return Loaded(self.order._with_split(split))

    def _read(self, reading: Reading, place: Place) -> Reader[T]:
        if reading.is_old:
            return self.order._read(reading, place)
        before, used = place
        order = self.order._read(reading, before)
        own = _share(order.items, self.order._position(before), reading)
        if not (key := reading.rereads and key_of(reading)):
            rest = islice(own, used, None)
            unread = order.place(False)

            def place_now(again: bool) -> Place:
                now = order.place(again)
                return now, used if now == unread else 0

            return Reader(map(_load, rest), place_now)

        def chunks() -> Iterator[T]:
            """What is read again during a later batch must have the draws that it first had."""
            nonlocal before, used
            while pairs := list(islice(own, _CHUNK)):
                with context.in_chunk((*key, self.order._position(before))):
                    samples = [*map(_load, pairs)]
                for sample in samples[used:]:
                    used += 1
                    yield sample
                before, used = order.place(False), 0

        return Reader(chunks(), lambda again: (before, used - again))


def described(source: str, split: Split | None) -> str:
    return f"split({source})" if split and split.own.num_replicas != 1 else source


def key_of(reading: Reading) -> Key | None:
    """None unless a loader seeds the global generators for each batch."""
    if (sample := context.current.get()) is None:
        return None
    batch = sample.batch
    is_seeded = batch.seeded and not (batch.threaded or batch.seeds_samples)
    return keys.source(batch.key, reading.epoch, reading.path) if is_seeded else None


def _share(pairs: Iterator[T], position: int, reading: Reading) -> Iterator[T]:
    """Workers take whole batches in turn, where the items are those of our loader's batches."""
    (number, workers), sample = this_worker(), context.current.get()
    if workers == 1:
        return pairs
    size = len(sample.batch.indices) if sample and not (reading.path or reading.rereads) else 1
    turns = [slot // size == number for slot in range(size * workers)]
    return compress(pairs, islice(cycle(turns), position % len(turns), None))


def _load(pair: tuple[MapStyle[Any], int]) -> Any:
    try:
        return pair[0][pair[1]]
    except Exception as error:
        return FailedSample(error)
