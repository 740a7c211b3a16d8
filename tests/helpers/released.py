"""The loaders whose states release 0.1.0 saved in tests/resume/states."""

import random

import torch
from image_files import Files, recipe
from long_run_datasets import Augmented, Stream, StreamWithState
from torch.utils.data import default_collate

from headrace import ImageDecoder, StatefulDataLoader
from headrace.samplers import ShuffleSampler


class Carrying:
    """Its generator goes on from one epoch to the next, so a resume replays the earlier ones."""

    def __init__(self):
        self.random = random.Random(5)

    def __len__(self):
        return 10

    def __iter__(self):
        return iter(self.random.sample(range(10), 10))


def mix(samples):
    """A `collate_fn` that draws, and that needs pixels."""
    images, labels = default_collate(samples)
    return [images.lerp(images.roll(1, 0), torch.rand(())), labels]


def decode_only(gpu):
    from nvidia.dali import fn

    jpeg = fn.external_source(name="jpeg")
    return {"image": fn.decoders.image(jpeg, device="mixed" if gpu else "cpu")}


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, 3, seed=1, **options)


LOADERS = {
    "shuffled": lambda: stateful(Augmented(), shuffle=True),
    "sampler": lambda: stateful(Augmented(), sampler=ShuffleSampler(10)),
    "stream": lambda: stateful(StreamWithState(), num_workers=2),
    "replayed-stream": lambda: stateful(Stream()),
    "replaced": lambda: stateful(Augmented(bad=(1, 4, 8, 9)), shuffle=True, on_error="replace"),
    "history": lambda: stateful(Augmented(), sampler=Carrying()),
}
# These take the JPEG files, which are stored with the state.
DECODING_LOADERS = {
    "decode": lambda jpegs, **options: stateful(
        Files(jpegs), shuffle=True, decode=recipe(16), **options
    ),
    "decode-in-dataset": lambda jpegs, **options: stateful(
        Files(jpegs, ImageDecoder(recipe(16))), shuffle=True, decode=True, **options
    ),
    "decode-collate": lambda jpegs, **options: stateful(
        Files(jpegs), shuffle=True, decode=recipe(16), collate_fn=mix, **options
    ),
}
