"""DALI's own ImageNet pipeline: its file reader, window decode, resize and normalisation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from nvidia.dali import Pipeline, fn, types
from torchvision.datasets import ImageFolder

from benchmarks.images import MEAN, STD
from benchmarks.spec import Job


@dataclass
class Epochs:
    """Cuts a pipeline's endless stream into epochs, without the copy that DALI's iterator makes."""

    pipeline: Pipeline
    batches: int

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for _ in range(self.batches):
            yield [torch.from_dlpack(output.as_tensor()) for output in self.pipeline.run()]


def reader_pipeline(job: Job, folder: ImageFolder, num_threads: int, **decoder: Any) -> Epochs:
    gpu = job.device == "cuda"
    if gpu:
        # As in NVIDIA's ImageNet scripts, so that a large image causes no allocation in mid-run.
        decoder.update(device="mixed", preallocate_width_hint=5980, preallocate_height_hint=6430)
    pipeline = Pipeline(job.batch_size, num_threads, device_id=0 if gpu else None, seed=0)
    with pipeline:
        jpegs, labels = fn.readers.file(
            files=[path for path, _ in folder.samples],
            labels=folder.targets,
            shuffle_after_epoch=True,
        )
        windows = fn.decoders.image_random_crop(
            jpegs,
            random_area=[0.08, 1.0],
            random_aspect_ratio=[3 / 4, 4 / 3],
            num_attempts=10,
            adjust_orientation=False,
            **decoder,
        )
        images = fn.crop_mirror_normalize(
            fn.resize(windows, size=[job.side, job.side]),
            mirror=fn.random.coin_flip(),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            dtype=types.FLOAT,
            output_layout="CHW",
        )
        pipeline.set_outputs(images, labels)
    pipeline.build()
    return Epochs(pipeline, job.samples // job.batch_size)
