"""The saved state of a sampler or dataset that has `state_dict` and `load_state_dict`."""

from __future__ import annotations

import copy
import pickle
from typing import Any, NamedTuple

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
