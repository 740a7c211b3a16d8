"""The base of the samplers that batch by length. They can resume with another size of batch."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ._checks import MAX_SIZE, integer, read_state
from ._permutation import Indices, Permutation
from ._resumable import Cursor, Resizes, ResumableSampler

Order = Permutation | Indices


class Batches(Protocol):
    """An epoch's batches for all ranks, in the order in which they are dealt."""

    def __len__(self) -> int: ...

    def __getitem__(self, position: int, /) -> Indices: ...


class LengthBatchSampler(ResumableSampler[list[int]]):
    """Cuts each epoch's shuffled samples into batches.

    A position among batches of one size means nothing among those of another. So after such a
    resume the samples that are left are cut anew, and the state lists the epoch's earlier sizes.
    """

    _SIZE_KEY: ClassVar[str]  # the setting that says how large a batch is
    _lengths: Indices

    @property
    def drop_last(self) -> bool:
        """Frameworks look for this, since torch's `BatchSampler` has it."""
        return self._share.drop_last

    def state_dict(self) -> dict[str, Any]:
        state, resizes = super().state_dict(), self._cursor.resizes
        return {**state, "version": 2, "resizes": resizes} if resizes else state

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        cursor, size = self._read_state(state_dict)
        count = self._count_for(cursor, size)
        integer("the state's position", cursor.position, 0, count)
        if size != self._settings[self._SIZE_KEY] and cursor.position:
            if cursor.position == count:
                cursor = Cursor(cursor.epoch, self._count)
            else:
                cursor = Cursor(cursor.epoch, 0, (*cursor.resizes, (size, cursor.position)))
        self._start_at(cursor)

    @abstractmethod
    def _cut(self, order: Order, size: int, epoch: int) -> Batches:
        """Cut the samples in `order` into batches of this size."""

    def _items(self, cursor: Cursor, positions: range) -> Iterator[list[int]]:
        batches = self._batches(cursor)
        return (batches[position % len(batches)].tolist() for position in positions)

    def _count_for(self, cursor: Cursor, size: int | None = None) -> int:
        if cursor.resizes or size not in (None, self._settings[self._SIZE_KEY]):
            return len(self._batches(cursor, size))
        return self._count

    def _batches(self, cursor: Cursor, size: int | None = None) -> Batches:
        order: Order = Permutation(len(self._lengths), self._settings["seed"], cursor.epoch)
        for earlier_size, taken in cursor.resizes:
            order = order[:]
            batches = self._cut(order, earlier_size, cursor.epoch)
            integer("a position in the state's resizes", taken, 0, len(batches))
            is_left = np.ones(len(self._lengths), bool)
            for position in range(taken):
                is_left[batches[position]] = False
            order = order[is_left[order]]
        return self._cut(order, size or self._settings[self._SIZE_KEY], cursor.epoch)

    def _read_state(self, state: object) -> tuple[Cursor, int]:
        """The cursor of a state, and the size of batch that its position counts in."""
        resizes: Resizes = ()
        size = self._settings[self._SIZE_KEY]
        if isinstance(state, Mapping):
            size = integer(f"the state's {self._SIZE_KEY}", state.get(self._SIZE_KEY, size), 1)
            if state.get("version") == 2:  # format 1, with one more key
                rest = {**state, "version": 1}
                state, resizes = rest, _as_resizes(rest.pop("resizes", None))
        epoch, position = read_state(state, {**self._settings, self._SIZE_KEY: size}, MAX_SIZE)
        return Cursor(epoch, position, resizes), size


def as_lengths(lengths: ArrayLike) -> Indices:
    """A checked copy of the samples' lengths."""
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must hold one integer for each sample, not {array.dtype} of shape "
            f"{array.shape}; give durations in frames or milliseconds"
        )
    checked = array.astype(np.int64)
    if checked.size and checked[index := checked.argmin()] < 0:
        raise ValueError(
            f"a length cannot be negative or above 2**63, but lengths[{index}] is {array[index]}"
        )
    return checked


def _as_resizes(saved: Any) -> Resizes:
    try:
        return tuple((integer("", size, 1), integer("", taken, 1)) for size, taken in saved)
    except (TypeError, ValueError):
        raise ValueError(f"the state's resizes must be pairs of counts, not {saved!r}") from None
