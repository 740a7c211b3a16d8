"""Pretrain a tiny language model on three mixed and packed sources, and resume after a kill.

    torchrun --standalone --nproc-per-node 2 examples/pretrain_text.py --folder run

Kill it at any moment and run the same command again: it prints the losses of an uninterrupted run.
It runs on CPUs, with gloo, and writes three small corpora into the folder unless they are there.
"""

import argparse
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, get_worker_info

from headrace import StatefulDataLoader, streams

WEIGHTS = {"stories.txt": 0.6, "sums.txt": 0.3, "counting.txt": 0.1}  # shares of the documents
EOS = 256  # the other tokens are bytes
LENGTH, WIDTH, HEADS = 64, 32, 2


class Lines(IterableDataset[list[int]]):
    """A text file with a document on each line. Its state lets a resumed run seek to its place."""

    def __init__(self, path: Path) -> None:
        self.path, self.rank, self.ranks = path, dist.get_rank(), dist.get_world_size()
        self.offset = self.line = 0

    def __iter__(self) -> Iterator[list[int]]:
        # An iterable dataset splits itself: here, each worker of each rank takes every n-th line.
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for text in file:
                self.offset, self.line = self.offset + len(text), self.line + 1
                if self.line % (self.ranks * workers) == self.rank * workers + number:
                    yield list(text.rstrip(b"\n"))

    def state_dict(self) -> dict[str, int]:
        return {"offset": self.offset, "line": self.line}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.offset, self.line = state["offset"], state["line"]


def make_loader(folder: Path, workers: int) -> StatefulDataLoader[dict[str, torch.Tensor]]:
    sources = [streams.shuffle(Lines(folder / name), 100) for name in WEIGHTS]
    # The mix never ends, so no rank runs out of batches while another waits for it.
    documents = streams.mix(sources, list(WEIGHTS.values()), on_end="cycle")
    sequences = streams.pack(documents, LENGTH, eos=EOS)
    return StatefulDataLoader(sequences, batch_size=8, num_workers=workers, seed=0)


class LanguageModel(nn.Module):
    """It draws nothing as it trains. With dropout, also save each rank's generator."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(EOS + 1, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, EOS + 1)

    def forward(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        # A token sees as far back as its position, which is the start of its own document.
        distance = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        is_hidden = (distance < 0) | (distance > position_ids[:, :, None])
        states = self.tokens(input_ids) + self.positions(position_ids)
        logits = self.head(self.layer(states, is_hidden.repeat_interleave(HEADS, 0)))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def train(folder: Path, steps: int = 60, save_every: int = 10, workers: int = 1) -> None:
    rank, checkpoint = dist.get_rank(), folder / "checkpoint.pt"
    if rank == 0:
        write_corpora(folder)
    dist.barrier()
    loader = make_loader(folder, workers)
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    done = 0

    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loaders"][rank])
        done = saved["step"]
        report(f"resuming after step {done}")

    def save(step: int) -> None:
        # Each rank reads its own part of the files, so each has its own loader state.
        loaders: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(loaders, loader.state_dict())
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            partial = checkpoint.with_suffix(".partial")
            torch.save({**state, "loaders": loaders, "step": step}, partial)
            os.replace(partial, checkpoint)  # a kill while writing leaves the last one whole

    parallel = DistributedDataParallel(model)
    for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
        loss = parallel(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        report(f"step {step}: loss {mean.item():.7f}")
        if step % save_every == 0 or step == steps:
            save(step)


def write_corpora(folder: Path) -> None:
    """Stands in for your data. The last corpus is so small that a run goes through it often."""
    pick = random.Random(0).choice
    who, did = ["the fox", "a miller", "an old owl"], ["met", "followed", "was looking for"]
    corpora = [
        (f"{pick(who)} {pick(did)} {pick(who)}." for _ in range(5000)),
        (f"{a} + {b} = {a + b}" for a in range(50) for b in range(50)),
        (" ".join(map(str, range(first, 2 * first + 3))) for first in range(40)),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    for name, lines in zip(WEIGHTS, corpora, strict=True):
        if not (folder / name).exists():
            (partial := folder / "corpus.partial").write_text("\n".join(lines))
            os.replace(partial, folder / name)


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Pretrain under torchrun; resume after a kill.")
    parser.add_argument("--folder", type=Path, required=True, help="for corpora and checkpoint")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--workers", type=int, default=1, help="the same after a restart")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
