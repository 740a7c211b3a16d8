"""The ceiling on slow storage: lanes that only wait. Nothing is shuffled, ordered or collated."""

import asyncio
import threading
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

from benchmarks.spec import Job


class ThreadPool:
    """Plain threads on plain queues, which spares the futures of a `ThreadPoolExecutor`."""

    def __init__(self, job: Job, dataset: Any, in_flight: int) -> None:
        self.job = job
        self.dataset = dataset
        self.indices: SimpleQueue[int] = SimpleQueue()
        self.samples: SimpleQueue[Any] = SimpleQueue()
        for _ in range(in_flight):
            threading.Thread(target=self._lane, daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        for index in range(self.job.samples):
            self.indices.put(index)
        for _ in range(self.job.samples // self.job.batch_size):
            samples = [self.samples.get() for _ in range(self.job.batch_size)]
            yield list(zip(*samples, strict=True))

    def _lane(self) -> None:
        while True:
            self.samples.put(self.dataset[self.indices.get()])


class EventLoop:
    """Tasks on one asyncio loop, which runs undisturbed on a thread of its own."""

    def __init__(self, job: Job, dataset: Any, in_flight: int) -> None:
        self.job = job
        self.dataset = dataset
        self.in_flight = in_flight
        self.batches: SimpleQueue[list[Any]] = SimpleQueue()
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def __iter__(self) -> Iterator[Any]:
        epoch = asyncio.run_coroutine_threadsafe(self._epoch(), self.loop)
        for _ in range(self.job.samples // self.job.batch_size):
            yield self.batches.get()
        epoch.result()

    async def _epoch(self) -> None:
        indices = iter(range(self.job.samples))
        samples: list[Any] = []

        async def lane() -> None:
            for index in indices:
                samples.append(await self.dataset[index])
                if len(samples) == self.job.batch_size:
                    self.batches.put(list(zip(*samples, strict=True)))
                    samples.clear()

        await asyncio.gather(*(lane() for _ in range(self.in_flight)))
