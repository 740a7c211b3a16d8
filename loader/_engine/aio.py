"""`async for batch in loader`."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from headrace._core import lifetime
from headrace._core.machine import cuda_setter
from headrace._engine.engines import CLOSED
from headrace._engine.fetch.lanes import Gather, ThreadLanes

_END = object()


class AsyncIterator:
    """Calls `iter()` and `next()` on a thread of its own, so that the event loop never blocks."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader
        self._iterator: Iterator[Any] | None = None
        self._closed = self._exhausted = False
        self._thread = ThreadLanes(1)
        lifetime.watch(self, self._thread)

    def __aiter__(self) -> "AsyncIterator":
        return self

    async def __anext__(self) -> Any:
        if self._exhausted:
            raise StopAsyncIteration
        if self._closed:
            raise RuntimeError(CLOSED)
        set_cuda = cuda_setter()
        step = Gather(lambda _: self._next(set_cuda), 1)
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
            lifetime.shut_down(self._thread)
            raise StopAsyncIteration
        return batch

    def _next(self, set_cuda: Callable[[], None]) -> Any:
        set_cuda()  # The caller may have changed its stream since the last batch.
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
        lifetime.shut_down(self._thread)
