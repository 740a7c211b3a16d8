"""The iterator: hands out one batch, and sends one list of indices in."""

import logging
import os
import warnings
from time import perf_counter
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader

from headrace import _lifetime, _torch
from headrace._engine import assembly
from headrace._engine.blueprint import Blueprint
from headrace._engine.feed import Feed
from headrace._engine.sources import CLOSED
from headrace._fetch.tasks import runs_here
from headrace._messages import Failure, Result, Uncollated, add_note
from headrace._options import Options
from headrace._stats.tally import Tally
from headrace._workers.schedule import Ticket
from headrace._workers.watch import TimedOut

logger = logging.getLogger("headrace")


class LoaderIterator(_torch.IteratorBase):
    """A thin handle on the engine, which stops when the handle is collected."""

    def __init__(self, loader: DataLoader[Any], options: Options, feed: Feed, tally: Tally) -> None:
        self._options = options
        self._feed = feed
        self._tally = tally
        self._open(loader)

    def rewind(self, loader: DataLoader[Any]) -> None:
        """Start the next epoch, on the same workers if they can serve it."""
        if self._closed or self._pid != os.getpid() or (self._is_outdated and self._is_outdated()):
            self.close()
            self._open(loader)
            return
        self._refuse_blocking_the_loop()
        # What was sent is still computed, as in torch: it moves the workers' generators on.
        while self._outstanding:
            self._take()
        self._begin(loader)

    def close(self) -> None:
        _lifetime.shut_down(self.detach())

    def detach(self) -> _lifetime.Service:
        """Mark the iterator closed, for a caller that shuts several engines down together."""
        self._closed = True
        self._held: Ticket | None = None
        return self.source

    def __next__(self) -> Any:
        if is_dynamo_compiling():  # a compiled loop must not trace the engine
            return torch.compiler.disable(self.__next__)()
        began = perf_counter()
        try:
            if not _torch.is_profiling():
                return self._next()
            with torch.profiler.record_function("enumerate(DataLoader)#LoaderIterator.__next__"):
                return self._next()
        finally:
            self._tally.add_wait(began, perf_counter())

    def __len__(self) -> int:
        return len(self._sampler)

    def _open(self, loader: DataLoader[Any]) -> None:
        blueprint = Blueprint.of(loader, self._options, self._feed.positional)
        self._recipe, self._window = blueprint.recipe, blueprint.window
        self._is_outdated = blueprint.decode.is_outdated if blueprint.decode else None
        self._refuse_blocking_the_loop()
        assembly.check(blueprint, loader)
        self._sampler: Any = _torch.index_sampler(loader)
        self._persistent = loader.persistent_workers and loader.num_workers > 0
        seeds = self._feed.open(loader, self._recipe)
        self.source, self._transfer = assembly.start(blueprint, loader, seeds, self._tally, self)
        self._pid = os.getpid()
        self._closed = False
        self._outstanding = 0
        try:
            self._begin(loader)
        except BaseException:
            self.close()
            raise

    def _begin(self, loader: DataLoader[Any]) -> None:
        self._held = None
        self._exhausted = False
        self._delivered = 0
        self._promised = _torch.reported_length(loader)
        self._tally.begin_epoch()
        begins, turn = self._feed.begin(loader)
        self._streams = {worker for worker, begin in enumerate(begins) if not begin.progress.ended}
        self.source.begin(begins, turn)
        for _ in range(self._window):
            self._submit()

    def _next(self) -> Any:
        if self._exhausted:
            raise StopIteration
        if self._closed:
            raise RuntimeError(CLOSED)
        if self._options.event_loop is not None:
            self._refuse_blocking_the_loop()
        while True:
            if self._held is None:
                if not self._window:
                    self._submit()
                if not (self._outstanding and self._streams):
                    self._end()
                # Held, so that an error from the sampler does not cost a finished batch.
                ticket = self._held = self._take()
                if self._window:
                    self._submit()
            else:
                ticket = self._held
            self._held = None
            self._feed.advance(ticket)
            result = ticket.result
            assert result is not None
            if result.ended:
                self._streams.discard(ticket.worker)
                continue
            if result.tolerated:
                self._count_errors(result)
            if not result.is_blank:
                return self._deliver(result)

    def _submit(self) -> None:
        if (ticket := self._feed.pull()) is None:
            return
        try:
            self.source.submit(ticket)
            self._outstanding += 1
        except BaseException:
            self.close()
            raise

    def _take(self) -> Ticket:
        try:
            self._outstanding -= 1
            return self.source.take()
        except TimedOut as error:
            self._outstanding += 1
            raise RuntimeError(*error.args) from None
        except BaseException:
            # An interrupt may have cut the bookkeeping short, and going on could lose a batch.
            if self._window or self._feed.positional:
                self.close()
            raise

    def _end(self) -> NoReturn:
        self._exhausted = True
        self._feed.end()
        if not self._persistent:
            self.close()
        raise StopIteration

    def _deliver(self, result: Result) -> Any:
        if result.error is not None:
            raise result.error.exception() if isinstance(result.error, Failure) else result.error
        self._tally.add_batch(result)
        self._delivered += 1
        if self._promised is not None and self._delivered > self._promised:
            warnings.warn(
                f"Length of IterableDataset {self._recipe.dataset} was reported to be "
                f"{self._promised}, but {self._delivered} samples have been fetched. "
                "For multiprocessing data-loading, this may mean that each worker reads a whole "
                "copy: the dataset must split itself by get_worker_info().",
                stacklevel=4,
            )
        if self._transfer.device is None and type(result.batch) is not Uncollated:
            return result.batch
        return self._hand_over(result.batch)

    def _hand_over(self, batch: Any) -> Any:
        """The work that must be done on the caller's thread and stream."""
        began = perf_counter()
        self._transfer.claim(batch)
        move = self._transfer.finish
        if type(batch) is Uncollated:
            samples = batch.samples if self._recipe.batched else batch.samples[0]
            with self._feed.collating():
                batch, move = self._recipe.collate_fn(samples), self._transfer.send_now
            self._tally.late_collate += perf_counter() - began
            began = perf_counter()
        batch = move(batch)
        self._tally.late_transfer += perf_counter() - began
        return batch

    def _count_errors(self, result: Result) -> None:
        on_error, most = self._options.on_error, self._options.max_errors
        for failure in result.tolerated:
            self._feed.errors += 1
            if self._feed.errors > most:
                # An error in a local would form a cycle with this frame, and keep workers alive.
                raise _one_too_many(failure, most)
            logger.warning("on_error=%r: %s", on_error, failure.text)
            self._tally.add_error(on_error)

    def _refuse_blocking_the_loop(self) -> None:
        if self._options.event_loop is not None and runs_here(self._options.event_loop):
            raise RuntimeError(
                "a blocking `for` would stop the event_loop that loads the samples: "
                "write `async for batch in loader`"
            )


def _one_too_many(failure: Failure, most: int) -> BaseException:
    error = failure.exception()
    add_note(error, f"More than max_errors={most} samples have failed in this epoch.")
    return error
