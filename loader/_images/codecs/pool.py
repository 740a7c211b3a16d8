"""Keeps DALI pipelines between uses. A pipeline serves one thread at a time, and one process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> None: ...


Pipeline = TypeVar("Pipeline", bound=Closable)


class PipelinePool(Generic[Pipeline]):
    def __init__(self, make: Callable[[], Pipeline]) -> None:
        self._make = make
        self._idle: dict[int, list[Pipeline]] = {}  # by process id

    @contextmanager
    def one(self) -> Iterator[Pipeline]:
        """One that fails in use is not kept, as it may still hold a batch."""
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            pipeline = idle.pop()
        except IndexError:
            pipeline = self._make()
        yield pipeline
        idle.append(pipeline)

    def close(self) -> None:
        """The list itself stays, since a pipeline that another thread is using comes back to it."""
        idle = self._idle.get(os.getpid(), [])
        while idle:
            try:
                idle.pop().close()
            except IndexError:  # Another thread took the last one.
                return

    def __reduce__(self) -> tuple[object, ...]:
        return PipelinePool, (self._make,)
