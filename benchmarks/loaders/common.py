"""Pieces that several contenders share."""

import warnings
from typing import Any

import torch
from torchvision.io import ImageReadMode, decode_image

from benchmarks.images import MEAN, STD
from benchmarks.spec import Job, Settings

# Trials decide how many workers are too many.
warnings.filterwarnings("ignore", "This DataLoader will create")


def torch_arguments(job: Job, settings: Settings) -> dict[str, Any]:
    """The arguments of torch's `DataLoader`, and so of headrace's."""
    return {
        "batch_size": job.batch_size,
        "shuffle": True,
        "persistent_workers": settings["num_workers"] > 0,
        "pin_memory": job.device == "cuda",
        **settings,
    }


def read_tensor(path: str) -> torch.Tensor:
    return decode_image(path, ImageReadMode.RGB)


def normalised(images: torch.Tensor) -> torch.Tensor:
    """A uint8 NCHW batch of any strides as contiguous, normalised float32, in one allocation."""
    mean, std = 255 * torch.tensor([MEAN, STD], device=images.device).view(2, 3, 1, 1)
    return images.contiguous().float().sub_(mean).mul_(1 / std)
