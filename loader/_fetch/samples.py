"""Loading a batch's samples: one after another, or in lanes."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from time import perf_counter, thread_time
from typing import Any

from headrace import _scope
from headrace._errors import Lost
from headrace._fetch.datasets import is_async
from headrace._fetch.lanes import Gather, ThreadLanes
from headrace._fetch.recipe import Recipe
from headrace._fetch.tasks import StreamReader, TaskLanes
from headrace._scope import Draft, Scope

# Waits for a batch's samples. One that failed stands there as a `Lost`.
Pending = Callable[[], list[Any]]


class SampleLoader:
    """Gets `source[key]` for each key of a batch, and runs the loader's transforms on it."""

    def __init__(self, recipe: Recipe) -> None:
        self._transform = recipe.transform
        self._wrap = recipe.decoding.wrap if recipe.decoding else None
        self.prepares = self._transform is not None or self._wrap is not None
        self._tolerant = recipe.on_error != "raise"
        self.lanes: ThreadLanes | TaskLanes | None = None
        if is_async(recipe.dataset):
            self.lanes = TaskLanes(recipe.concurrency, recipe.event_loop)
        elif recipe.concurrency > 1:
            self.lanes = ThreadLanes(recipe.concurrency)
        self._waiting: set[Future[list[Any]]] = set()
        self._stopped = False

    def start(self, draft: Draft, source: Any, keys: Sequence[Any]) -> Pending:
        """Lanes start at once. Without them, the work happens when the result is called."""
        if self.lanes is None:
            return lambda: self._in_turn(draft, source, keys)
        scopes = [Scope(draft, slot) for slot in range(len(keys))]
        if isinstance(self.lanes, ThreadLanes):
            return self.gather(
                self.lanes, lambda n: self._timed(scopes[n], source, keys[n]), len(keys)
            )
        awaited = self.gather(self.lanes, lambda n: _await(scopes[n], source, keys[n]), len(keys))
        if not self.prepares:
            return awaited
        # Transforms compute, so they run here and not on the event loop.
        return lambda: list(map(self.prepare, scopes, awaited()))

    def prepare(self, scope: Scope, sample: Any) -> Any:
        if not self.prepares or isinstance(sample, Lost):
            return sample
        _scope.current.set(scope)
        try:
            if self._transform is not None:
                began = perf_counter()
                sample = self._transform(scope.index, sample)
                scope.draft.transform_seconds.append(perf_counter() - began)
            return self._wrap(sample) if self._wrap else sample
        except Exception as error:
            return scope.draft.lose(error)

    def gather(
        self, lanes: ThreadLanes | TaskLanes | StreamReader, load: Callable[[int], Any], count: int
    ) -> Pending:
        gather = Gather(load, count)
        self._waiting.add(gather.future)
        gather.future.add_done_callback(self._waiting.discard)
        if self._stopped:
            gather.future.cancel()
        else:
            lanes.run(gather, count)
        return lambda: lanes.wait(gather.future)

    def stop(self) -> None:
        self._stopped = True
        for future in list(self._waiting):
            future.cancel()
        if self.lanes:
            self.lanes.stop()

    def join(self, deadline: float) -> None:
        if self.lanes:
            self.lanes.join(deadline)

    def _in_turn(self, draft: Draft, source: Any, keys: Sequence[Any]) -> list[Any]:
        samples: list[Any] = []
        scope = Scope(draft, 0, samples)
        _scope.current.set(scope)
        remaining = iter(keys)
        # As in torch, nothing is loaded after a failure that will fail the batch.
        while len(samples) < len(keys) and (self._tolerant or not draft.has_losses):
            try:
                if self.prepares:
                    samples.append(self.prepare(scope, source[next(remaining)]))
                    continue
                for key in remaining:
                    samples.append(source[key])
            except Exception as error:
                samples.append(draft.lose(error))
        return samples

    def _timed(self, scope: Scope, source: Any, key: Any) -> Any:
        _scope.current.set(scope)
        began, cpu = perf_counter(), thread_time()
        try:
            sample = self.prepare(scope, source[key])
        except Exception as error:
            sample = scope.draft.lose(error)
        scope.draft.lane_seconds.append((perf_counter() - began, thread_time() - cpu))
        return sample


async def _await(scope: Scope, source: Any, key: Any) -> Any:
    _scope.current.set(scope)
    try:
        sample = source[key]
        return await sample if inspect.isawaitable(sample) else sample
    except Exception as error:
        return scope.draft.lose(error)
