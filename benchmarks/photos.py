"""Lays out an epoch of JPEGs, found in a folder or generated."""

import itertools
import random
import time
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

    @cached_property
    def large_files(self) -> list[Path]:
        return [
            _enlarge(file, self.scratch / f"large-{n}.jpg") for n, file in enumerate(self.files[:4])
        ]

    def stage(self, job: Job) -> Job:
        """The job with its files in place, as an image folder."""
        if job.photos is None:
            return job
        folder = self.scratch / f"{job.photos}-{job.samples}"
        if not folder.exists():
            files = self.files if job.photos == "ordinary" else self.large_files
            for index, file in zip(range(job.samples), itertools.cycle(files)):
                # A class for each image makes a stock ImageFolder's label the sample's index.
                (folder / f"{index:08}").mkdir(parents=True)
                (folder / f"{index:08}" / "image.jpg").write_bytes(_numbered(file, index))
            time.sleep(2)  # A cache reads a file that has only just been written.
        return replace(job, folder=folder)


def _numbered(file: Path, index: int) -> bytes:
    """The JPEG with a comment after its first segment, so that no cache can tell it is a repeat."""
    data = file.read_bytes()
    end = 4 + int.from_bytes(data[4:6], "big")
    return data[:end] + b"\xff\xfe\x00\x0a" + f"{index:08}".encode() + data[end:]


def _enlarge(source: Path, path: Path) -> Path:
    """4000 by 3000 pixels, with enough grain to take about 3 MB, as a phone's photo does."""
    pixels = np.asarray(Image.open(source).convert("RGB").resize((4000, 3000)))
    grain = np.random.default_rng(0).integers(14, size=(3000, 4000, 1), dtype=np.uint8)
    Image.fromarray(np.minimum(pixels, 242) + grain).save(path, quality=90)
    return path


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
