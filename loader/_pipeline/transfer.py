"""Moves a batch to the device on which the trainer wants it."""

import abc
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from headrace.collate._walk import replace

# The full names of `to` methods that only move a mapping's entries, which can be done ahead.
entrywise_methods: set[str] = set()


class Movable(abc.ABC):  # noqa: B024
    """Whatever its own `to` method must move: tensors, and classes such as `PackedSequence`."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        to = getattr(kind, "to", None)
        name = f"{getattr(to, '__module__', '')}.{getattr(to, '__qualname__', '')}"
        return callable(to) and name not in entrywise_methods


class Transfer:
    """Calls `to(device)` inside `next()`. Its subclasses do the work ahead, in the device stage."""

    works_ahead = False

    def __init__(self, device: torch.device | None) -> None:
        self.device = None if device is None or device.type == "cpu" else device

    def enter_thread(self) -> None:
        """Prepare the stage's thread."""

    def side_stream(self) -> AbstractContextManager[Any]:
        """Surround the stage's work on one batch. Gives the event that marks its end, if any."""
        return nullcontext()

    def keep(self, buffer: object) -> None:
        """In the stage, hold what the device reads until it has finished the batch."""

    def close(self) -> None:
        """Wait until everything that is kept can be let go."""

    def send(self, batch: Any) -> Any:
        """In the stage, start to move what can be moved ahead."""
        return batch

    def claim(self, batch: Any, ready: Any) -> None:
        """In `next()`, make what the stage has made safe to use on the caller's stream."""

    def send_now(self, batch: Any) -> Any:
        """In `next()`, move a batch that was collated there."""
        return self.finish(batch)

    def finish(self, batch: Any) -> Any:
        """In `next()`, move what `send` has left."""
        if self.device is None:
            return batch
        return replace(batch, Movable, lambda value: value.to(self.device))
