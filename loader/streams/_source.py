"""Makes a stream of the user's dataset."""

import itertools
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch.utils.data import IterableDataset

from headrace._core import context, keys
from headrace._core.scoped import as_own_call
from headrace._core.seeds import Key, seeded
from headrace._core.sources import END, SavedState, Source, fingerprint, keeps_state
from headrace._frameworks import hugging_face

from ._stream import COUNT, FLAG, Path, Place, Reader, Stream, this_worker

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@runtime_checkable
class MapStyle(Sized, Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


Input = Iterable[T] | MapStyle[T]

# Seeding takes as long as reading many cheap samples, so it is done once for this many.
_CHUNK = 32


def as_stream(dataset: Input[T]) -> Stream[T]:
    if isinstance(dataset, Stream):
        return dataset
    if isinstance(dataset, IterableDataset):
        return IterableSource(dataset)
    if not isinstance(dataset, Iterator | Mapping | str | bytes):
        if isinstance(dataset, MapStyle):
            return IndexedSource(dataset)
        if isinstance(dataset, Iterable):
            return IterableSource(dataset)
    raise ValueError(
        "a source must be a dataset or a list, which can be read again for every epoch, "
        f"not {reprlib.repr(dataset)}"
    )


class IndexedSource(Stream[T]):
    """A list or a map-style dataset. Its place is the number of samples read."""

    def __init__(self, dataset: MapStyle[T]) -> None:
        self._dataset, self._size = dataset, len(dataset)
        super().__init__(f"<{self._size} samples>", (range(self._size + 1),))

    def _read(self, epoch: int, place: Place, path: Path) -> Reader[T]:
        (count,) = place

        def items() -> Iterator[T]:
            nonlocal count
            if hasattr(self._dataset, "set_epoch"):
                as_own_call(self._dataset.set_epoch, epoch)
            # Such a dataset cannot split itself among workers, as an iterable one does.
            number, workers = this_worker()
            for index in self._order(range(number, self._size, workers), epoch, count):
                sample = self._dataset[index]
                count += 1
                yield sample

        return Reader(items(), lambda again: (count - again,))

    def _order(self, indices: range, epoch: int, start: int) -> Iterable[int]:
        """A worker's indices in the order in which it reads them, without the first `start`."""
        return indices[start:]


class IterableSource(Stream[T]):
    """Its place is the dataset's own state, the samples read since, and whether it has ended.

    For a dataset without a state, the first of these is the fingerprint that a replay must reach.
    """

    def __init__(self, dataset: Iterable[T]) -> None:
        self._dataset = dataset
        self._first_state: SavedState | None = None
        is_moved = keeps_state(dataset) or isinstance(dataset, Iterator)
        cursors = [dataset] if is_moved and not hugging_face.is_stream(dataset) else []
        super().__init__("<iterable>", (None, COUNT, FLAG), cursors)

    def _read(self, epoch: int, place: Place, path: Path) -> Reader[T]:
        saved, count, has_ended = place
        source: _Samples[T] | None = None
        is_due = False  # whether to take the dataset's state before the next sample

        def items() -> Iterator[T]:
            nonlocal source, count, has_ended
            if has_ended:
                return
            opened = _Samples[T](self._rewound(), _key_of(epoch, path))
            opened.reset(epoch, SavedState(saved, 1) if isinstance(saved, tuple) else None)
            if count and opened.is_replayed:
                _warn_of_replay(opened.holder, count)
            opened.replay(opened.reads + count, saved if isinstance(saved, int) else None)
            source = opened
            while (sample := opened.read()) is not END:
                count += 1
                yield sample
                if is_due:
                    place_now(False)
            has_ended = 1

        def place_now(again: bool) -> Place:
            nonlocal saved, count, is_due
            if has_ended:
                return None, 0, 1  # its own state may have gone back to the start
            if source and source.is_replayed:
                return source.checksum(count - again), count - again, 0
            is_due = again  # a state taken now would be one sample too late
            if source and count and not again and (state := source.state()):
                saved, count = state.thaw(), 0
            return saved, count - again, 0

        return Reader(items(), place_now)

    def _rewound(self) -> object:
        dataset: Any = self._dataset
        if hugging_face.is_stream(dataset):
            return hugging_face.private_copy(dataset)
        if self._first_state:
            # Many datasets with a state go on from where their last pass left them.
            dataset.load_state_dict(self._first_state.thaw()[0])
        elif keeps_state(dataset):
            iter(dataset)  # which is where some create their state
            self._first_state = SavedState.take(dataset, None, 0)
        return dataset


class _Samples(Source[T]):
    """One pass over an iterable dataset, with a sample for each read.

    A resume reads a window again during a later batch, which has other seeds. So under a `key`, a
    dataset without a state is read in chunks, and each chunk has seeds of its own.
    """

    def __init__(self, dataset: object, key: Key | None) -> None:
        super().__init__(dataset)
        self._key = key
        self._checksums: dict[int, int] = {}  # of the first sample of the last two chunks

    def checksum(self, reads: int) -> int | None:
        return self._checksums.get((reads - 1) // _CHUNK)

    def reset(self, epoch: int | None, saved: SavedState | None = None) -> None:
        with seeded(self._key):
            super().reset(epoch, saved)
        self.is_replayed = not self.has_state or hugging_face.has_shuffle_buffer(self.holder)
        is_chunked = self._key and self.is_replayed
        self._samples = _in_chunks(self.iterator, self._key) if is_chunked else self.iterator

    def _read(self, number: int) -> Any:
        # A `for` over the samples would call `iter()` again, which rewinds some datasets.
        sample = next(self._samples, END)
        if not number % _CHUNK and self.is_replayed:
            self._checksums[number // _CHUNK] = fingerprint(sample)
            self._checksums.pop(number // _CHUNK - 2, None)
        return sample

    def _is_at(self, expected: int | None) -> bool:
        return expected in (None, self.checksum(self.reads))


def _in_chunks(samples: Iterator[T], key: Any) -> Iterator[T]:
    for number in itertools.count():
        chunk: list[T] = []
        try:
            with seeded((*key, number)):
                while len(chunk) < _CHUNK and (sample := next(samples, END)) is not END:
                    chunk.append(sample)
        except Exception:
            yield from chunk
            raise
        yield from chunk
        if len(chunk) < _CHUNK:
            return


def _key_of(epoch: int, path: Path) -> Key | None:
    """None unless a loader seeds the global generators for each batch."""
    if (sample := context.current.get()) is None:
        return None
    batch = sample.batch
    is_seeded = batch.seeded and not (batch.threaded or batch.seeds_samples)
    return keys.source(batch.key, epoch, path) if is_seeded else None


def _warn_of_replay(dataset: object, count: int) -> None:
    warnings.warn(
        f"Resuming reads {count} samples of {type(dataset).__name__} again, which may be slow. "
        "Give it state_dict and load_state_dict, and "
        "leave its shuffling to headrace.streams.shuffle.",
        RuntimeWarning,
        stacklevel=2,
    )
