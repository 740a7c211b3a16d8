"""Keeps DALI graphs between uses. A graph serves one thread at a time, and one process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Spares(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._idle: dict[int, list[T]] = {}  # by process id

    @contextmanager
    def one(self) -> Iterator[T]:
        """One that fails in use is not kept: it may still hold a batch."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            spare = idle.pop()
        except IndexError:
            spare = self._make()
        yield spare
        idle.append(spare)

    def take_all(self) -> Iterator[T]:
        """The list itself stays: one that another thread is using will come back to it."""
        idle = self._idle.get(os.getpid(), [])
        with suppress(IndexError):
            while True:
                yield idle.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Spares, (self._make,)
