"""Makes a stream of the user's dataset."""

import itertools
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from headrace._core import context, keys
from headrace._core.seeds import Key, seeded
from headrace._core.sources import END, SavedState, Source, fingerprint, keeps_state
from headrace._frameworks import hugging_face
from headrace.samplers._ranks import Claim, Ranks

from ._indexed import Indices, Loaded, MapStyle, described, key_of
from ._state import COUNT, FLAG, Form, Place
from ._stream import Reader, Reading, Split, Stream, this_worker

T = TypeVar("T")
Input = Iterable[T] | MapStyle[T]
# This many samples share their seeds and a checksum. Saved states depend on it.
_CHUNK = 32


def split(source: Input[T], num_replicas: int | None = None, rank: int | None = None) -> Stream[T]:
    """One rank's share of a source. The shares of a list differ by at most one sample.

    Args:
        source: an iterable dataset, a map-style dataset, a list or a stream. It must be the same
            on all ranks.
        num_replicas, rank: by default the loader's or the job's, as they are when it is read.
            With `num_replicas=1`, the source is this rank's own already.
    """
    stream = as_stream(source)
    if stream._splits():
        raise ValueError(f"{stream} is split among ranks already")
    return stream._with_split(Split(Claim.checked(rank, num_replicas)))


def as_stream(dataset: Input[T]) -> Stream[T]:
    if isinstance(dataset, Stream):
        return dataset
    if isinstance(dataset, IterableDataset):
        return IterableSource(dataset)
    if not isinstance(dataset, Iterator | Mapping | str | bytes):
        if isinstance(dataset, MapStyle):
            return Loaded(Indices(dataset))
        if isinstance(dataset, Iterable):
            return IterableSource(dataset)
    raise ValueError(
        "a source must be a dataset or a list, which can be read again for every epoch, "
        f"not {reprlib.repr(dataset)}"
    )


class IterableSource(Stream[T]):
    """Its place is the dataset's own state, the samples read since, and whether it has ended.

    For a dataset without a state, the first of these is the fingerprint that a replay must reach.
    One that is split also counts all of its samples.
    """

    def __init__(self, dataset: Iterable[T], split: Split | None = None) -> None:
        self._dataset, self._split = dataset, split
        self._first_state: SavedState | None = None
        is_moved = keeps_state(dataset) or isinstance(dataset, Iterator)
        self._cursor = dataset if is_moved and not hugging_face.is_stream(dataset) else None
        super().__init__(described("<iterable>", split))

    def _form(self, is_old: bool) -> Form:
        return None, COUNT, FLAG, *([COUNT] if self._description != "<iterable>" else [])

    def _with_split(self, split: Split) -> Stream[T]:
        return IterableSource(self._dataset, split)

    def _read(self, reading: Reading, place: Place) -> Reader[T]:
        saved, count, has_ended, total = (*place, 0)[:4]
        source: _Samples[T] | None = None
        is_due = False  # whether to take the dataset's state before the next sample

        def items() -> Iterator[T]:
            nonlocal source, count, has_ended, total
            if has_ended:
                return
            opened = self._opened(reading, total - count)
            opened.reset(reading.epoch, SavedState(saved, 1) if isinstance(saved, tuple) else None)
            if count and opened.is_replayed:
                _warn_of_replay(opened.holder, count)
            opened.replay(opened.reads + count, saved if isinstance(saved, int) else None)
            source = opened
            while (sample := opened.read()) is not END:
                count, total = count + 1, total + 1
                yield sample
                if is_due:
                    own_place(False)
            has_ended = 1

        def own_place(again: bool) -> Place:
            nonlocal saved, count, is_due
            if has_ended:
                return None, 0, 1  # its own state may have gone back to the start
            if source and source.is_replayed:
                return source.checksum(count - again), count - again, 0
            is_due = again  # a state taken now would be one sample too late
            if source and count and not again and (state := source.state()):
                saved, count = state.thaw(), 0
            return saved, count - again, 0

        return Reader(items(), lambda again: (*own_place(again), total - again)[: len(place)])

    def _opened(self, reading: Reading, done: int) -> "_Samples[T]":
        dataset, ranks = self._rewound(), self._split.ranks if self._split else Ranks(0, 1)
        if ranks.num_replicas > 1 and hugging_face.is_stream(dataset):
            dataset, ranks = hugging_face.own_share(dataset, *ranks), Ranks(0, 1)
        if ranks.num_replicas == 1:
            return _Samples(dataset, key_of(reading), ranks, done)
        # All ranks must read one order, so they get the same draws. Threads cannot be given any.
        is_threaded = (sample := context.current.get()) and sample.batch.threaded
        key = keys.split_source(this_worker()[0], reading.epoch, reading.path)
        return _Samples(dataset, None if is_threaded else key, ranks, done)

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

    def __init__(self, dataset: object, key: Key | None, ranks: Ranks, done: int) -> None:
        super().__init__(dataset)
        self._key, self._ranks, self._done = key, ranks, done
        self._checksums: dict[int, int] = {}  # of the first sample of the last two chunks

    def checksum(self, reads: int) -> int | None:
        return self._checksums.get((reads - 1) // _CHUNK)

    def reset(self, epoch: int | None, saved: SavedState | None = None) -> None:
        with seeded(self._key):
            super().reset(epoch, saved)
        self.is_replayed = not self.has_state or hugging_face.has_shuffle_buffer(self.holder)
        samples = hugging_face.rows_or_failures(self.holder, self.iterator)
        if is_split := self._ranks.num_replicas > 1:
            samples = _own_samples(samples, self._ranks)
        if self._key and self.is_replayed:
            samples = _in_chunks(samples, self._key, _CHUNK, 0)
        elif self._key and is_split:  # Reading ahead would move its state on.
            samples = _in_chunks(samples, self._key, 1, self._done)
        self._samples = samples

    def _read(self, number: int) -> Any:
        # A `for` over the samples would call `iter()` again, which rewinds some datasets.
        sample = next(self._samples, END)
        if not number % _CHUNK and self.is_replayed:
            self._checksums[number // _CHUNK] = fingerprint(sample)
            self._checksums.pop(number // _CHUNK - 2, None)
        return sample

    def _is_at(self, expected: int | None) -> bool:
        return expected in (None, self.checksum(self.reads))


def _own_samples(samples: Iterator[T], ranks: Ranks) -> Iterator[T]:
    """Ranks take samples in turn. Each reads a whole round, so that their draws stay in step."""
    while True:
        own = END
        for rank in range(ranks.num_replicas):
            if (sample := next(samples, END)) is END:
                break
            own = sample if rank == ranks.rank else own
        if own is not END:
            yield own
        if sample is END:
            return


def _in_chunks(samples: Iterator[T], key: Key, size: int, first: int) -> Iterator[T]:
    for number in itertools.count(first):
        chunk: list[T] = []
        try:
            with context.in_chunk((*key, number)):
                while len(chunk) < size and (sample := next(samples, END)) is not END:
                    chunk.append(sample)
        except Exception:
            yield from chunk
            raise
        yield from chunk
        if len(chunk) < size:
            return


def _warn_of_replay(dataset: object, count: int) -> None:
    warnings.warn(
        f"Resuming reads {count} samples of {type(dataset).__name__} again, which may be slow. "
        "Give it state_dict and load_state_dict, and "
        "leave its shuffling to headrace.streams.shuffle.",
        RuntimeWarning,
        stacklevel=2,
    )
