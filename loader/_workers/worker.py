"""A worker's loop, the same in a process and in a thread."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from headrace._fetch.datasets import shard_pipe
from headrace._fetch.fetcher import Fetcher
from headrace._fetch.recipe import Recipe
from headrace._lifetime import GRACE_SECONDS, join_thread
from headrace._messages import Begin, Failure, Result, Task
from headrace.collate._memory import Allocator

Receive = Callable[[], Begin | Task | None]
Step = Callable[[], Result]


class Worker:
    def __init__(self, recipe: Recipe, number: int, allocate: Allocator | None = None) -> None:
        """Runs `worker_init_fn`. If that fails, so does every batch of this worker."""
        self._recipe = recipe
        self.where = f"in DataLoader worker {'thread' if recipe.threaded else 'process'} {number}"
        self._fetcher: Fetcher | None = None
        self._error: Exception | None = None
        self._stopped = False
        try:
            if not recipe.threaded:  # threads share one copy, which their crew shards
                world = recipe.world_size
                shard_pipe(recipe.dataset, recipe.num_workers * world, number * world + recipe.rank)
            if recipe.worker_init_fn is not None:
                recipe.worker_init_fn(number)
            self._fetcher = Fetcher(recipe, allocate)
        except Exception as error:
            self._error = error

    def serve(self, receive: Receive, reply: Callable[[Result], None]) -> None:
        """Answer tasks until `receive` gives None or `stop` is called."""
        steps, intake = self._steps(receive), None
        if self._fetcher and self._fetcher.overlaps:
            steps, intake = _ahead(steps)
        try:
            for step in steps:
                if self._stopped:
                    break
                reply(self._worded(step()))
                del step  # it holds the batch's samples
        finally:
            self.stop()
            deadline = time.monotonic() + GRACE_SECONDS
            if self._fetcher:
                self._fetcher.join(deadline)
            if intake:
                join_thread(intake, deadline)

    def stop(self) -> None:
        was_stopped, self._stopped = self._stopped, True
        if self._fetcher and not was_stopped:
            self._fetcher.stop()

    def _steps(self, receive: Receive) -> Iterator[Step]:
        error, reported = self._error, False
        while not self._stopped and (message := receive()) is not None:
            if isinstance(message, Begin):
                error, reported = self._begin(message), False
            elif self._fetcher and error is None:
                yield self._fetcher.start(message)
            elif reported and self._recipe.streaming:
                yield partial(Result, ended=True)  # or the errors would never end
            else:
                reported = True
                yield partial(Result, error=error)
        self.stop()

    def _begin(self, begin: Begin) -> Exception | None:
        if self._fetcher is None:
            return self._error
        try:
            self._fetcher.begin(begin)
        except Exception as error:
            return error
        return None

    def _worded(self, result: Result) -> Result:
        if not isinstance(result.error, Exception):
            return result
        failure = Failure.of(result.error, self.where, remote=not self._recipe.threaded)
        return result._replace(error=failure)


def _ahead(steps: Iterator[Step]) -> tuple[Iterator[Step], threading.Thread]:
    """Start tasks as they arrive, so that lanes go from one batch to the next without a gap."""
    started: SimpleQueue[Step | None] = SimpleQueue()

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
