"""The datasets. Each sample carries its own index, so that an epoch can be audited."""

import asyncio
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import Dataset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.spec import Job

SIZE = 224
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
LATENCY = 0.02

Step = Callable[[Any], Any]


def recipe(name: str | None, api: ModuleType) -> tuple[list[Step], list[Step]]:
    """The steps before and after normalisation, from torchvision's v1 or v2 `api`."""
    crop = [api.RandomResizedCrop(SIZE), api.RandomHorizontalFlip()]
    if name == "trivial-augment":
        return [*crop, api.TrivialAugmentWide()], [api.RandomErasing()]
    if name == "color-jitter":
        return [*crop, api.ColorJitter(0.4, 0.4, 0.4, 0.1)], []
    return crop, []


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


def images(job: Job) -> ImageFolder:
    before, after = recipe(job.recipe, transforms)
    steps = [*before, transforms.ToTensor(), transforms.Normalize(MEAN, STD), *after]
    return ImageFolder(job.folder, transforms.Compose(steps))


def large(job: Job) -> Computed:
    # A small pool, so that peak memory is the loader's and not the dataset's.
    pool = [torch.rand(3, SIZE, SIZE) for _ in range(64)]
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
