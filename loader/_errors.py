"""What becomes of a sample that fails: the `on_error` option."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headrace._messages import Failure, add_note, show
from headrace._options import OnError


class Lost(NamedTuple):
    """Stands in a list of samples for one that failed."""

    error: Exception


def settle(
    samples: list[Any],
    indices: Sequence[Any],
    on_error: OnError,
    substitute: Callable[[int], tuple[Any, Any] | None] = lambda slot: None,
) -> tuple[list[Any], list[Any], list[Failure]]:
    """Raise for, leave out or replace each `Lost`. Returns samples, their indices and the errors.

    `substitute(slot)` offers an index and its sample. Failing that, one from the batch is repeated.
    """
    rows = list(zip(indices, samples, strict=False))
    good = [row for row in rows if not isinstance(row[1], Lost)]
    kept: list[tuple[Any, Any]] = []
    tolerated: list[Failure] = []
    for slot, (index, sample) in enumerate(rows):
        if not isinstance(sample, Lost):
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
                row = other, copy.copy(original)  # a `collate_fn` may take its samples apart
            kept.append(row)
        tolerated.append(Failure.of(sample.error, f"in sample {show(index)}"))
    return [sample for _, sample in kept], [index for index, _ in kept], tolerated
