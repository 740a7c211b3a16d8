"""Where an iterator's results come from: workers, or the calling thread."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from headrace import _scope
from headrace._engine.finisher import Finisher
from headrace._engine.stage import Stage
from headrace._fetch.datasets import shard_pipe
from headrace._fetch.fetcher import Fetcher
from headrace._fetch.recipe import Recipe
from headrace._lifetime import TICK_SECONDS, join_thread
from headrace._messages import Begin, Failure
from headrace._seeds import generators_kept
from headrace._stats.tally import Tally
from headrace._workers.pool import Pool
from headrace._workers.schedule import Ticket
from headrace._workers.watch import Watch

CLOSED = "the loader was closed, or stopped by an earlier error: call iter() on it to start again"


class Inline:
    """No workers: every stage runs inside `take`, and errors stay as they were raised."""

    def __init__(self, recipe: Recipe, finisher: Finisher) -> None:
        shard_pipe(recipe.dataset, recipe.world_size, recipe.rank)
        self._fetcher = Fetcher(recipe)
        self._finisher = finisher
        self._positional = recipe.positional
        self._ticket: Ticket | None = None
        self.needs_stopping = self._fetcher.overlaps or recipe.decoding is not None

    def begin(self, begins: Sequence[Begin], turn: int) -> None:
        with generators_kept() if self._positional else nullcontext():
            self._fetcher.begin(begins[0])

    def submit(self, ticket: Ticket) -> None:
        self._ticket = ticket

    def take(self) -> Ticket:
        ticket, self._ticket = self._ticket, None
        assert ticket is not None
        token = _scope.current.set(None)  # this loader may be running inside another's dataset
        try:
            if self._positional:
                with generators_kept():
                    result = self._fetcher.start(ticket.task)()
            else:
                result = self._fetcher.start(ticket.task)()
            ticket.result = self._finisher.start(result)() if self._finisher.has_work else result
        finally:
            _scope.current.reset(token)
        return ticket

    def stop(self) -> None:
        self._fetcher.stop()

    def join(self, deadline: float) -> None:
        self._fetcher.join(deadline)
        self._finisher.close()


class Prefetching:
    """The worker pool and, if it has anything to do, the stage behind it."""

    def __init__(self, pool: Pool, watch: Watch, tally: Tally) -> None:
        self._pool = pool
        self._watch = watch
        self._tally = tally
        self._stage: Stage | None = None
        self._threads: list[threading.Thread] = []
        self._crash: Failure | None = None
        self._stopped = False
        self.begin = pool.begin
        self.submit = pool.submit

    def add_collector(self) -> None:
        self._pool.collects_in_background = True
        self._start_thread("headrace-collector", self._pool.collect_until_stopped)

    def add_stage(self, stage: Stage) -> None:
        self._stage = stage
        self._start_thread("headrace-stage", stage.run)

    def take(self) -> Ticket:
        pool, stage, tally = self._pool, self._stage, self._tally
        since = time.monotonic()
        if stage:
            tally.gpu_ready += stage.ready
        else:
            pool.refresh()
        tally.cpu_ready += pool.ready
        tally.looks += 1
        while not self._stopped:
            if pool.deaths:
                tally.replaced_workers += self._watch.replace_dead()
            if (ticket := (stage or pool).take(TICK_SECONDS)) is not None:
                return ticket
            if self._crash and not self._stopped:
                raise self._crash.exception()
            self._watch.check(since)
        raise RuntimeError(CLOSED)

    def stop(self) -> None:
        self._stopped = True
        if self._stage:
            self._stage.stop()
        self._pool.stop()

    def join(self, deadline: float) -> None:
        try:
            for thread in self._threads:
                join_thread(thread, deadline)
        finally:
            self._pool.join(deadline)

    def _start_thread(self, name: str, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._crash = Failure.of(error, f"in thread {name}", remote=False)

        self._threads.append(threading.Thread(target=run, name=name, daemon=True))
        self._threads[-1].start()
