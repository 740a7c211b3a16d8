"""Saves and restores a sampler or dataset that has `state_dict` and `load_state_dict`.

As in torchdata, the two methods may be on the object, on its iterator, or on both.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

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


def snapshot(source: object, iterator: object) -> Snapshot | None:
    """A copy of both states, or None if neither keeps one."""
    saved = SavedState.take(source, iterator, 0)
    return saved and saved.thaw()


def restore(source: Any, saved: Snapshot | None, iterate: Callable[[], Any]) -> Any:
    """Call `iterate`, and return its iterator at the place that was saved."""
    of_source, of_iterator = saved or (None, None)
    if of_source is not None and isinstance(source, Iterator):
        iterator = _restore_own_iterator(source, of_source, iterate)
    else:
        if of_source is not None:
            source.load_state_dict(copy.deepcopy(of_source))
        iterator = iterate()
    if of_iterator is not None:
        iterator.load_state_dict(copy.deepcopy(of_iterator))
    return iterator


def _restore_own_iterator(source: Any, state: object, iterate: Callable[[], Any]) -> Any:
    """Its `__iter__` may need the state first, or may make the cursor that the state goes into."""
    try:
        source.load_state_dict(copy.deepcopy(state))
        is_loaded = True
    except Exception:  # an error that has another cause is raised again below
        is_loaded = False
    iterator = iterate()
    if not is_loaded or (iterator is source and not _is_equal(source.state_dict(), state)):
        source.load_state_dict(copy.deepcopy(state))
    return iterator


def _states(source: Any, iterator: Any) -> Snapshot:
    of_source, of_iterator = keeps_state(source), iterator is not source and keeps_state(iterator)
    return (
        source.state_dict() if of_source else None,
        iterator.state_dict() if of_iterator else None,
    )


def _is_equal(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return _is_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_equal, first, second))
    if isinstance(first, torch.Tensor | np.ndarray):
        return np.array_equal(first, np.asarray(second))
    return first == second
