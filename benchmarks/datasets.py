"""Datasets with no images to decode. Each sample carries its index, for the audit."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from benchmarks.spec import Job

LATENCY = 0.02


class Computed(Dataset[Any]):
    def __init__(self, length: int, sample: Callable[[int], Any]) -> None:
        self.length = length
        self.sample = sample

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        return self.sample(index)


class Awaited(Computed):
    async def __getitem__(self, index: int) -> Any:
        return await self.sample(index)


def large(job: Job) -> Computed:
    # A small pool, so that peak memory is the loader's and not the dataset's.
    pool = [torch.rand(3, job.side, job.side) for _ in range(64)]
    return Computed(job.samples, lambda index: (pool[index % len(pool)], index))


def dicts(job: Job) -> list[dict[str, torch.Tensor]]:
    names = ("attention_mask", "token_type_ids", "position_ids", "labels", "loss_mask")
    pool = [{name: torch.randint(1000, (512,)) for name in names} for _ in range(256)]
    return [
        {"input_ids": torch.full((512,), index), **pool[index % len(pool)]}
        for index in range(job.samples)
    ]


def table(job: Job) -> TensorDataset:
    return TensorDataset(torch.rand(job.samples, 32), torch.arange(job.samples))


def rows(job: Job) -> Computed:
    features = np.random.default_rng(0).random((job.samples, 32), np.float32)
    labels = np.arange(job.samples)
    return Computed(job.samples, lambda index: (features[index], labels[index]))


def plain(job: Job) -> list[tuple[str, int, float]]:
    return [(f"sample {index}", index, index / 2) for index in range(job.samples)]


def blocking(job: Job) -> Computed:
    features = torch.rand(32)

    def fetch(index: int) -> tuple[torch.Tensor, int]:
        time.sleep(LATENCY)
        return features, index

    return Computed(job.samples, fetch)


def awaiting(job: Job) -> Awaited:
    features = torch.rand(32)

    async def fetch(index: int) -> tuple[torch.Tensor, int]:
        await asyncio.sleep(LATENCY)
        return features, index

    return Awaited(job.samples, fetch)
