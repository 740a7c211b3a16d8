"""The loaders whose states and pickles release 0.1.0 saved in tests/resume/states."""

import random

import torch
from image_files import Files, recipe
from long_run_datasets import Augmented, Stream, StreamWithState
from torch.utils.data import DistributedSampler, default_collate

from headrace import GraphDecoder, ImageDecoder, StatefulDataLoader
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


def picklable_objects():
    """Each public kind of object, in use."""
    from headrace import DataLoader

    sampler = DistributedSampler(range(10), 2, 0)
    midway = stateful(Augmented(), sampler=sampler)
    sampler.set_epoch(1)
    next(iter(midway))
    loaded = stateful(Augmented(), shuffle=True)
    used = stateful(Augmented(), shuffle=True)
    next(iter(used))
    loaded.load_state_dict(used.state_dict())
    streaming = stateful(StreamWithState(), num_workers=2)
    next(iter(streaming))
    plain = DataLoader(range(10), 4, num_workers=1, prefetch_depth=3, on_error="skip")
    list(plain)
    return {
        "plain": plain,
        "midway": midway,
        "loaded": loaded,
        "streaming": streaming,
        "sampler": sampler,
        "random sampler": used.sampler,
        "shuffle sampler": ShuffleSampler(10, seed=3),
        "builder": DataLoader.builder(range(10)).batch_size(4).stateful(seed=2),
        "stats": plain.stats(),
        "image decoder": ImageDecoder(recipe(16), field="jpeg", backend="dali", max_pixels=9999),
        "graph decoder": GraphDecoder(decode_only),
    }
