"""turboloader's fused C++ path, which reads a tar archive and sizes its own thread pool."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import turboloader
from torchvision.datasets import ImageFolder

from benchmarks.datasets import SIZE
from benchmarks.spec import Job


class Epochs:
    def __init__(self, loader: turboloader.DataLoader, device: str) -> None:
        self.loader = loader
        self.device = device
        self.numbers = itertools.count()

    def __iter__(self) -> Iterator[tuple[torch.Tensor, Any]]:
        self.loader.set_epoch(next(self.numbers))
        for images, meta in self.loader:
            # The copy must block: the next batch taken recycles this one's buffer.
            yield torch.as_tensor(images).to(self.device), meta["indices"]

    def close(self) -> None:
        self.loader.close()


def tar_loader(job: Job, folder: ImageFolder, pin_memory: bool) -> Epochs:
    """With `pin_memory` it fills a ring of reused buffers, whether or not there is a GPU."""
    loader = turboloader.DataLoader(
        f"{folder.root}.tar",
        batch_size=job.batch_size,
        shuffle=True,
        image_size=SIZE,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        train_aug=True,
        antialias=True,
        pin_memory=pin_memory,
    )
    return Epochs(loader, job.device)
