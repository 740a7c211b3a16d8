"""Makes a batch without collating it."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def as_list(samples: Iterable[T]) -> list[T]:
    """The samples as they are, in a list."""
    return list(samples)
