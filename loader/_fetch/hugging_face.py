"""The one case in which a Hugging Face stream's own state cannot be trusted."""

from typing import Any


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
