"""Carries out the `on_error` option, which says what becomes of a sample that fails to load."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from headrace._core.messages import Failure, add_note, show

OnError = Literal["raise", "skip", "replace"]


class FailedSample(NamedTuple):
    """Takes the place of a sample that failed to load, in a batch's list of samples."""

    error: Exception


class Outlasting:
    """Raises each `FailedSample` that a generator yields, and can then go on, as that could not."""

    def __init__(self, generator: Iterator[Any]) -> None:
        self.generator = generator

    def __iter__(self) -> "Outlasting":
        return self

    def __next__(self) -> Any:
        if type(sample := next(self.generator)) is FailedSample:
            raise sample.error
        return sample


def settle(
    samples: list[Any],
    indices: Sequence[Any],
    on_error: OnError,
    substitute: Callable[[int], tuple[Any, Any] | None] = lambda slot: None,
) -> tuple[list[Any], list[Any], list[Failure]]:
    """Raise for, leave out or replace each `FailedSample`, as `on_error` says.

    Returns the samples that remain, their indices, and the errors that were not raised.
    `substitute(slot)` gives an index and a sample to put at that position of the batch. If it gives
    None, a good sample of the batch is repeated.
    """
    rows = list(zip(indices, samples, strict=False))
    good = [row for row in rows if not isinstance(row[1], FailedSample)]
    kept: list[tuple[Any, Any]] = []
    tolerated: list[Failure] = []
    for slot, (index, sample) in enumerate(rows):
        if not isinstance(sample, FailedSample):
            kept.append((index, sample))
            continue
        if on_error == "raise":
            add_note(sample.error, f"While loading sample {show(index)}.")
            raise sample.error
        if on_error == "replace":
            row = substitute(slot)
            if row is None and not good:
                add_note(sample.error, f"Found no good sample to replace sample {show(index)}.")
                raise sample.error
            if row is None:
                other, original = good[len(tolerated) % len(good)]
                row = other, copy.copy(original)  # A `collate_fn` may change its samples.
            kept.append(row)
        tolerated.append(Failure.of(sample.error, f"in sample {show(index)}"))
    return [sample for _, sample in kept], [index for index, _ in kept], tolerated
