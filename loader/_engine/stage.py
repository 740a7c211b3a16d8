"""The GPU queue: one thread that decodes and transfers batches ahead of the trainer."""

import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue

from headrace._engine.finisher import Finisher
from headrace._lifetime import TICK_SECONDS
from headrace._messages import Failure, Result
from headrace._workers.pool import Pool
from headrace._workers.schedule import Ticket


class Stage:
    """At most `depth` batches are in the stage or past it. It knows nothing of epochs."""

    def __init__(self, pool: Pool, finisher: Finisher, depth: int) -> None:
        self.depth = depth
        self._pool = pool
        self._finisher = finisher
        self._room = threading.Semaphore(depth)
        self._done: SimpleQueue[Ticket] = SimpleQueue()
        self._stopped = False

    @property
    def ready(self) -> int:
        return self._done.qsize()

    def take(self, timeout: float) -> Ticket | None:
        try:
            ticket = self._done.get(timeout=timeout)
        except Empty:
            return None
        self._room.release()
        return ticket

    def stop(self) -> None:
        self._stopped = True
        self._room.release()

    def run(self) -> None:
        self._finisher.transfer.enter_thread()
        started: deque[tuple[Ticket, Callable[[], Result]]] = deque()
        try:
            while not self._stopped:
                # Start what can be started without waiting, so that DALI has the next batch while
                # we finish this one. Never wait with work in hand: an epoch's tail would stick.
                if not self._start_next(started, wait=not started) and started:
                    self._finish(*started.popleft())
        finally:
            started.clear()
            self._done = SimpleQueue()
            self._finisher.close()

    def _start_next(self, started: deque[tuple[Ticket, Callable[[], Result]]], wait: bool) -> bool:
        if not self._room.acquire(blocking=wait) or self._stopped:
            return False
        self._pool.refresh()
        ticket = self._pool.take(TICK_SECONDS if wait else 0)
        if ticket is None:
            self._room.release()
            return False
        assert ticket.result is not None
        started.append((ticket, self._finisher.start(ticket.result)))
        return True

    def _finish(self, ticket: Ticket, finish: Callable[[], Result]) -> None:
        result = finish()
        if isinstance(result.error, Exception):
            failure = Failure.of(result.error, "in the decode and transfer stage", remote=False)
            result = result._replace(error=failure)
        ticket.result = result
        self._done.put(ticket)
