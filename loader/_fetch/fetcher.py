"""Takes a task through loading, decoding and collation."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter, thread_time
from typing import Any

from headrace import _scope, _seeds
from headrace._errors import settle
from headrace._fetch import table
from headrace._fetch.datasets import seed_pipe
from headrace._fetch.indexed import Indexed
from headrace._fetch.recipe import Recipe
from headrace._fetch.samples import Pending, SampleLoader
from headrace._fetch.streamed import Streamed
from headrace._messages import Begin, Failure, Progress, Result, Task, add_note, show
from headrace._scope import Draft
from headrace.collate._memory import Allocator, allocator

Reader = Indexed | Streamed


class Fetcher:
    """Call `begin` for each epoch, `start` for each task, and what `start` returns, in order.

    A task's error comes back in its result.
    """

    _reader: Reader | None = None
    _begin: Begin

    def __init__(self, recipe: Recipe, allocate: Allocator | None = None) -> None:
        self._recipe = recipe
        self._allocate = allocate
        self._loader = SampleLoader(recipe)
        self._is_table = table.is_table(recipe)
        # Whether it pays to start a task before the previous one has finished.
        self.overlaps = self._loader.lanes is not None
        shares_generators = recipe.threaded or self.overlaps
        self._private = recipe.positional or shares_generators
        # Seeding from a background thread would disturb whoever else is drawing.
        self._reseeds = recipe.positional and not (shares_generators and recipe.num_workers)

    def begin(self, begin: Begin) -> None:
        self._begin = begin
        if self._reader:
            self._reader.close()
        if self._reseeds:
            _seeds.seed_generators(begin.key)
        seed_pipe(self._recipe.dataset, begin.pipe_seed)
        if self._recipe.streaming:
            self._reader = Streamed(self._recipe, self._loader, begin)
        else:
            self._reader = Indexed(self._recipe, self._loader)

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
        if self._recipe.decoding:
            self._recipe.decoding.close()

    def _draft(self, number: int) -> Draft:
        key = self._begin.key
        if self._reseeds:
            _seeds.seed_generators((*key, number))
        return Draft(key, number, self._private, self._recipe.decoding)

    def _start(self, reader: Reader, number: int, indices: Any) -> Callable[[], Result]:
        try:
            if isinstance(reader, Indexed):
                draft = self._draft(number)
                return partial(self._finish, reader, draft, reader.start(draft, indices), None)
            if reader.batches < self._begin.progress.batches:
                self._replay(reader, indices)
            draft = self._draft(reader.batches)
            began, cpu = perf_counter(), thread_time()
            pending = reader.start(draft, indices)
            draft.seconds, draft.cpu_seconds = perf_counter() - began, thread_time() - cpu
            if pending is None:
                return partial(Result, ended=True, progress=reader.progress)
            return partial(self._finish, reader, draft, pending, reader.progress)
        except Exception as error:
            return partial(Result, error=error, progress=reader.progress)

    def _replay(self, reader: Streamed, indices: Any) -> None:
        """Read again, with the same draws, what was delivered before the state was saved."""
        saved = self._begin.progress
        self._begin = self._begin._replace(progress=Progress())
        for number in range(saved.batches):
            with suppress(Exception):  # an error was delivered too
                reader.start(self._draft(number), indices)
        if (reached := reader.progress) and reached.samples != saved.samples:
            raise RuntimeError(
                f"cannot resume the stream: the state was saved after {saved.samples} samples, "
                f"and reading it again gave {reached.samples}"
            )

    def _gather(self, reader: Reader, task: Task) -> Result:
        began = perf_counter()
        batch = table.gather(self._recipe.dataset, task.indices, self._allocate)
        if batch is None:
            return self._start(reader, task.number, table.as_list(task.indices))()
        seconds = perf_counter() - began
        return Result(batch, len(task.indices), (seconds, seconds, 0.0, 0.0, 0.0))

    def _finish(
        self, reader: Reader, draft: Draft, pending: Pending, progress: Progress | None
    ) -> Result:
        recipe = self._recipe
        tolerated: Sequence[Failure] = ()
        try:
            began, cpu = perf_counter(), thread_time()
            samples = pending()
            if draft.has_losses:
                samples, draft.indices, tolerated = settle(
                    samples, draft.indices, recipe.on_error, partial(reader.substitute, draft)
                )
                if not samples:
                    return Result(tolerated=tolerated, progress=progress)
            loaded = perf_counter()
            draft.seconds += loaded - began
            draft.cpu_seconds += thread_time() - cpu
            batch, size, undecodable = self._collate(draft, samples)
        except Exception as error:
            if isinstance(error, StopIteration) and recipe.streaming:  # from `collate_fn`
                return Result(ended=True, progress=progress)
            return Result(error=error, progress=progress)
        fetch, fetch_cpu, transform, decode = draft.times()
        rest = perf_counter() - loaded
        collate, decode = (0.0, decode + rest) if recipe.decoding else (rest, decode)
        times = fetch, fetch_cpu, transform, collate, decode
        return Result(batch, size, times, (*tolerated, *undecodable), progress)

    def _collate(self, draft: Draft, samples: Any) -> tuple[Any, int, Sequence[Failure]]:
        recipe = self._recipe
        _scope.current.set(None)
        token = allocator.set(self._allocate)
        try:
            if recipe.decoding:
                return recipe.decoding.finish(draft, samples)
            size = len(samples) if type(samples) is list else len(draft.indices)
            try:
                return recipe.collate_fn(samples if recipe.batched else samples[0]), size, ()
            except Exception as error:
                add_note(error, f"While collating samples {show(list(draft.indices[:size]))}.")
                raise
        finally:
            allocator.reset(token)
