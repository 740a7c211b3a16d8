"""Makes a stream of the user's dataset."""

import copy
import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch.utils.data import IterableDataset

from headrace._core.snapshots import Snapshot, keeps_state, restore, snapshot
from headrace._integrations import hugging_face

from ._stream import COUNT, END, FLAG, Place, Reader, Stream, ended_early, this_worker

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@runtime_checkable
class MapStyle(Sized, Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


Source = Iterable[T] | MapStyle[T]


def as_stream(dataset: Source[T]) -> Stream[T]:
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

    def _read(self, epoch: int, place: Place) -> Reader[T]:
        (count,) = place

        def items() -> Iterator[T]:
            nonlocal count
            _set_epoch(self._dataset, epoch)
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
    """Its place is the dataset's own state if any, the samples read since, and whether it ended."""

    def __init__(self, dataset: Iterable[T]) -> None:
        self._dataset = dataset
        self._first_state: Snapshot | None = None
        is_moved = keeps_state(dataset) or isinstance(dataset, Iterator)
        cursors = [dataset] if is_moved and not hugging_face.is_stream(dataset) else []
        super().__init__("<iterable>", (None, COUNT, FLAG), cursors)

    def _read(self, epoch: int, place: Place) -> Reader[T]:
        saved, count, has_ended = place
        holders: tuple[object, object] | None = None  # the dataset and its iterator, with a state
        is_due = False  # whether to take that state before the next sample

        def items() -> Iterator[T]:
            nonlocal holders, count, has_ended
            if has_ended:
                return
            dataset, samples = self._open(epoch, saved)
            has_state = keeps_state(dataset) or keeps_state(samples)
            is_resumable = has_state and not hugging_face.has_shuffle_buffer(dataset)
            if count and not is_resumable:
                _warn_of_replay(dataset, count)
            # A `for` over the samples would call `iter()` again, which rewinds some datasets.
            if any(next(samples, END) is END for _ in range(count)):
                raise ended_early(type(dataset).__name__)
            holders = (dataset, samples) if is_resumable else None
            while (sample := next(samples, END)) is not END:
                count += 1
                yield sample
                if is_due:
                    place_now(False)
            has_ended = 1

        def place_now(again: bool) -> Place:
            nonlocal saved, count, is_due
            if has_ended:
                return None, 0, 1  # its own state may have gone back to the start
            is_due = again  # a state taken now would be one sample too late
            if holders and count and not again:
                saved, count = snapshot(*holders), 0
            return saved, count - again, 0

        return Reader(items(), place_now)

    def _open(self, epoch: int, saved: Snapshot | None) -> tuple[object, Iterator[T]]:
        dataset: Any = self._dataset
        if hugging_face.is_stream(dataset):
            dataset = hugging_face.private_copy(dataset)
        elif self._first_state:
            # Many datasets with a state go on from where their last pass left them.
            dataset.load_state_dict(copy.deepcopy(self._first_state[0]))
        elif keeps_state(dataset):
            iter(dataset)  # which is where some create their state
            self._first_state = snapshot(dataset, None)
        _set_epoch(dataset, epoch)
        return dataset, restore(dataset, saved, lambda: iter(dataset))


def _set_epoch(dataset: object, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)


def _warn_of_replay(dataset: object, count: int) -> None:
    warnings.warn(
        f"Resuming reads {count} samples of {type(dataset).__name__} again, which may be slow, and "
        "is exact only if they come in the same order. Give it state_dict and load_state_dict, and "
        "leave its shuffling to headrace.streams.shuffle.",
        RuntimeWarning,
        stacklevel=2,
    )
