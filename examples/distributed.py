"""Data-parallel training that goes on exactly where it stopped.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py --checkpoint run.pt

Kill it at any moment and run the same command again: it ends with the weights of an uninterrupted
run, random augmentations included. It runs on CPUs, with gloo.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, DistributedSampler

from headrace import StatefulDataLoader

Sample = tuple[int, torch.Tensor, torch.Tensor]


class NoisyPoints(Dataset[Sample]):
    """Stands in for your dataset. It augments with the global generator, as torchvision does."""

    def __init__(self) -> None:
        self.points = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> Sample:
        point = self.points[index]
        return index, point + 0.1 * torch.randn(8), point.sum(0, keepdim=True)


def train(checkpoint: Path, epochs: int = 3, save_every: int = 5, workers: int = 1) -> None:
    dataset = NoisyPoints()
    # Unless the ranks divide the dataset's length, the sampler repeats a few samples.
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    loader = StatefulDataLoader(
        dataset, batch_size=16, sampler=sampler, num_workers=workers, seed=0
    )
    # This model draws nothing as it trains. With dropout, also save each rank's generator.
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    step = 0
    visits = torch.zeros(len(dataset), dtype=torch.int64)  # by all ranks, to check the sharding

    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step, visits = saved["step"], saved["visits"]
        report(f"resuming after step {step}")

    def save() -> None:
        # Over a DistributedSampler, one rank's loader state serves them all.
        if dist.get_rank() == 0:
            state = {name: part.state_dict() for name, part in parts.items()}
            partial = checkpoint.with_name(checkpoint.name + ".partial")
            torch.save({**state, "step": step, "visits": visits}, partial)
            os.replace(partial, checkpoint)  # a kill while writing leaves the last one whole

    parallel = DistributedDataParallel(model)
    for epoch in range(step // len(loader), epochs):
        loader.set_epoch(epoch)  # tells the sampler too, and keeps a loaded place in this epoch
        for indices, points, targets in loader:
            loss = nn.functional.mse_loss(parallel(points), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1

            counts = torch.bincount(indices, minlength=len(dataset))
            dist.all_reduce(counts)
            visits += counts
            if step % save_every == 0:
                save()

        if not (visits == epoch + 1).all():
            raise RuntimeError(f"epoch {epoch} missed or repeated a sample")
        report(f"epoch {epoch}: every sample came once, loss {loss.item():.4f}")
    save()


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train under torchrun, and resume after a kill.")
    parser.add_argument("--checkpoint", type=Path, required=True, help="read if it exists")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
    parser.add_argument("--workers", type=int, default=1, help="may differ after a restart")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
