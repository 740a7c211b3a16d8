"""Loading a batch's samples: one after another, or in lanes."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from operator import getitem
from time import perf_counter, thread_time
from typing import Any

from headrace._config import Config
from headrace._core import context
from headrace._core.context import BatchContext, SampleContext
from headrace._core.datasets import is_async
from headrace._core.errors import FailedSample
from headrace._core.own_draws import awaited_by
from headrace._engine.fetch.lanes import Gather, ThreadLanes
from headrace._engine.fetch.tasks import StreamReader, TaskLanes

# Waits for a batch's samples. One that failed stands there as a `FailedSample`.
Pending = Callable[[], list[Any]]


class SampleLoader:
    """Gets `source[key]` for each key of a batch, and runs the loader's transforms on it."""

    def __init__(self, config: Config) -> None:
        self._transform = config.transform
        decoder = self._decoder = config.decoder
        self._wrap = decoder.prepare if decoder and decoder.prepares else None
        self.prepares = self._transform is not None or decoder is not None
        self._tolerant = config.on_error != "raise"
        self.lanes: ThreadLanes | TaskLanes | None = None
        if is_async(config.dataset):
            self.lanes = TaskLanes(config.item_concurrency, config.event_loop)
        elif config.item_concurrency > 1:
            self.lanes = ThreadLanes(config.item_concurrency)
        self._waiting: set[Future[list[Any]]] = set()
        self._cpu_counted = 0.0
        self._stopped = False

    def start(self, batch: BatchContext, source: Any, keys: Sequence[Any]) -> Pending:
        """Lanes start at once. Without them, the work happens when the result is called."""
        if self.lanes is None:
            return lambda: self._in_turn(batch, source, keys)
        places = [SampleContext(batch, slot) for slot in range(len(keys))]
        if isinstance(self.lanes, ThreadLanes):
            return self.gather(
                self.lanes, lambda n: self._timed(places[n], source, keys[n]), len(keys)
            )
        awaited = self.gather(
            self.lanes, lambda n: self._await(places[n], source, keys[n]), len(keys)
        )
        if not self.prepares:
            return awaited
        # Transforms compute, so they run here and not on the event loop.
        return lambda: list(map(self.prepare, places, awaited()))

    def prepare(self, place: SampleContext, sample: Any) -> Any:
        if (self._transform is None and self._wrap is None) or isinstance(sample, FailedSample):
            return sample
        context.current.set(place)
        try:
            if self._transform is not None:
                began, cpu = perf_counter(), thread_time()
                sample = place.run(self._transform, place.index, sample)
                place.batch.transform_seconds.append((perf_counter() - began, thread_time() - cpu))
            return place.run(self._wrap, sample) if self._wrap else sample
        except Exception as error:
            return place.batch.lose(error)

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

    def _in_turn(self, batch: BatchContext, source: Any, keys: Sequence[Any]) -> list[Any]:
        samples: list[Any] = []
        place = SampleContext(batch, 0, samples)
        context.current.set(place)
        remaining = iter(keys)
        # As in torch, nothing is loaded after a failure that will fail the batch.
        while len(samples) < len(keys) and (self._tolerant or not batch.has_losses):
            try:
                if self.prepares:
                    samples.append(self.prepare(place, place.run(getitem, source, next(remaining))))
                    continue
                for key in remaining:
                    samples.append(source[key])
            except Exception as error:
                samples.append(batch.lose(error))
        return samples

    def _timed(self, place: SampleContext, source: Any, key: Any) -> Any:
        context.current.set(place)
        began, cpu = perf_counter(), thread_time()
        try:
            sample = self.prepare(place, place.run(getitem, source, key))
        except Exception as error:
            sample = place.batch.lose(error)
        place.batch.lane_seconds.append((perf_counter() - began, thread_time() - cpu))
        return sample

    async def _await(self, place: SampleContext, source: Any, key: Any) -> Any:
        context.current.set(place)
        began = thread_time()
        try:
            sample = source[key]
            if inspect.isawaitable(sample):
                sample = await (awaited_by(place.run, sample) if self._decoder else sample)
        except Exception as error:
            sample = place.batch.lose(error)
        # Tasks share a thread, so each counts only the CPU time that no other has counted.
        began, self._cpu_counted = max(began, self._cpu_counted), thread_time()
        place.batch.lane_seconds.append((0.0, self._cpu_counted - began))
        return sample
