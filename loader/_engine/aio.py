"""`async for batch in loader`."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from headrace import _lifetime
from headrace._engine.cuda import callers_stream
from headrace._engine.sources import CLOSED
from headrace._fetch.lanes import Gather, ThreadLanes

_END = object()


class AsyncIterator:
    """Calls `iter()` and `next()` on a thread of its own, so that the event loop never blocks."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._iterator: Iterator[Any] | None = None
        self._closed = self._exhausted = False
        self._thread = ThreadLanes(1)
        _lifetime.watch(self, self._thread)

    def __aiter__(self) -> "AsyncIterator":
        return self

    async def __anext__(self) -> Any:
        if self._exhausted:
            raise StopAsyncIteration
        if self._closed:
            raise RuntimeError(CLOSED)
        stream = callers_stream()
        step = Gather(lambda _: self._next(stream), 1)
        self._thread.run(step, 1)
        try:
            (batch,) = await asyncio.wrap_future(step.future)
        except asyncio.CancelledError:
            # Closing waits for the samples' tasks, which may need this loop in order to end.
            await asyncio.to_thread(self._close)
            raise
        finally:
            del step  # with an error it would form a cycle with this frame, and keep workers alive
        if batch is _END:
            self._exhausted = True
            _lifetime.shut_down(self._thread)
            raise StopAsyncIteration
        return batch

    def _next(self, stream: AbstractContextManager[Any]) -> Any:
        with stream:
            if self._iterator is None:
                self._iterator = iter(self._loader)
            if self._closed:  # cancelled while the workers were starting
                self._close()
                return _END
            return next(self._iterator, _END)

    def _close(self) -> None:
        self._closed = True
        if close := getattr(self._iterator, "close", None):
            close()
        _lifetime.shut_down(self._thread)
