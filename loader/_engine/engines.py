"""The two engines that turn tasks into results: one with workers, and one without."""

import math
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np
from PIL.Image import Image
from torch import Tensor

from headrace._config import Config, accelerator_type
from headrace._core import context, lifetime
from headrace._core.datasets import shard_pipe
from headrace._core.lifetime import TICK_SECONDS, Service, join_thread
from headrace._core.messages import Begin, Failure, Result, Startup
from headrace._core.seeds import generators_kept
from headrace._core.stopwatch import OTHER, STARTUP, TRANSPORT, WAITING, Stopwatch
from headrace._engine.auto import Scaler
from headrace._engine.device_stage import DeviceStage, StageThread
from headrace._engine.fetch.fetcher import Fetcher
from headrace._engine.tally import Tally
from headrace._engine.task_source import TaskSource
from headrace._engine.workers.pool import Pool, WorkerGroup
from headrace._engine.workers.processes import ProcessWorkers
from headrace._engine.workers.schedule import Ticket
from headrace._engine.workers.supervisor import Supervisor
from headrace._engine.workers.threads import ThreadWorkers
from headrace.collate._walk import find

_RECENT_BATCHES = 32
CLOSED = (
    "this iterator was stopped, because the loader was closed or loaded a state, or by an earlier "
    "error or interrupt: call iter() on the loader to start again"
)

# Gives the next task, or None at the end of the epoch. An engine does not keep this function,
# which refers to the iterator and would keep it from being collected.
Pull = Callable[[], Ticket | None]


class Engine(Service, Protocol):
    """The iterator calls `start` once, `begin` for each epoch, and `next` for each result."""

    def start(self, config: Config) -> DeviceStage:
        """Start the workers and threads. `stop` and `join` work however far this has got."""

    def begin(self, begins: Sequence[Begin], turn: int, pull: Pull) -> None:
        """Start an epoch, with a message for each worker and the worker that goes first."""

    def next(self, pull: Pull) -> Ticket | None:
        """The next task with its result, or None at the end of the epoch."""

    def drain(self) -> None:
        """Wait for every task that is in flight, and drop the results."""


class Inline:
    """No workers: all the work happens inside `next`, and errors stay as they were raised."""

    def __init__(self, config: Config, startup: Startup, watch: Stopwatch) -> None:
        shard_pipe(config.dataset, startup.world_size, startup.rank)
        self._fetcher = Fetcher(config, watch)
        self._watch = watch
        self._stage: DeviceStage | None = None
        self._seeded = False
        self.needs_stopping = self._fetcher.overlaps or config.decoder is not None

    def start(self, config: Config) -> DeviceStage:
        self._stage = DeviceStage.of(config, self._watch)
        return self._stage

    def begin(self, begins: Sequence[Begin], turn: int, pull: Pull) -> None:
        self._seeded = begins[0].seeded
        with generators_kept() if self._seeded else nullcontext():
            self._fetcher.begin(begins[0])

    def next(self, pull: Pull) -> Ticket | None:
        if (ticket := pull()) is None:
            return None
        outer = context.current.get()  # This loader may be running inside another's dataset.
        try:
            context.current.set(None)
            if self._seeded:
                self._watch.enter(OTHER)
                with generators_kept():
                    ticket.result = self._fetcher.start(ticket.task)()
            else:
                ticket.result = self._fetcher.start(ticket.task)()
            if self._stage and self._stage.has_work:
                ticket.result = self._stage.start(ticket.result)()
            context.current.set(outer)
        except BaseException:  # Unlike `finally`, this also covers an interrupt of the line above.
            context.current.set(outer)
            raise
        return ticket

    def drain(self) -> None:
        pass

    def stop(self) -> None:
        self._fetcher.stop()

    def join(self, deadline: float) -> None:
        self._fetcher.join(deadline)
        if self._stage:
            self._stage.close()


class _Budget:
    """Holds tasks back by `prefetch_bytes`. The sampler is still read at the same moments.

    A batch that is yet to be loaded is taken to be as large as the largest of the latest ones.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._out = most_bytes, 0
        self._sizes: deque[int] = deque(maxlen=_RECENT_BATCHES)
        self._waiting: deque[Ticket] = deque()

    def admit(self, *tickets: Ticket) -> list[Ticket]:
        """Those that may be sent now."""
        self._waiting += tickets
        most = max(1, self._most_bytes // max(self._sizes, default=self._most_bytes))
        admitted = [
            self._waiting.popleft() for _ in range(min(most - self._out, len(self._waiting)))
        ]
        self._out += len(admitted)
        return admitted

    def release(self, result: Result) -> list[Ticket]:
        self._out -= 1
        if result.size:
            self._sizes.append(1 + _bytes_in(result.batch))
        return self.admit()


def _bytes_in(batch: Any) -> int:
    kinds = Tensor, np.ndarray, Image, bytes, bytearray, str, int, float
    return sum(map(_bytes_of, find(batch, kinds, objects=True)))


def _bytes_of(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return _bytes_in([*value.flat]) if value.dtype == object else value.nbytes
    if isinstance(value, Image):
        return value.width * value.height * len(value.getbands())
    return sys.getsizeof(value)


class Prefetching:
    """Keeps a fixed number of tasks in flight, its window: one goes in for each that comes out.

    A task goes through the pool of workers and then, if there is one, the device stage's thread.
    """

    def __init__(
        self, pool: Pool, supervisor: Supervisor, tally: Tally, scaler: Scaler | None
    ) -> None:
        self._scaler = scaler
        self._pool = pool
        self._supervisor = supervisor
        self._tally = tally
        self._stage: StageThread | None = None
        self._threads: list[threading.Thread] = []
        self._crash: Failure | None = None  # This is the error that ended one of those threads.
        self._window = self._in_flight = 0
        # A finished batch waits here while the sampler is read, and stays if the sampler raises.
        self._held: Ticket | None = None
        self._budget: _Budget | None = None
        self._stopped = False

    def start(self, config: Config) -> DeviceStage:
        self._window, self._depth_per_worker = config.window, config.depth_per_worker
        self._budget = _Budget(config.prefetch_bytes) if config.prefetch_bytes else None
        self._pool.start()
        # This comes second, since neither a thread nor a CUDA context should exist before a fork.
        stage = DeviceStage.of(config, Stopwatch(self._tally.device_stage))
        if self._pool.collects_in_background:
            collect = partial(self._pool.collect_until_stopped, Stopwatch(self._tally.collector))
            self._start_thread("headrace-collector", collect)
        if config.gpu_depth:
            self._stage = StageThread(self._pool, stage, config.gpu_depth)
            self._start_thread("headrace-stage", self._stage.run)
        return stage

    def begin(self, begins: Sequence[Begin], turn: int, pull: Pull) -> None:
        self._pool.begin(begins, turn)
        for _ in range(self._window):
            self._submit(pull())

    def next(self, pull: Pull) -> Ticket | None:
        if self._held is None and self._in_flight:
            self._held = self._take()
            if self._scaler is None:
                self._submit(pull())
            else:
                self._follow(self._scaler)
                while self._in_flight < self._window and (ticket := pull()):
                    self._submit(ticket)
            self._tally.loop.enter(OTHER)
        ticket, self._held = self._held, None
        return ticket

    def drain(self) -> None:
        self._held = None
        while self._in_flight:
            self._take()

    def stop(self) -> None:
        self._stopped = True
        self._held = None
        if self._stage:
            self._stage.stop()
        self._pool.stop()

    def join(self, deadline: float) -> None:
        try:
            for thread in self._threads:
                join_thread(thread, deadline)
        finally:
            self._threads = []
            self._pool.join(deadline)

    def _follow(self, scaler: Scaler) -> None:
        """Give the pool and the window the size that the scaler asks for."""
        pool, tally = self._pool, self._tally
        scaler.observe(pool.workers.worker_bytes)
        size = max(1, int(scaler.count))  # Another of the loader's iterators may have chosen 0.
        if size != pool.size or size != len(pool.states):
            tally.loop.enter(STARTUP)
            more = self._depth_per_worker * (size - pool.size)
            self._window += more
            pool.resize(size, pool.depth + more)
            tally.set_layout(size, pool.depth, tally.gpu_depth)

    def _submit(self, ticket: Ticket | None) -> None:
        if ticket is not None:
            self._tally.loop.enter(TRANSPORT)
            self._in_flight += 1
            for admitted in self._budget.admit(ticket) if self._budget else [ticket]:
                self._pool.submit(admitted)

    def _take(self) -> Ticket:
        """Wait for the next result. Every tick, look for dead workers and check the timeout."""
        pool, stage, tally = self._pool, self._stage, self._tally
        since = time.monotonic()
        tally.loop.enter(WAITING)
        if stage:
            tally.gpu_fill += stage.ready / stage.depth
        else:
            pool.refresh()
        tally.cpu_fill += min(1.0, pool.ready / pool.depth)
        tally.looks += 1
        while not self._stopped:
            if pool.deaths:
                tally.loop.enter(STARTUP)
                tally.replaced_workers += self._supervisor.replace_dead()
                tally.loop.enter(WAITING)
            if (ticket := (stage or pool).take(TICK_SECONDS)) is not None:
                self._in_flight -= 1
                assert ticket.result is not None
                for admitted in self._budget.release(ticket.result) if self._budget else ():
                    pool.submit(admitted)
                tally.add_work(ticket.worker, ticket.result, waited=tally.loop.enter(OTHER))
                return ticket
            if self._crash and not self._stopped:
                raise self._crash.exception()
            self._supervisor.check(since)
        raise RuntimeError(CLOSED)

    def _start_thread(self, name: str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._crash = Failure.of(error, f"in thread {name}", remote=False)

        self._threads.append(threading.Thread(target=run, name=name, daemon=True))
        self._threads[-1].start()


# Beyond those in flight, how many batches of each worker the trainer may keep without a copy.
_KEPT_BATCHES = 3


def build(
    config: Config, tasks: TaskSource, tally: Tally, scaler: Scaler | None, owner: object
) -> Engine:
    """An engine that is yet to be started. It stops when `owner` is collected.

    `owner` must keep the config. The user's objects in it may refer back to `owner`, as a
    `collate_fn` that is a method of the loader does, so the engine holds them weakly where it can.
    """
    _check_as_torch_does(config)
    startup, own = tasks.open(config), config.for_workers
    tally.set_layout(own.num_workers, config.cpu_depth, config.gpu_depth)
    if not own.num_workers:
        inline = Inline(own, startup, tally.loop)
        if inline.needs_stopping or config.destination is not None:
            lifetime.watch(owner, inline)
        return inline

    workers: WorkerGroup
    if config.threaded:
        workers = ThreadWorkers(own, startup)
    else:
        fewest = 1 if scaler else own.num_workers
        window = config.window - config.depth_per_worker * (own.num_workers - fewest)
        buffers = math.ceil(window / fewest) + _KEPT_BATCHES
        workers = ProcessWorkers(own, config.multiprocessing_context, startup, buffers)
    pool = Pool(workers, own.num_workers, config.cpu_depth, config.in_order, tasks.schedule())
    supervisor = Supervisor(pool, config.streaming, config.timeout, tasks.can_retry)
    engine = Prefetching(pool, supervisor, tally, scaler)
    lifetime.watch(owner, engine)
    return engine


def _check_as_torch_does(config: Config) -> None:
    """Raise and warn where torch's `iter()` does. Programs filter on its warnings' first words."""
    if config.timeout and not config.num_workers:
        raise AssertionError("timeout needs workers: pass num_workers > 0, or timeout=0")
    if config.num_workers and not config.window:
        raise AssertionError("prefetch_factor must be greater than 0")
    if config.pin_memory and config.pin_memory_device:
        warnings.warn("pin_memory_device is deprecated, and has no effect", stacklevel=2)
    if config.pin_memory and not (config.pins or config.on_cuda):
        reason = (
            "not supported on MPS" if accelerator_type() == "mps" else "no accelerator is found"
        )
        text = f"'pin_memory' argument is set as true but {reason}, so batches are not pinned"
        warnings.warn(text, stacklevel=2)
