"""Ceilings: the least work that a workload needs, with none of a loader's bookkeeping."""

import asyncio
import threading
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any

import torch
from PIL import Image

from benchmarks.loaders import ours
from benchmarks.loaders.common import normalised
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


def cifar(job: Job, dataset: Any, **settings: Any) -> Iterable[Any]:
    """The CIFAR recipe written by hand. Each sample only takes its bytes and torch's draws."""
    whole, real = torch.empty((), dtype=torch.int64), torch.empty(())

    def draw(image: Image.Image) -> tuple[bytes, int, int, bool]:
        top, left = int(whole.random_(9)), int(whole.random_(9))
        return image.tobytes(), top, left, real.uniform_().item() < 0.5

    def collate(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        drawn, labels = zip(*samples, strict=True)
        data, *draws = zip(*drawn, strict=True)
        tops, lefts, flips = map(torch.tensor, draws)
        pixels = torch.frombuffer(bytearray().join(data), dtype=torch.uint8)
        pixels = pixels.view(-1, job.side, job.side, 3).permute(0, 3, 1, 2)
        padded = torch.nn.functional.pad(pixels.contiguous(), (4, 4, 4, 4))
        windows = padded.unfold(2, job.side, 1).unfold(3, job.side, 1)
        crops = windows[torch.arange(len(samples)), :, tops, lefts]
        crops[flips] = crops[flips].flip(-1)
        return normalised(crops), torch.tensor(labels)

    dataset.transform = draw
    return ours.stock(job, dataset, collate_fn=collate, **settings)


class PinnedCopy:
    """Copies one batch, which is already in pinned memory, to the GPU over and over."""

    def __init__(self, job: Job, dataset: Any) -> None:
        self.batch = torch.stack([dataset[i][0] for i in range(job.batch_size)]).pin_memory()
        self.ids = torch.arange(job.samples).split(job.batch_size)

    def __iter__(self) -> Iterator[Any]:
        return ((self.batch.cuda(non_blocking=True), ids) for ids in self.ids)
