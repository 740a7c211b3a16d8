"""Getting a batch to where the trainer wants it."""

import abc
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from headrace.collate._walk import replace


class Movable(abc.ABC):  # noqa: B024
    """Whatever has a `to` method: tensors, and batch classes such as `PackedSequence`."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))


class Transfer:
    """The plain way: `to(device)` inside `next()`. The subclasses in cuda.py work ahead."""

    works_ahead = False

    def __init__(self, device: torch.device | None) -> None:
        self.device = None if device is None or device.type == "cpu" else device

    def enter_thread(self) -> None:
        """Prepare the stage's thread."""

    def side_stream(self) -> AbstractContextManager[None]:
        """Surrounds the stage's work on one batch, which is complete on leaving."""
        return nullcontext()

    def send(self, batch: Any) -> Any:
        """In the stage: move what can be moved ahead."""
        return batch

    def claim(self, batch: Any) -> None:
        """In `next()`: the caller's stream is about to use what the stage made."""

    def send_now(self, batch: Any) -> Any:
        """In `next()`: move a batch that the stage has not seen whole."""
        return self.finish(batch)

    def finish(self, batch: Any) -> Any:
        """In `next()`: move what `send` left."""
        if self.device is None:
            return batch
        return replace(batch, Movable, lambda value: value.to(self.device))
