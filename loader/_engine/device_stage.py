"""What the trainer's process does to a worker's result, and the thread that does it ahead."""

from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from headrace._config import Config
from headrace._core.decoder import BatchDecoder
from headrace._core.lifetime import TICK_SECONDS
from headrace._core.mailbox import Mailbox
from headrace._core.messages import Failure, Result, Uncollated
from headrace._core.stopwatch import DECODE, TRANSFER, WAITING, Stopwatch
from headrace._engine.transfer import Pinning, Transfer, Upload
from headrace._engine.workers.pool import Pool
from headrace._engine.workers.schedule import Ticket


class DeviceStage:
    """Call `start` for each result, and what it returns in the same order, on one thread."""

    def __init__(self, transfer: Transfer, decoder: BatchDecoder | None, watch: Stopwatch) -> None:
        self.watch = watch
        self.transfer = transfer
        self._decoder = decoder
        self.has_work = transfer.works_ahead or decoder is not None

    @classmethod
    def of(cls, config: Config, watch: Stopwatch) -> "DeviceStage":
        device, decoder = config.destination, config.decoder
        transfer: Transfer
        if device is not None and device.type == "cuda":
            transfer = Upload(device)
        else:
            transfer = Pinning() if config.pins else Transfer(device)
        if decoder and decoder.in_stage:
            return cls(
                transfer, decoder.open_stage(transfer.device, transfer.send, transfer.keep), watch
            )
        return cls(transfer, None, watch)

    def start(self, result: Result) -> Callable[[], Result]:
        if result.error is not None or result.ended or result.is_blank:
            return lambda: result
        if self._decoder is None:
            return partial(self._finish, result, None)
        self.watch.enter(DECODE)
        return partial(self._finish, result, self._decoder.start(result))

    def close(self) -> None:
        self.transfer.close()
        if self._decoder:
            self._decoder.close()

    def _finish(self, result: Result, decode: Callable[[], Result] | None) -> Result:
        try:
            with self.transfer.side_stream() as ready:
                if decode:
                    self.watch.enter(DECODE)
                    result = decode()
                batch = result.batch
                self.watch.enter(TRANSFER)
                if not isinstance(batch, Uncollated):
                    batch = self.transfer.send(batch)
        except Exception as error:
            return result._replace(batch=None, error=error)
        return result._replace(batch=batch, ready=ready)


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
