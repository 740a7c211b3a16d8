"""Datasets that read with other libraries than Pillow, written as their users write them."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

import headrace
from benchmarks.images import MEAN, STD
from benchmarks.spec import Job


class OpenCV(Dataset[Any]):
    def __init__(self, job: Job) -> None:
        import albumentations
        import cv2

        cv2.setNumThreads(0)
        self.cv2, self.paths = cv2, sorted(map(str, job.folder.rglob("*.jpg")))
        crop = albumentations.RandomResizedCrop((job.side, job.side))
        steps = [crop, albumentations.HorizontalFlip(), albumentations.Normalize(MEAN, STD)]
        self.transform = albumentations.Compose([*steps, albumentations.ToTensorV2()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = self.cv2.cvtColor(self.cv2.imread(self.paths[index]), self.cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"].contiguous(), index


@headrace.cached
def read_audio(path: Path) -> np.ndarray:
    import soundfile
    import soxr

    wave, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(wave.mean(1), rate, 16_000)


class Audio(Dataset[Any]):
    """Ten seconds of stereo at 44.1 kHz, to a log-mel spectrogram with a random gain."""

    def __init__(self, job: Job) -> None:
        import soundfile

        self.folder, self.length = tempfile.TemporaryDirectory(), job.samples
        self.paths = [Path(self.folder.name, f"{n}.{job.variant}") for n in range(8)]
        seconds = np.arange(441_000)[:, None] / 44_100
        for number, path in enumerate(self.paths):
            noise = np.random.default_rng(number).normal(0, 0.01, (len(seconds), 2))
            tones = sum(np.sin(seconds * [1000 * k, 1300 * k + number]) / k for k in range(1, 6))
            soundfile.write(path, 0.2 * tones + noise, 44_100)
        mels = torch.linspace(0, 2840, 82)
        edges, hertz = 700 * (10 ** (mels / 2595) - 1), torch.linspace(0, 8000, 201)[:, None]
        rising, falling = (
            (hertz - edges[:-2]) / edges.diff()[:-1],
            (edges[2:] - hertz) / edges.diff()[1:],
        )
        self.filters, self.window = (
            torch.minimum(rising, falling).clamp(0).T,
            torch.hann_window(400),
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Any, int]:
        wave = torch.from_numpy(read_audio(self.paths[index % 8])) * (0.5 + torch.rand(()))
        spectrum = torch.stft(wave, 400, 160, window=self.window, return_complex=True)
        power = spectrum.real.square() + spectrum.imag.square()
        return (self.filters @ power).clamp(1e-10).log(), index
