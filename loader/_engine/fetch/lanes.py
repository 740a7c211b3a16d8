"""Loads several samples at once, on threads."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from headrace._core.lifetime import join_thread
from headrace._core.machine import cuda_setter


class Gather:
    """Collects a batch's samples in order, whichever lane finishes first."""

    def __init__(self, load: Callable[[int], Any], count: int) -> None:
        self.load = load
        self.future: Future[list[Any]] = Future()
        self._count = count
        self._samples: dict[int, Any] = {}
        if not count:
            self.future.set_result([])

    def put(self, slot: int, sample: Any) -> None:
        self._samples[slot] = sample
        if len(self._samples) == self._count:
            with suppress(InvalidStateError):  # cancelled, or two lanes finished together
                self.future.set_result([self._samples[n] for n in range(self._count)])

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class ThreadLanes:
    """Daemon threads: the standard executor would hold up the exit for a stuck sample."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._work: SimpleQueue[tuple[Gather, int] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def run(self, gather: Gather, count: int) -> None:
        for slot in range(count):
            self._work.put((gather, slot))
        for _ in range(min(count, self._width - len(self._threads))):
            thread = threading.Thread(
                target=self._lane, args=(cuda_setter(),), name="headrace-lane", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def wait(self, future: "Future[list[Any]]") -> list[Any]:
        return future.result()

    def stop(self) -> None:
        self._stopped = True
        self._work.put(None)

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            join_thread(thread, deadline)
        self._threads = []  # Collecting a thread runs Python code, which could swallow a Ctrl-C.

    def _lane(self, set_cuda: Callable[[], None]) -> None:
        set_cuda()
        while (work := self._work.get()) is not None and not self._stopped:
            gather, slot = work
            try:
                gather.put(slot, gather.load(slot))
            except BaseException as error:
                gather.fail(error)
            del work, gather  # an idle lane must not keep a batch's samples alive
        self._work.put(None)  # for the next lane
