"""Saves, restores and replays a sampler, a dataset or a stream. All three resume in this way.

As in torchdata, `state_dict` and `load_state_dict` may be on the object, its iterator, or both.
"""

from __future__ import annotations

import copy
import pickle
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from headrace._core.scoped import as_own_call
from headrace._core.stopwatch import SNAPSHOT, call_as

# The state of the source, and that of its iterator. Either may be None.
Snapshot = tuple[Any, Any]


class SavedState(NamedTuple):
    """A snapshot, and how far into its epoch it was taken.

    With no batches, it is what an earlier epoch left behind.
    """

    # Pickling is far quicker than `deepcopy`, and most snapshots are never looked at.
    frozen: bytes | Snapshot
    batches: int = 0
    samples: int = 0

    @classmethod
    def take(
        cls, source: object, iterator: object, batches: int, samples: int = 0
    ) -> SavedState | None:
        """None if neither the source nor its iterator keeps a state."""
        if not (keeps_state(source) or keeps_state(iterator)):
            return None
        return call_as(SNAPSHOT, lambda: cls.of(_states(source, iterator), batches, samples))

    @classmethod
    def of(cls, states: Snapshot, batches: int = 0, samples: int = 0) -> SavedState:
        try:
            return cls(pickle.dumps(states, pickle.HIGHEST_PROTOCOL), batches, samples)
        except (pickle.PicklingError, AttributeError, TypeError):  # such as a local class
            return cls(copy.deepcopy(states), batches, samples)

    def thaw(self) -> Snapshot:
        """A new copy of the snapshot."""
        frozen = self.frozen
        return pickle.loads(frozen) if isinstance(frozen, bytes) else copy.deepcopy(frozen)


def keeps_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _states(source: Any, iterator: Any) -> Snapshot:
    of_source, of_iterator = keeps_state(source), iterator is not source and keeps_state(iterator)
    return (
        source.state_dict() if of_source else None,
        iterator.state_dict() if of_iterator else None,
    )


T = TypeVar("T")

END: Any = object()  # stands for the end of a source, in place of an item of any type

# A fingerprint reads this many of a container's values, and of an array's or a string's.
_FIELDS, _VALUES = 16, 64


class Source(Generic[T]):
    """One pass over `holder`, in numbered reads.

    A subclass says how to read, and seeds the global generators by the read's number. So a replay
    has the draws of the first reading.
    """

    iterator: Any = None
    epoch: int | None = None
    reads = 0
    _may_be_spent = False

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    @property
    def has_state(self) -> bool:
        return keeps_state(self.holder) or keeps_state(self.iterator)

    def reset(self, epoch: int | None, saved: SavedState | None = None) -> None:
        """Stand at the start of `epoch`, or where `saved` was taken in it."""
        self.epoch, self.reads = epoch, saved.batches if saved else 0
        # A state from the end of an earlier epoch may leave nothing of that epoch to read.
        self._may_be_spent = saved is not None and not saved.batches
        as_own_call(self._restore, *(saved.thaw() if saved else (None, None)))

    def read(self) -> T:
        """The next item, or `END`."""
        number, self.reads = self.reads, self.reads + 1
        item = self._read(number)
        if self._may_be_spent:
            self._may_be_spent = False
            if item is END:
                as_own_call(self._restore, None, None)
                item = self._read(number)
        return item

    def state(self, samples: int = 0) -> SavedState | None:
        """None if neither the holder nor its iterator keeps one."""
        return SavedState.take(self.holder, self.iterator, self.reads, samples)

    def replay(self, reads: int, expected: object) -> None:
        """Read on until there have been `reads`, and raise unless that arrives at `expected`."""
        if self.reads >= reads:
            return
        has_ended = any(self.read() is END for _ in range(self.reads, reads))
        if has_ended or not self._is_at(expected):
            raise RuntimeError(
                f"cannot resume: read again from its start, {type(self.holder).__name__} "
                f"{'holds less' if has_ended else 'gives other items'} than when the state was "
                "saved. It must repeat its order, by the global generators or by a seed and "
                "set_epoch, or else have state_dict and load_state_dict. If it carries a generator "
                "from one epoch to the next, resume with a newly made one."
            )

    def _set_epoch(self) -> None:
        if self.epoch is not None and hasattr(self.holder, "set_epoch"):
            self.holder.set_epoch(self.epoch)

    def _open(self) -> Any:
        return iter(self.holder)

    def _read(self, number: int) -> T:
        raise NotImplementedError

    def _is_at(self, expected: Any) -> bool:
        raise NotImplementedError

    def _restore(self, of_holder: object, of_iterator: object) -> None:
        """The holder gets its epoch and its state in the order in which it first had them."""
        holder, is_from_earlier = self.holder, self._may_be_spent
        if not is_from_earlier:
            self._set_epoch()
        # Its own `__iter__` may need the state first, or may make the cursor that the state is for.
        is_own_iterator, is_loaded = isinstance(holder, Iterator), False
        if of_holder is not None:
            try:
                holder.load_state_dict(copy.deepcopy(of_holder) if is_own_iterator else of_holder)
                is_loaded = True
            except Exception:
                if not is_own_iterator:
                    raise
        if is_from_earlier:
            self._set_epoch()
        self.iterator = self._open()
        if of_holder is not None and is_own_iterator:
            may_have_rewound = self.iterator is holder
            if not is_loaded or (may_have_rewound and not _equal(holder.state_dict(), of_holder)):
                holder.load_state_dict(of_holder)
        if of_iterator is not None:
            self.iterator.load_state_dict(of_iterator)


def fingerprint(samples: object) -> int:
    """A checksum of some of what tells samples apart: their integers and text, or else the rest.

    Floats and pixels come last, as an augmentation that does not repeat is no wrong sample.
    """
    labels: list[object] = []
    rest: list[object] = []
    _collect(samples, labels, rest)
    return zlib.crc32(ascii(labels or rest).encode())


def _collect(value: Any, labels: list[object], rest: list[object]) -> None:
    if type(value) is torch.Tensor and value.layout == torch.strided and value.is_cpu:
        if not value.is_nested:
            is_label = value.dtype in (torch.int32, torch.int64)
            (labels if is_label else rest).append(value.flatten()[:_VALUES].tolist())
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "iuf":
            is_label = value.dtype.kind != "f" and value.itemsize > 1
            (labels if is_label else rest).append(value.flat[:_VALUES].tolist())
    elif isinstance(value, str):  # A path's folder may be another after a restart.
        labels.append(value[-_VALUES:].rpartition("/")[2])
    elif isinstance(value, int):
        labels.append(int(value))
    elif isinstance(value, float | bytes):
        rest.append(value[-_VALUES:] if isinstance(value, bytes) else value)
    elif isinstance(value, Mapping | list | tuple):
        for each in islice(value.values() if isinstance(value, Mapping) else value, _FIELDS):
            _collect(each, labels, rest)


def _equal(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return _equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, torch.Tensor | np.ndarray):
        return np.array_equal(first, np.asarray(second))
    return first == second
