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

    def side_stream(self) -> AbstractContextManager[None]:
        """Surround the stage's work on one batch. On leaving, the device has finished it."""
        return nullcontext()

    def send(self, batch: Any) -> Any:
        """In the stage, start to move what can be moved ahead."""
        return batch

    def claim(self, batch: Any) -> None:
        """In `next()`, note that the caller's stream will use what the stage has made."""

    def send_now(self, batch: Any) -> Any:
        """In `next()`, move a batch that was collated there."""
        return self.finish(batch)

    def finish(self, batch: Any) -> Any:
        """In `next()`, move what `send` has left."""
        if self.device is None:
            return batch
        return replace(batch, Movable, lambda value: value.to(self.device))
