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
    """Tasks on one asyncio loop, which runs on the consumer's thread."""

    def __init__(self, job: Job, dataset: Any, in_flight: int) -> None:
        self.job = job
        self.dataset = dataset
        self.in_flight = in_flight
        self.loop = asyncio.new_event_loop()

    def __iter__(self) -> Iterator[Any]:
        indices = iter(range(self.job.samples))
        samples: asyncio.Queue[Any] = asyncio.Queue()

        async def lane() -> None:
            for index in indices:
                samples.put_nowait(await self.dataset[index])

        async def batch() -> list[Any]:
            return [await samples.get() for _ in range(self.job.batch_size)]

        lanes = [self.loop.create_task(lane()) for _ in range(self.in_flight)]
        for _ in range(self.job.samples // self.job.batch_size):
            yield list(zip(*self.loop.run_until_complete(batch()), strict=True))
        self.loop.run_until_complete(asyncio.gather(*lanes))

    def close(self) -> None:
        self.loop.close()
