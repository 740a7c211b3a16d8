"""The thread that runs the device stage ahead of the trainer. Its output is the GPU queue."""

from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from headrace._core.lifetime import TICK_SECONDS
from headrace._core.mailbox import Mailbox
from headrace._core.messages import Failure, Result
from headrace._core.stopwatch import WAITING
from headrace._pipeline.device_stage import DeviceStage
from headrace._workers.pool import Pool
from headrace._workers.schedule import Ticket


class StageThread:
    """At most `depth` batches are in the stage or past it. It knows nothing of epochs."""

    def __init__(self, pool: Pool, device_stage: DeviceStage, depth: int) -> None:
        self.depth = depth
        self._pool = pool
        self._device_stage = device_stage
        # One item for each free place. An interrupt could leave a `Semaphore` locked for good.
        self._room: SimpleQueue[None] = SimpleQueue()
        for _ in range(depth):
            self._room.put(None)
        self._done: Mailbox[Ticket] = Mailbox()
        self._stopped = False

    @property
    def ready(self) -> int:
        return len(self._done)

    def take(self, timeout: float) -> Ticket | None:
        if (ticket := self._done.take(timeout)) is not None:
            self._room.put(None)
        return ticket

    def stop(self) -> None:
        self._stopped = True
        self._room.put(None)

    def run(self) -> None:
        self._device_stage.transfer.enter_thread()
        started: deque[tuple[Ticket, Callable[[], Result]]] = deque()
        try:
            while not self._stopped:
                self._device_stage.watch.enter(WAITING)
                # Start what can be started without waiting, so that DALI has the next batch while
                # we finish this one. Never wait with work in hand: an epoch's tail would stick.
                if not self._start_next(started, wait=not started) and started:
                    self._finish(*started.popleft())
        finally:
            started.clear()
            self._done = Mailbox()
            self._device_stage.close()

    def _start_next(self, started: deque[tuple[Ticket, Callable[[], Result]]], wait: bool) -> bool:
        if not wait and self._room.empty():
            return False
        self._room.get()
        if self._stopped:
            return False
        self._pool.refresh()
        ticket = self._pool.take(TICK_SECONDS if wait else 0)
        if ticket is None:
            self._room.put(None)
            return False
        assert ticket.result is not None
        started.append((ticket, self._device_stage.start(ticket.result)))
        return True

    def _finish(self, ticket: Ticket, finish: Callable[[], Result]) -> None:
        result = finish()
        if isinstance(result.error, Exception):
            failure = Failure.of(result.error, "in the decode and transfer stage", remote=False)
            result = result._replace(error=failure)
        ticket.result = result
        self._done.put(ticket)
