"""The interface through which the engine runs a loader's `decode` option.

A decoder has two halves. `Decoder` runs where samples are loaded, which is usually in a worker.
`BatchDecoder` runs in the device stage, the trainer's thread that prepares batches for the GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol

import torch

from headrace._core.context import BatchContext
from headrace._core.messages import Line, Result

# A `Send` starts a tensor's copy to the stage's device, without waiting for it.
Send = Callable[[torch.Tensor], torch.Tensor]
# A `Keep` holds an object until the device has finished the batch that is being made.
Keep = Callable[[object], None]


class Decoder(Protocol):
    """The half that runs where samples are loaded. Each worker process has its own copy."""

    device: torch.device | None
    # Whether the device stage makes the pixels. Otherwise the workers do.
    in_stage: bool
    # Where `collate_fn` runs: where samples are loaded, in the stage, or inside `next()`.
    collates_in: Literal["worker", "stage", "next"]
    # Whether `prepare` has work to do. If not, `__getitems__` may return whatever it likes.
    prepares: bool

    def begin(self, batch: BatchContext) -> object:
        """The batch's `decoder_state`."""

    def prepare(self, sample: Any) -> Any:
        """Turn a sample, after the loader's `transform`, into what `collate` takes."""

    def collate(self, batch: BatchContext, samples: list[Any]) -> Result:
        """Make the batch, or what the stage needs to make it."""

    def close(self) -> None:
        """Let go of threads and memory. The decoder can be used again."""

    def open_stage(self, device: torch.device | None, upload: Send, keep: Keep) -> BatchDecoder:
        """Make the half that runs in the device stage. Call it only if `in_stage` is set."""

    def is_outdated(self) -> bool:
        """Whether the user has changed something of which running workers hold an old copy."""

    def describe(self, lines: Mapping[Line, int]) -> list[str]:
        """Lines for `explain()`, from those that the results have brought so far."""


class BatchDecoder(Protocol):
    """The half that runs in the device stage, on one thread."""

    def start(self, result: Result) -> Callable[[], Result]:
        """Start to decode a batch, and return a function that waits for it.

        Several batches may be started at once. Call their functions in the same order.
        """

    def close(self) -> None: ...
