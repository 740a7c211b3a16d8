"""Trains from tar shards over HTTP, and resumes on any number of ranks.

    python examples/train_shards.py serve --port 8000 &
    torchrun --standalone --nproc-per-node 2 examples/train_shards.py train run.pt

Kill the training at any moment, and run it again with another `--nproc-per-node`. Each epoch still
has every sample once. `--urls` takes other shards of JPEGs, with a "cls" file of 0 or 1 for each.
"""

import argparse
import io
import os
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from aiohttp import web
from PIL import Image
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision import transforms

from headrace import StatefulDataLoader
from headrace.samplers import ShardedSampler
from headrace.shards import TarShards

SHARD_SIZES = 70, 30, 140  # They need not be equal, nor as many as the ranks.
SAMPLES_A_STEP = 12  # on all ranks together
augment = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])


def load(sample: dict[str, Any]) -> tuple[torch.Tensor, int, str]:
    image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
    return augment(image), int(sample["cls"]), f"{sample['__url__']}/{sample['__key__']}"


def train(checkpoint: Path, urls: str, epochs: int) -> None:
    dist.init_process_group("gloo")
    dataset, batch_size = TarShards(urls, load), max(1, SAMPLES_A_STEP // dist.get_world_size())
    sampler = ShardedSampler(dataset, seed=0)
    loader = StatefulDataLoader(
        dataset, batch_size, sampler=sampler, num_workers=1, decode=True, seed=0
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    first_epoch, seen = 0, []  # The names of this epoch's samples are kept only to show the count.
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        first_epoch, seen = saved["loader"]["epoch"], saved["seen"]
        report(f"resuming epoch {first_epoch} after {len(seen)} samples")

    parallel = DistributedDataParallel(model)
    for epoch in range(first_epoch, epochs):
        loader.set_epoch(epoch)
        for images, labels, names in loader:
            loss = nn.functional.cross_entropy(parallel(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            dist.all_gather_object(everyones := [None] * dist.get_world_size(), names)
            seen += [name for each in everyones for name in each]
            if dist.get_rank() == 0:  # With our sampler, its state serves any rank of any job.
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**state, "seen": seen}, partial := f"{checkpoint}.partial")
                os.replace(partial, checkpoint)
        report(f"epoch {epoch}: {len(seen)} samples, {len(set(seen))} distinct, of {len(dataset)}")
        seen = []
    dist.destroy_process_group()


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def serve(port: int) -> None:
    """Stands in for an object store, with reddish and greenish images."""
    with tempfile.TemporaryDirectory() as folder:
        for shard, size in enumerate(SHARD_SIZES):
            with tarfile.open(Path(folder, f"{shard}.tar"), "w") as tar:
                for number in range(size):
                    pixels = np.random.default_rng(number).integers(0, 150, (32, 32, 3), np.uint8)
                    pixels[..., number % 2] += 100
                    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
                    for ending, data in ("jpg", jpeg.getvalue()), ("cls", b"%d" % (number % 2)):
                        (info := tarfile.TarInfo(f"{number}.{ending}")).size = len(data)
                        tar.addfile(info, io.BytesIO(data))
        (application := web.Application()).router.add_static("/", folder)
        web.run_app(
            application, host="127.0.0.1", port=port, print=lambda text: print(text, flush=True)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train from shards over HTTP.")
    commands = parser.add_subparsers(required=True)
    (serving := commands.add_parser("serve")).set_defaults(run=serve)
    serving.add_argument("--port", type=int, default=8000)
    (training := commands.add_parser("train")).set_defaults(run=train)
    training.add_argument("checkpoint", type=Path, help="read if it exists")
    training.add_argument("--urls", default="http://127.0.0.1:8000/{0..2}.tar")
    training.add_argument("--epochs", type=int, default=3)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
