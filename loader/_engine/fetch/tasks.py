"""Loads several samples at once, as tasks on an event loop."""

import asyncio
import inspect
import os
import sys
import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from headrace._core.lifetime import join_thread, seconds_until
from headrace._core.machine import cuda_setter
from headrace._engine.fetch.lanes import Gather

T = TypeVar("T")

_LOOP_PATIENCE_SECONDS = 0.5


class _OwnLoop:
    """The process's one loop, with a thread to run it while anyone needs it.

    Datasets keep sessions and locks that are bound to a loop, so it outlives epochs and loaders.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None
        self._users: set[TaskLanes] = set()

    def acquire(self, user: "TaskLanes") -> asyncio.AbstractEventLoop:
        with self._lock:
            self._users.add(user)
            self._loop = self._loop or asyncio.new_event_loop()
            if self._thread is None:
                run = partial(self._run, self._loop, cuda_setter())
                self._thread = threading.Thread(target=run, name="headrace-loop", daemon=True)
                self._thread.start()
            return self._loop

    def release(self, user: "TaskLanes", deadline: float) -> None:
        with self._lock:
            self._users.discard(user)
            if self._users or self._loop is None or (thread := self._thread) is None:
                return
            self._loop.call_soon_threadsafe(self._loop.stop)
        join_thread(thread, deadline)

    def _run(self, loop: asyncio.AbstractEventLoop, set_cuda: Callable[[], None]) -> None:
        set_cuda()
        # For `asyncio.to_thread`. The loop's own pool is narrow, and lasts as long as the loop.
        with ThreadPoolExecutor(sys.maxsize, "headrace-to-thread", set_cuda) as executor:
            loop.set_default_executor(executor)
            while True:
                loop.run_forever()
                with self._lock:
                    if not self._users:  # nobody came while it was stopping
                        self._thread = None
                        return


_own_loops: dict[int, _OwnLoop] = {}  # by process id: a forked child cannot use its parent's


def runs_here(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


class TaskLanes:
    """At most `width` tasks, which take samples in order and end when there are none."""

    def __init__(self, width: int, loop: asyncio.AbstractEventLoop | None) -> None:
        self._own = None
        if loop is None:
            self._own = _own_loops.setdefault(os.getpid(), _OwnLoop())
            loop = self._own.acquire(self)
        self._loop = loop
        self._width = width
        self._cancelled = threading.Event()
        # The rest belongs to the loop's thread.
        self._work: deque[tuple[Gather, int]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._lanes = 0
        self._stopped = False

    def run(self, gather: Gather, count: int) -> None:
        self._loop.call_soon_threadsafe(self._enqueue, gather, count)

    def wait(self, future: "Future[T]") -> T:
        while not self._own and not wait([future], _LOOP_PATIENCE_SECONDS).done:
            if future.cancelled():
                break
            if not self._loop.is_running():
                raise RuntimeError("the loader's event_loop is not running")
        return future.result()

    def reader(self, stream: AsyncIterable[Any]) -> "StreamReader":
        return StreamReader(stream, self, self._loop)

    def stop(self) -> None:
        self._stopped = True
        with suppress(RuntimeError):  # the user's loop is closed, and its tasks with it
            self._loop.call_soon_threadsafe(self._cancel)
        if runs_here(self._loop):
            self._cancelled.set()  # the tasks cannot end before the caller returns to the loop

    def join(self, deadline: float) -> None:
        if (self._own or self._loop.is_running()) and not runs_here(self._loop):
            self._cancelled.wait(seconds_until(deadline))
        if self._own:
            self._own.release(self, deadline)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._loop.create_task(work, name="headrace-lane")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._stopped:
            task.cancel()
        return task

    def _enqueue(self, gather: Gather, count: int) -> None:
        self._work.extend((gather, slot) for slot in range(count))
        for _ in range(min(count, self._width - self._lanes)):
            self._lanes += 1
            self.spawn(self._lane())

    async def _lane(self) -> None:
        try:
            while self._work and not self._stopped:
                await _load(*self._work.popleft())
        finally:
            self._lanes -= 1
            while self._work and not self._lanes:  # nobody is left to do it
                self._work.popleft()[0].fail(_cancelled())

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        if not self._tasks:
            self._cancelled.set()
            return
        ending = asyncio.gather(*self._tasks, return_exceptions=True)
        ending.add_done_callback(lambda _: self._cancelled.set())


class StreamReader:
    """Reads an async stream from one task, since a generator may hold a timeout across `yield`."""

    def __init__(
        self, stream: AsyncIterable[Any], lanes: TaskLanes, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.iterator = lanes.wait(_call_on(loop, partial(aiter, stream)))  # it may start tasks
        self.wait = lanes.wait
        self._loop = loop
        self._requests: asyncio.Queue[Gather | None] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._spawn = lanes.spawn

    def run(self, gather: Gather, count: int) -> None:
        self._loop.call_soon_threadsafe(self._request, gather)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._requests.put_nowait, None)

    def _request(self, gather: Gather) -> None:
        self._task = self._task or self._spawn(self._serve())
        if self._task.done():
            gather.fail(_cancelled())
        else:
            self._requests.put_nowait(gather)

    async def _serve(self) -> None:
        try:
            while (gather := await self._requests.get()) is not None:
                await _load(gather, 0)
        finally:
            # Any other iterator may be the dataset itself, which the next epoch needs open.
            if inspect.isasyncgen(self.iterator):
                await self.iterator.aclose()
            while not self._requests.empty():
                if unserved := self._requests.get_nowait():
                    unserved.fail(_cancelled())


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[[], T]) -> "Future[T]":
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    loop.call_soon_threadsafe(call)
    return future


def _is_own_cancellation() -> bool:
    """Whether a `CancelledError` is meant for this task, and not from something that it awaited."""
    cancelling = getattr(asyncio.current_task(), "cancelling", None)  # Python 3.10 cannot tell
    return cancelling is None or bool(cancelling())


async def _load(gather: Gather, slot: int) -> None:
    try:
        gather.put(slot, await gather.load(slot))
    except asyncio.CancelledError:
        gather.fail(_cancelled())
        if _is_own_cancellation():
            raise
    except BaseException as error:
        gather.fail(error)


def _cancelled() -> RuntimeError:
    """A sample's cancellation must not look like the cancellation of whoever waits for it."""
    return RuntimeError("the task that was loading a sample was cancelled")
