"""torch's own loader."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.images import MEAN, STD, Step, steps
from benchmarks.loaders.common import normalised, read_tensor, torch_arguments
from benchmarks.spec import Job


def stock(job: Job, dataset: Any, **settings: Any) -> Iterable[Any]:
    return DataLoader(dataset, **torch_arguments(job, settings))


def tensor_images(job: Job, folder: ImageFolder, normalise: str, **settings: Any) -> Iterable[Any]:
    """torchvision's advice for speed: decode to a tensor, and stay in uint8 as long as possible."""
    before, after = steps(job, v2)
    folder.loader = read_tensor
    if normalise == "batch":
        folder.transform = v2.Compose(before)
        return NormalisedLate(stock(job, folder, **settings), after, job.device)
    to_float = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    folder.transform = v2.Compose([*before, *to_float, *after])
    return stock(job, folder, **settings)


@dataclass
class NormalisedLate:
    """Normalises in the trainer, so that workers send a quarter of the bytes."""

    loader: Iterable[Any]
    after: list[Step]
    device: str

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        # The workers have the other cores, and idle OpenMP threads spin.
        torch.set_num_threads(1)
        for pixels, labels in self.loader:
            images = normalised(pixels.to(self.device, non_blocking=True))
            # On a whole batch, a random step would make one draw for all of its images.
            for step in self.after:
                for image in images:
                    image.copy_(step(image))
            yield images, labels
