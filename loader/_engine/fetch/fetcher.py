"""Takes a task through loading, decoding and collation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from headrace._cache import readers
from headrace._cache.memo import Visit
from headrace._config import Config
from headrace._core import context, keys, seeds
from headrace._core.context import BatchContext
from headrace._core.datasets import seed_pipe
from headrace._core.errors import settle
from headrace._core.messages import Begin, Failure, Progress, Result, Task, add_note, show
from headrace._core.scoped import call_with
from headrace._core.stopwatch import COLLATE, DECODE, FETCH, OTHER, Stopwatch
from headrace._engine.fetch import stacking, table
from headrace._engine.fetch.indexed import Indexed
from headrace._engine.fetch.samples import Pending, SampleLoader
from headrace._engine.fetch.streamed import Streamed
from headrace.collate._memory import Allocator, allocator


class Fetcher:
    """Call `begin` for each epoch, `start` for each task, and what `start` returns, in order.

    A task's error comes back in its result.
    """

    _reader: Indexed | Streamed | None = None
    _begin: Begin

    def __init__(self, config: Config, watch: Stopwatch, allocate: Allocator | None = None) -> None:
        self._config = config
        self._allocate = allocate
        self._loader = SampleLoader(config)
        self._is_table = table.is_table(config)
        # Whether it pays to start a task before the previous one has finished.
        self.overlaps = self._loader.lanes is not None
        self._threaded = config.threaded or self.overlaps
        self._watch = watch
        # A worker whose tasks overlap calls `begin` and `start` on a second thread.
        self.intake_watch = Stopwatch() if self.overlaps and config.num_workers else watch

    def begin(self, begin: Begin) -> None:
        self._begin = begin
        # Seeding from a background thread would disturb whoever else is drawing.
        reseeds = begin.seeded and not (self._threaded and self._config.num_workers)
        # Lanes load a batch's samples in any order.
        each = begin.is_old or self.overlaps
        self._new_batch = partial(_new_batch, begin, self._config, reseeds, self._threaded, each)
        if self._reader:
            self._reader.close()
        if reseeds:
            seeds.seed_generators(begin.key)
        seed_pipe(self._config.dataset, begin.pipe_seed)
        if self._config.streaming:
            self._reader = Streamed(self._config, self._loader, begin, self._new_batch)
        else:
            self._reader = Indexed(self._config, self._loader, begin)

    def start(self, task: Task) -> Callable[[], Result]:
        reader = self._reader
        assert reader is not None
        if self._is_table:
            return partial(self._gather, reader, task)
        return self._start(reader, *task)

    def stop(self) -> None:
        self._loader.stop()

    def join(self, deadline: float) -> None:
        self._loader.join(deadline)
        if self._config.decoder:
            self._config.decoder.close()

    def _start(self, reader: Indexed | Streamed, number: int, indices: Any) -> Callable[[], Result]:
        if isinstance(reader, Indexed):
            step = _caught(partial(self._start_indexed, reader, number, indices))
            if self._begin.progress is None:
                return step
            return lambda: _with_progress(step(), reader.progress)
        step = _caught(partial(self._start_streamed, reader, indices))
        # The stream may be read further before this batch is finished, so its state is taken now.
        report = _with_progress(Result(), reader.progress)
        if report.error:
            return lambda: report
        return lambda: step()._replace(progress=report.progress) if report.progress else step()

    def _start_indexed(self, reader: Indexed, number: int, indices: Any) -> Callable[[], Result]:
        batch = self._new_batch(number)
        return partial(self._finish, reader, batch, reader.start(batch, indices))

    def _start_streamed(self, reader: Streamed, indices: Any) -> Callable[[], Result]:
        self.intake_watch.enter(FETCH)
        if (started := reader.start(indices)) is None:
            return partial(Result, ended=True)
        return partial(self._finish, reader, *started)

    def _gather(self, reader: Indexed | Streamed, task: Task) -> Result:
        self._watch.enter(FETCH)
        rows = table.gather(self._config.dataset, task.indices, self._allocate)
        if rows is None:
            return self._start(reader, task.number, table.as_list(task.indices))()
        return Result(rows, len(task.indices))

    def _finish(self, reader: Indexed | Streamed, batch: BatchContext, pending: Pending) -> Result:
        config, watch = self._config, self._watch
        tolerated: Sequence[Failure] = ()
        try:
            watch.enter(FETCH)
            samples = pending()
            if batch.has_losses:
                samples, batch.indices, tolerated = settle(
                    samples, batch.indices, config.on_error, partial(reader.substitute, batch)
                )
                if not samples:
                    return Result(tolerated=tolerated)
            batch.itemise(watch, watch.enter(DECODE if config.decoder else COLLATE))
            result = call_with(allocator, self._allocate, self._collate, batch, samples)
        except Exception as error:
            if isinstance(error, StopIteration) and config.streaming:  # from `collate_fn`
                return Result(ended=True)
            return Result(error=error)
        watch.enter(OTHER)
        if visit := batch.visit:
            lines, notices = (
                [*result.lines, *visit.lines.items()],
                [*result.notices, *visit.notices],
            )
            result = result._replace(lines=lines, notices=notices)
        if not self._threaded:  # Letting go of the GIL would cost a thread its turn.
            watch.count_queueing()
        return result._replace(tolerated=(*tolerated, *result.tolerated)) if tolerated else result

    def _collate(self, batch: BatchContext, samples: Any) -> Result:
        config = self._config
        context.current.set(None)
        if config.decoder:
            return config.decoder.collate(batch, samples)
        size = len(samples) if type(samples) is list else len(batch.indices)
        collate = stacking.faster(config.collate_fn)
        try:
            return Result(collate(samples if config.batched else samples[0]), size)
        except Exception as error:
            add_note(error, f"While collating samples {show(list(batch.indices[:size]))}.")
            raise


def _new_batch(
    begin: Begin, config: Config, reseeds: bool, threaded: bool, each: bool, number: int
) -> BatchContext:
    if reseeds:
        seeds.seed_generators(keys.batch(begin.key, number))
    batch = BatchContext(
        begin.key,
        number,
        seeded=begin.seeded,
        threaded=threaded,
        decoder=config.decoder,
        seeds_samples=each,
    )
    batch.is_old = begin.is_old
    if config.store:
        readers.install()
        batch.visit = Visit(config.store, threaded)
    return batch


def _caught(start: Callable[[], Callable[[], Result]]) -> Callable[[], Result]:
    """An error in starting a task waits for that task's turn."""
    try:
        return start()
    except Exception as error:
        return partial(Result, error=error)


def _with_progress(result: Result, progress: Callable[[], Progress | None]) -> Result:
    try:
        return result._replace(progress=progress())
    except Exception as error:  # from the dataset's `state_dict`
        return Result(error=error)
