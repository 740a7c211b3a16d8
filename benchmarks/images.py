"""The image datasets and their recipes, written as their users write them."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import CIFAR10, ImageFolder, VisionDataset
from torchvision.transforms import functional

from benchmarks.spec import Job

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
TIMM = {
    "timm": {"color_jitter": None},
    "timm-randaugment": {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25},
}

Step = Callable[[Any], Any]


def steps(job: Job, api: ModuleType) -> tuple[list[Step], list[Step]]:
    """The recipe's steps before and after normalisation, from torchvision's v1 or v2 `api`."""
    flip = api.RandomHorizontalFlip()
    crop = [api.RandomResizedCrop(job.side), flip]
    return {
        "crop": (crop, []),
        "trivial-augment": ([*crop, api.TrivialAugmentWide()], [api.RandomErasing()]),
        "color-jitter": ([*crop, api.ColorJitter(0.4, 0.4, 0.4, 0.1)], []),
        "evaluation": ([api.Resize(job.side * 8 // 7), api.CenterCrop(job.side)], []),
        "tiles": ([api.RandomCrop(job.side, pad_if_needed=True)], []),
        "cifar": ([api.RandomCrop(job.side, padding=4), flip], []),
    }[job.recipe]


def transform(job: Job) -> Step:
    if job.recipe in TIMM:
        from timm.data import create_transform

        return create_transform(job.side, is_training=True, **TIMM[job.recipe])
    if job.recipe == "views":
        return Views([_view(job.side, (0.4, 1.0)), *[_view(96, (0.05, 0.4))] * 5])
    return _normalised(*steps(job, transforms))


def _normalised(before: list[Step], after: list[Step]) -> Step:
    finish = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return transforms.Compose([*before, *finish, *after])


def _view(side: int, scale: tuple[float, float]) -> Step:
    crop = transforms.RandomResizedCrop(side, scale)
    return _normalised([crop, transforms.RandomHorizontalFlip()], [])


@dataclass
class Views:
    views: list[Step]

    def __call__(self, image: Image.Image) -> list[Any]:
        return [view(image) for view in self.views]


def folder(job: Job) -> ImageFolder:
    return ImageFolder(job.folder, transform(job))


class HandWritten(Dataset[Any]):
    def __init__(self, job: Job) -> None:
        self.paths = sorted(job.folder.rglob("*.jpg"))
        self.transform = transform(job)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


class CallsFunctions(HandWritten):
    """The same recipe, with no transform object."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.size = [job.side, job.side]

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = Image.open(self.paths[index]).convert("RGB")
        box = transforms.RandomResizedCrop.get_params(image, [0.08, 1.0], [3 / 4, 4 / 3])
        image = functional.resized_crop(image, *box, self.size)
        image = functional.hflip(image) if random.random() < 0.5 else image
        return functional.normalize(functional.to_tensor(image), MEAN, STD), index


class Tiles(HandWritten):
    """It looks at pixels: of sixteen tiles, it keeps the one with the most contrast."""

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = Image.open(self.paths[index]).convert("RGB")
        tiles = [self.transform.transforms[0](image) for _ in range(16)]
        best = np.asarray(max(tiles, key=lambda tile: np.ptp(np.asarray(tile))))
        return (torch.tensor(best).permute(2, 0, 1).contiguous() / 255 - 0.5) * 4, index


class Arrays(Dataset[Any]):
    def __init__(self, job: Job) -> None:
        self.transform = transform(job)
        self.data = np.random.default_rng(0).integers(0, 256, (job.samples, 32, 32, 3), np.uint8)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.data[index])), index


class Cifar(CIFAR10):
    """torchvision's class, holding random pixels instead of its download."""

    def __init__(self, job: Job) -> None:
        VisionDataset.__init__(self, transform=transform(job))
        self.data = np.random.default_rng(0).integers(0, 256, (job.samples, 32, 32, 3), np.uint8)
        self.targets = list(range(job.samples))
