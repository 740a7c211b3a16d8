"""turboloader's fused C++ path, which reads a tar archive and sizes its own thread pool."""

import itertools
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import turboloader
from torchvision.datasets import ImageFolder

from benchmarks.spec import Job


class Epochs:
    def __init__(self, loader: Any, device: str) -> None:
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


def prepare(job: Job) -> None:
    """Packs the folder into a tar archive beside it."""
    if not _beside(job, ".tar").exists():
        with tarfile.open(_beside(job, ".tar"), "w") as archive:
            for path in sorted(job.folder.rglob("*.jpg")):
                archive.add(path, f"{path.parent.name}.jpg")


def tar_loader(job: Job, folder: ImageFolder, **settings: Any) -> Epochs:
    """With `pin_memory` it fills a ring of reused buffers, whether or not there is a GPU.

    It has no centre crop, so for evaluation it squeezes the whole image into the square.
    """
    loader = turboloader.DataLoader(
        str(_beside(job, ".tar")),
        batch_size=job.batch_size,
        shuffle=True,
        image_size=job.side,
        output_format="pytorch",
        transform=turboloader.ImageNetNormalize(),
        train_aug=job.recipe == "crop",
        antialias=True,
        **settings,
    )
    return Epochs(loader, job.device)


def converted(job: Job, folder: ImageFolder, stored_side: int) -> Epochs:
    """Crops from a file of images that were shrunk to one square size, so its pixels differ."""
    table = _beside(job, f"-{stored_side}.tbl")
    if not table.exists():
        turboloader.preprocess_to_tbl(str(_beside(job, ".tar")), table, stored_side)
    options = {"train_aug": True, "hflip_prob": 0.5, "image_size": job.side}
    return Epochs(turboloader.TblRawImageLoader(table, job.batch_size, **options), job.device)


def _beside(job: Job, ending: str) -> Path:
    return Path(f"{job.folder}{ending}")
