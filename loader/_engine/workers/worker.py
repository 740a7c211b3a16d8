"""A worker's loop, the same in a process and in a thread."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from headrace._config import Config
from headrace._core.datasets import shard_pipe
from headrace._core.lifetime import GRACE_SECONDS, join_thread
from headrace._core.messages import Begin, Failure, Result, Startup, Task
from headrace._core.stopwatch import OTHER, STARTUP, TRANSPORT, WAITING, Stopwatch
from headrace._engine.fetch.fetcher import Fetcher
from headrace.collate._memory import Allocator

Receive = Callable[[], Begin | Task | None]
# A task that has been started. Calling it finishes the batch.
Finish = Callable[[], Result]


class Worker:
    """Receives a `Begin` for each epoch, and answers each `Task` with one `Result`."""

    def __init__(
        self, config: Config, number: int, startup: Startup, allocate: Allocator | None = None
    ) -> None:
        self._is_replacement = startup.is_replacement
        """Runs `worker_init_fn`. If that fails, so does every batch of this worker."""
        self._config = config
        self.where = f"in DataLoader worker {'thread' if config.threaded else 'process'} {number}"
        self._fetcher: Fetcher | None = None
        self._error: Exception | None = None
        self._stopped = False
        self._watch = self._intake_watch = Stopwatch()
        self._watch.enter(STARTUP)
        try:
            if not config.threaded:  # Threads share one copy, which is sharded before they start.
                rank, world = startup.rank, startup.world_size
                shard_pipe(config.dataset, config.num_workers * world, number * world + rank)
            if config.worker_init_fn is not None:
                config.worker_init_fn(number)
            self._fetcher = Fetcher(config, self._watch, allocate)
            self._intake_watch = self._fetcher.intake_watch
        except Exception as error:
            self._error = error

    def serve(self, receive: Receive, reply: Callable[[Result], None]) -> None:
        """Answer tasks until `receive` gives None or `stop` is called."""
        steps, intake = self._steps(receive), None
        if self._fetcher and self._fetcher.overlaps and not self._is_replacement:
            steps, intake = _ahead(steps)
        watch = self._watch
        try:
            watch.enter(WAITING)
            for step in steps:
                if self._stopped:
                    break
                if intake:
                    watch.enter(OTHER)
                    watch.explain_waiting(self._intake_watch.take())
                result = self._with_failure(step())
                watch.enter(TRANSPORT)
                reply(result._replace(times=watch.take()))
                del step, result  # They hold the batch's samples.
                watch.enter(WAITING)
        finally:
            self.stop()
            deadline = time.monotonic() + GRACE_SECONDS
            if self._fetcher:
                self._fetcher.join(deadline)
            if intake:
                join_thread(intake, deadline)

    def stop(self) -> None:
        self._stopped = True
        if self._fetcher:
            self._fetcher.stop()

    def _steps(self, receive: Receive) -> Iterator[Finish]:
        """Read messages, and start each task. If the epoch could not begin, each step says why."""
        error, reported, watch = self._error, False, self._intake_watch
        while not self._stopped and (message := receive()) is not None:
            watch.enter(STARTUP if isinstance(message, Begin) else OTHER)
            if isinstance(message, Begin):
                error, reported = self._begin(message), False
            elif self._fetcher and error is None:
                yield self._start(self._fetcher, message)
            elif reported and self._config.streaming:
                yield partial(Result, ended=True)  # Otherwise the errors would never end.
            else:
                reported = True
                yield partial(Result, error=error)
            watch.enter(WAITING)
        self.stop()

    def _start(self, fetcher: Fetcher, task: Task) -> Finish:
        step = fetcher.start(task)
        self._intake_watch.enter(OTHER)  # Its time is booked before another thread gets the step.
        return step

    def _begin(self, begin: Begin) -> Exception | None:
        if self._fetcher is None:
            return self._error
        try:
            self._fetcher.begin(begin)
        except Exception as error:
            return error
        return None

    def _with_failure(self, result: Result) -> Result:
        """Turn an exception into text, which can travel and keeps its traceback."""
        if not isinstance(result.error, Exception):
            return result
        failure = Failure.of(result.error, self.where, remote=not self._config.threaded)
        return result._replace(error=failure)


def _ahead(steps: Iterator[Finish]) -> tuple[Iterator[Finish], threading.Thread]:
    """Start tasks on a second thread, so that `item_concurrency` has no gap between batches."""
    started: SimpleQueue[Finish | None] = SimpleQueue()

    def intake() -> None:
        try:
            for step in steps:
                started.put(step)
                del step
        except BaseException as error:
            started.put(partial(_raise, error))
        started.put(None)

    thread = threading.Thread(target=intake, name="headrace-intake", daemon=True)
    thread.start()
    return iter(started.get, None), thread


def _raise(error: BaseException) -> NoReturn:
    raise error
