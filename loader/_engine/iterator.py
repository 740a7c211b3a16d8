"""What `iter(loader)` returns. It joins a task source to an engine, and delivers the results.

`iter()` runs `rewind`, which opens an engine and begins an epoch. `next()` runs `_next`, which
takes a result from the engine, delivers it, and tells the task source so.
"""

import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling

from headrace._config import Config
from headrace._core import lifetime, torch_private
from headrace._core.messages import Failure, Result, Uncollated, add_note
from headrace._core.seeds import seeded
from headrace._core.stopwatch import COLLATE, CONSUMER, SAMPLER, STARTUP, TRANSFER
from headrace._engine import engines
from headrace._engine.auto import Scaler, needs_workers
from headrace._engine.engines import CLOSED, Engine
from headrace._engine.fetch.tasks import runs_here
from headrace._engine.tally import Tally
from headrace._engine.task_source import TaskSource
from headrace._engine.workers.schedule import Ticket
from headrace._engine.workers.supervisor import TimedOut

logger = logging.getLogger("headrace")

_PROFILER_LABEL = "enumerate(DataLoader)#LoaderIterator.__next__"


class LoaderIterator(torch_private.IteratorBase):
    """A handle on a running engine, which stops when the handle is collected.

    An interrupt can come at any line, so there is one rule: whatever exception leaves `iter()` or
    `next()` closes the iterator, and the batch in hand does not count as delivered. Exempt are the
    errors that the iterator passes on deliberately, which it marks with `_intact` first.
    """

    engine: Engine | None = None

    def __init__(
        self, config: Config, tasks: TaskSource, tally: Tally, scaler: Scaler | None
    ) -> None:
        self._config = config
        self.tasks = tasks
        self._tally, self._watch = tally, tally.loop
        self._scaler = scaler
        self._persistent = config.persistent_workers and config.num_workers > 0
        self.is_closed = True

    def __len__(self) -> int:
        return len(self._config.index_sampler)

    @property
    def is_reusable(self) -> bool:
        """False if the workers are another process's, or hold an old dataset or decoder."""
        if self.is_closed or self._pid != os.getpid() or self.tasks.needs_new_workers():
            return False
        return not (self._config.decoder and self._config.decoder.is_outdated())

    def rewind(self, reported_length: int | None) -> None:
        """Start an epoch, with the workers of the last one if they can be kept."""
        self._refuse_blocking_the_loop()
        self._intact = False
        self.reported_length = reported_length
        self._tally.begin_epoch()
        is_reused = self.is_reusable
        try:
            if is_reused:
                self._drain()
            else:
                self.close()
                self._open()
            self._begin()
            self._watch.enter(CONSUMER)
        except BaseException as error:
            if not (is_reused and self._is_deliberate(error)):
                self.close()
            raise

    def _drain(self) -> None:
        """What was sent is still computed, as in torch: it moves the workers' generators on."""
        assert self.engine is not None
        try:
            self.engine.drain()
        except TimedOut as error:
            self._intact = True
            raise RuntimeError(*error.args) from None

    def _open(self) -> None:
        self._pid = os.getpid()
        self.engine = engines.build(self._config, self.tasks, self._tally, self._scaler, self)
        self._transfer = self.engine.start(self._config).transfer
        self.is_closed = False

    def _begin(self) -> None:
        """Tell the workers of the epoch, and send the first tasks."""
        assert self.engine is not None
        self._exhausted = False
        self._delivered = 0
        self._watch.enter(STARTUP)
        begins, turn = self.tasks.begin()
        # Workers whose streams have run out leave this set. Otherwise the sampler ends the epoch.
        self._live_workers = {worker for worker, begin in enumerate(begins) if not begin.ended}
        self.engine.begin(begins, turn, self._pull)

    def _pull(self) -> Ticket | None:
        """The engine calls this for each new task. The sampler's own error leaves it running."""
        self._watch.enter(SAMPLER)
        try:
            return self.tasks.pull()
        except Exception:
            self._intact = True
            raise

    def __next__(self) -> Any:
        if is_dynamo_compiling():  # A compiled loop must not trace the engine.
            return torch.compiler.disable(self.__next__)()
        self._intact = False
        # If the batch in hand is not delivered after all, this puts the task source back.
        self._take_back: Callable[[], None] | None = None
        try:
            if torch_private.is_profiling():
                with torch.profiler.record_function(_PROFILER_LABEL):
                    batch = self._next()
            else:
                batch = self._next()
            self._watch.enter(CONSUMER)
            return batch
        except BaseException as error:
            self._watch.enter(CONSUMER)
            if self._is_deliberate(error):
                raise
            if self._take_back:
                self._take_back()
            # Without workers, torch's iterator goes on after an interrupt, one batch short.
            if self._config.num_workers or self.tasks.can_retry:
                self.close()
            raise

    def _next(self) -> Any:
        if self._exhausted:
            self._intact = True
            raise StopIteration
        if self.is_closed:
            raise RuntimeError(CLOSED)
        if self._config.event_loop is not None:
            self._refuse_blocking_the_loop()
        while (ticket := self._take()) is not None:
            result = ticket.result
            assert result is not None
            self._take_back = self.tasks.undoer()
            try:
                if result.tolerated:
                    self._count_errors(result)
                if result.ended:
                    self._live_workers.discard(ticket.worker)
                elif not result.is_blank:
                    return self._deliver(result)
            finally:
                # This comes last, because a signal handler may save the state at any moment.
                self.tasks.advance(ticket)
            self._take_back = None
        self._end()

    def _take(self) -> Ticket | None:
        assert self.engine is not None
        try:
            return self.engine.next(self._pull) if self._live_workers else None
        except TimedOut as error:
            self._intact = True
            raise RuntimeError(*error.args) from None

    def _count_errors(self, result: Result) -> None:
        on_error, most = self._config.on_error, self._config.max_errors
        for failure in result.tolerated:
            self.tasks.errors += 1
            if self.tasks.errors > most:
                self._intact = True
                # An error in a local would form a cycle with this frame, and keep workers alive.
                raise _one_too_many(failure, most)
            logger.warning("on_error=%r: %s", on_error, failure.text)
            self._tally.add_error(on_error)

    def _deliver(self, result: Result) -> Any:
        self._intact = True  # Whatever fails from here on is the batch's own error.
        if result.error is not None:
            raise result.error.exception() if isinstance(result.error, Failure) else result.error
        self._tally.add_batch(result)
        for notice in result.notices:
            if notice not in self._tally.notices:
                self._tally.notices.add(notice)
                warnings.warn(notice, stacklevel=4)
        self._delivered += 1
        if self.reported_length is not None and self._delivered > self.reported_length:
            warnings.warn(
                f"Length of IterableDataset {self._config.dataset} was reported to be "
                f"{self.reported_length}, but {self._delivered} samples have been fetched. "
                "For multiprocessing data-loading, this may mean that each worker reads a whole "
                "copy: the dataset must split itself by get_worker_info().",
                stacklevel=4,
            )
        if self._transfer.device is None and type(result.batch) is not Uncollated:
            return result.batch
        return self._hand_over(result.batch, result.ready)

    def _hand_over(self, batch: Any, ready: object) -> Any:
        """The work that must be done on the caller's thread and stream."""
        self._watch.enter(TRANSFER)
        self._transfer.claim(batch, ready)
        move = self._transfer.finish
        if type(batch) is Uncollated:
            samples = batch.samples if self._config.batched else batch.samples[0]
            self._watch.enter(COLLATE)
            with seeded(batch.key):
                batch, move = self._config.collate_fn(samples), self._transfer.send_now
            self._watch.enter(TRANSFER)
        return move(batch)

    def _end(self) -> NoReturn:
        self._exhausted = True
        self.tasks.end()
        self._watch.enter(STARTUP)  # Stopping the workers counts with starting them.
        if scaler := self._scaler:
            scaler.end_epoch(
                needs_workers=needs_workers(self._config), keeps_workers=self._persistent
            )
        if not self._persistent or (scaler and not scaler.count):
            self.close()
        self._intact = True
        raise StopIteration

    def close(self) -> None:
        LoaderIterator.close_all([self])

    @staticmethod
    def close_all(iterators: "list[LoaderIterator]") -> None:
        """Closing them together lets them share one period of grace."""
        for iterator in iterators:
            iterator.is_closed = True
        lifetime.shut_down(*(iterator.engine for iterator in iterators if iterator.engine))

    def _is_deliberate(self, error: BaseException) -> bool:
        return self._intact and isinstance(error, Exception)

    def _refuse_blocking_the_loop(self) -> None:
        if self._config.event_loop is not None and runs_here(self._config.event_loop):
            self._intact = True
            raise RuntimeError(
                "a blocking `for` would stop the event_loop that loads the samples: "
                "write `async for batch in loader`"
            )


def _one_too_many(failure: Failure, most: int) -> BaseException:
    error = failure.exception()
    add_note(error, f"More than max_errors={most} samples have failed in this epoch.")
    return error
