"""Where a Hugging Face stream would not resume exactly by itself."""

import sys
from typing import Any

import torch


def has_shuffle_buffer(dataset: Any) -> bool:
    """Its state leaves out the buffer, so loading it would lose the samples that were there."""
    steps = [getattr(dataset, "_ex_iterable", None)]
    while steps:
        if (step := steps.pop()) is None:
            continue
        if type(step).__name__ == "BufferShuffledExamplesIterable":
            return True
        steps += getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", ())
    return False


def keep_epochs_private() -> None:
    """For a worker process that calls `set_epoch`.

    A stream keeps its epoch in shared memory, and sets it by adding the difference, so two workers
    at once can overshoot. The class is changed, since the stream may be inside the user's own.
    """
    if (module := sys.modules.get("datasets.iterable_dataset")) is None:
        return
    set_epoch = module.IterableDataset.set_epoch

    def set_own_epoch(stream: Any, epoch: int) -> None:
        for name, value in vars(stream).items():
            if isinstance(value, torch.Tensor) and value.is_shared():
                setattr(stream, name, value.clone())
        set_epoch(stream, epoch)

    module.IterableDataset.set_epoch = set_own_epoch
