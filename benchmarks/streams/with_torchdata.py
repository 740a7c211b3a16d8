"""torchdata's nodes, under its `StatefulDataLoader`.

It has a node that mixes, but none that shuffles or packs. Those are written here with the same
small states as headrace's and the same three outputs, but with no checks.
"""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.streams.corpus import BATCH_SIZE, LENGTH, WEIGHTS, Document, Job, TokenFile
from benchmarks.streams.readers import InOrder, Running, own_indices, run_loader

State = dict[str, Any]


def start(job: Job, state: object) -> Running:
    return run_loader(StatefulDataLoader(Graph(job), BATCH_SIZE, num_workers=job.workers), state)


class Graph(IterableDataset[dict[str, torch.Tensor]]):
    def __init__(self, job: Job) -> None:
        self.job = job

    def __iter__(self) -> "Pack":
        window = self.job.window
        sources = {
            str(number): Windows(InOrder(file), window) if window else AtRandom(file)
            for number, file in enumerate(self.job.files)
        }
        weights = dict(zip(sources, WEIGHTS, strict=True))
        pack = Pack(nodes.MultiNodeWeightedSampler(sources, weights, "CYCLE_FOREVER"))
        pack.reset()
        return pack


class AtRandom(nodes.BaseNode[Document]):
    def __init__(self, file: TokenFile) -> None:
        super().__init__()
        self.file, self.passes = file, 0

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self.passes, self.used = initial_state["at"] if initial_state else (self.passes + 1, 0)
        self.order: Any = None  # made when first needed, since a resume resets twice

    def next(self) -> Document:
        if self.order is None:
            own = own_indices(self.file)
            indices = np.arange(own.start, own.stop, own.step)
            self.order = np.random.default_rng(self.passes).permutation(indices)
        if self.used == len(self.order):
            raise StopIteration
        self.used += 1
        return self.file[self.order.item(self.used - 1)]

    def get_state(self) -> State:
        return {"at": (self.passes, self.used)}


class Windows(nodes.BaseNode[Document]):
    def __init__(self, source: InOrder, size: int) -> None:
        super().__init__()
        self.source, self.size, self.number = source, size, 0

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        fresh = {"position": 0}, self.number, 0
        self.before, self.number, self.used = initial_state["at"] if initial_state else fresh
        self.source.load_state_dict(self.before)
        self.samples, self.window = iter(self.source), []

    def next(self) -> Document:
        if not self.window:
            window = list(islice(self.samples, self.size))
            if not window:
                raise StopIteration
            order = np.random.default_rng(self.number).permutation(len(window))[self.used :]
            self.window = [window[index] for index in order[::-1].tolist()]
        self.used += 1
        if len(self.window) == 1:
            self.before, self.number, self.used = self.source.state_dict(), self.number + 1, 0
        return self.window.pop()

    def get_state(self) -> State:
        return {"at": (self.before, self.number, self.used)}


class Pack(nodes.BaseNode[dict[str, torch.Tensor]]):
    """Its state holds the rest of the current document."""

    def __init__(self, source: nodes.BaseNode[Document]) -> None:
        super().__init__()
        self.source, self.ramp = source, np.arange(LENGTH)

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self.source.reset(initial_state and initial_state["source"])
        self.rest = np.frombuffer(initial_state["rest"] if initial_state else b"", np.uint16)

    load_state_dict = reset

    def next(self) -> dict[str, torch.Tensor]:
        pieces, room = [], LENGTH
        while room:
            tokens = self.rest if len(self.rest) else next(self.source)["input_ids"]
            pieces.append(tokens[:room])
            self.rest, room = tokens[room:], room - len(pieces[-1])
        ids = np.concatenate(pieces, dtype=np.int64)
        positions = np.concatenate([self.ramp[: len(piece)] for piece in pieces])
        rows = {
            "input_ids": ids,
            "labels": np.where(positions, ids, -100),
            "position_ids": positions,
        }
        return {key: torch.from_numpy(row) for key, row in rows.items()}

    def get_state(self) -> State:
        return {"source": self.source.state_dict(), "rest": self.rest.tobytes()}
