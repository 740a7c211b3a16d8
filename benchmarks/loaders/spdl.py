"""SPDL's pipeline of threads, with its own FFmpeg decoder or with torchvision's."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import spdl.io
import torch
from spdl.pipeline import Pipeline, PipelineBuilder
from torch.utils.data import RandomSampler
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.images import steps
from benchmarks.loaders.common import normalised, read_tensor
from benchmarks.spec import Job


@dataclass
class Epochs:
    pipeline: Pipeline[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.pipeline.get_iterator()

    def close(self) -> None:
        self.pipeline.stop()


def thread_pipeline(job: Job, folder: ImageFolder, decoder: str, num_threads: int) -> Epochs:
    # The pipeline's threads are the parallelism; OpenMP's would fight them for the cores.
    torch.set_num_threads(1)
    if decoder == "ffmpeg":
        folder.loader, folder.transform = partial(_crop_with_ffmpeg, job.side), None
    else:
        folder.loader, folder.transform = read_tensor, v2.Compose(steps(job, v2)[0])

    def collate(samples: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = zip(*samples, strict=True)
        pixels = torch.stack(images)
        if job.device == "cuda":
            pixels = spdl.io.transfer_tensor_h2d(pixels)
        return normalised(pixels), torch.tensor(labels)

    pipeline = (
        PipelineBuilder()
        .add_source(RandomSampler(folder), continuous=True)
        .pipe(folder.__getitem__, concurrency=num_threads)
        .aggregate(job.batch_size)
        .pipe(collate, concurrency=max(1, num_threads // 4))
        .add_sink()
        .build(num_threads=num_threads, max_failures=0, use_thread_output_queue=True)
    )
    pipeline.start()
    return Epochs(pipeline)


def _crop_with_ffmpeg(side: int, path: str) -> torch.Tensor:
    packets = spdl.io.demux_image(path)
    outline = torch.empty(0, packets.codec.height, packets.codec.width)
    top, left, height, width = v2.RandomResizedCrop.get_params(outline, (0.08, 1), (3 / 4, 4 / 3))
    filters = [f"crop={width}:{height}:{left}:{top}", f"scale={side}:{side}:flags=bilinear"]
    if random.random() < 0.5:
        filters.append("hflip")
    frames = spdl.io.decode_packets(packets, ",".join([*filters, "format=pix_fmts=rgb24"]))
    return spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(2, 0, 1)
