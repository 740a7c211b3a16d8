"""The torchdata convention: a sampler or stream, or its iterator, may save and load its state."""

import copy
from collections.abc import Callable
from typing import Any

# The state of the source, and that of its iterator. Either may be None.
Snapshot = tuple[Any, Any]


def keeps_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def snapshot(source: Any, iterator: Any) -> Snapshot | None:
    """None where neither keeps a state."""
    of_source, of_iterator = keeps_state(source), iterator is not source and keeps_state(iterator)
    if not (of_source or of_iterator):
        return None
    # Both go on running while the snapshot waits for its batch to be delivered.
    return copy.deepcopy(
        (source.state_dict() if of_source else None, iterator.state_dict() if of_iterator else None)
    )


def restore(source: Any, saved: Snapshot | None, iterate: Callable[[], Any]) -> Any:
    """The iterator from `iterate`, at the place that was saved."""
    of_source, of_iterator = copy.deepcopy(saved) or (None, None)
    if of_source is not None:
        source.load_state_dict(of_source)
    iterator = iterate()
    if of_iterator is not None:
        iterator.load_state_dict(of_iterator)
    return iterator
