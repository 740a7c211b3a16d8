"""Lays out an epoch of JPEGs, found in a folder or generated."""

import itertools
import random
import tarfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.spec import Job


class Photos:
    def __init__(self, source: Path | None, scratch: Path) -> None:
        self.source = source
        self.scratch = scratch

    @cached_property
    def files(self) -> list[Path]:
        if self.source is None:
            return [_generate(self.scratch / f"{seed}.jpg", seed) for seed in range(32)]
        paths = self.source.resolve().rglob("*")
        files = sorted(path for path in paths if path.suffix.lower() in (".jpg", ".jpeg"))
        if not files:
            raise SystemExit(f"There is no JPEG under {self.source}.")
        random.Random(0).shuffle(files)
        return files

    def stage(self, job: Job) -> Job:
        """The job with its files in place, as an image folder and a tar archive beside it."""
        if job.recipe is None:
            return job
        folder = self.scratch / f"epoch-{job.samples}"
        if not folder.exists():
            self._lay_out(folder, job.samples)
        return replace(job, folder=folder)

    def _lay_out(self, folder: Path, count: int) -> None:
        with tarfile.open(folder.with_suffix(".tar"), "w") as archive:
            for index, file in enumerate(itertools.islice(itertools.cycle(self.files), count)):
                # A class for each image makes a stock ImageFolder's label the sample's index.
                link = folder / f"{index:08}" / "image.jpg"
                link.parent.mkdir(parents=True)
                link.symlink_to(file)
                with file.open("rb") as content:
                    member = tarfile.TarInfo(f"{index:08}.jpg")
                    member.size = file.stat().st_size
                    archive.addfile(member, content)


def _generate(path: Path, seed: int) -> Path:
    """Noise at several scales, which gives about the dimensions and file size of ImageNet's."""
    rng = np.random.default_rng(seed)
    width, height = ((500, 375), (500, 333), (375, 500))[seed % 3]
    pixels = np.zeros((height, width, 3))
    for scale, weight in ((64, 0.5), (16, 0.25), (4, 0.15), (1, 0.1)):
        noise = rng.integers(256, size=(height // scale, width // scale, 3), dtype=np.uint8)
        pixels += weight * np.asarray(Image.fromarray(noise).resize((width, height)))
    Image.fromarray(pixels.astype(np.uint8)).save(path, quality=96)
    return path
