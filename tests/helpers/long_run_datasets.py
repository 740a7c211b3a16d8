"""Datasets and samplers for the tests of resuming and of faults."""

import os
import random
import signal

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from headrace import sample_rng


def augmented(index):
    """The index, and a draw from every generator."""
    draws = [torch.rand(()).item(), np.random.rand(), random.random(), sample_rng().random()]
    return torch.tensor([index, *draws], dtype=torch.float64)


def indices(batches):
    return [[int(index) for index in batch[:, 0]] for batch in batches]


def own_share(length):
    info = get_worker_info()
    return range(length) if info is None else range(info.id, length, info.num_workers)


class Augmented(Dataset):
    def __init__(self, length=10, bad=()):
        self.length = length
        self.bad = bad
        self.loaded = []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded.append(index)
        if index in self.bad:
            raise ValueError(f"sample {index} is corrupt")
        return augmented(index)


class Stream(IterableDataset):
    """Shuffles with the global generator as it goes, and cannot save its state."""

    def __init__(self, length=11):
        self.length = length

    def __iter__(self):
        waiting = list(own_share(self.length))
        while waiting:
            yield augmented(waiting.pop(random.randrange(len(waiting))))


class StreamWithState(IterableDataset):
    """Rewinds itself when it runs out."""

    def __init__(self, length=11):
        self.length = length
        self.done = 0
        self.loaded = []

    def __iter__(self):
        for index in own_share(self.length)[self.done :]:
            self.done += 1
            self.loaded.append(index)
            yield augmented(index)
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StreamThatSkips(StreamWithState):
    """Starts from the top, unless a state has just been loaded."""

    skip = 0

    def __iter__(self):
        self.done, self.skip = self.skip, 0
        for index in own_share(self.length)[self.done :]:
            self.done += 1
            yield augmented(index)

    def load_state_dict(self, state):
        self.skip = state["done"]


class Cursor:
    """An iterator that keeps the state, over any list."""

    def __init__(self, values, make=lambda value: value):
        self.values, self.make, self.done = values, make, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.done == len(self.values):
            raise StopIteration
        self.done += 1
        return self.make(self.values[self.done - 1])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class StreamWithCursor(Stream):
    def __iter__(self):
        return Cursor(own_share(self.length), augmented)


class EpochReporter(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)

    def __iter__(self):
        while True:
            yield self.stream.epoch


class Killer:
    """Kills the process that meets one of `victims`, `times` times for each."""

    def __init__(self, folder, victims, times=1):
        self.folder, self.victims, self.times = folder, victims, times

    def __call__(self, index, sample):
        victim = int(sample[0])
        if victim in self.victims:
            record = self.folder / str(victim)
            if (deaths := len(record.read_text()) if record.exists() else 0) < self.times:
                record.write_text("x" * (deaths + 1))
                os.kill(os.getpid(), signal.SIGKILL)
        return sample


class Windows(Dataset):
    """Draws from a generator of its own, which is its state."""

    def __init__(self, length=10):
        self.length, self.generator = length, random.Random(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, self.generator.random()], dtype=torch.float64)

    def state_dict(self):
        return {"generator": self.generator.getstate()}

    def load_state_dict(self, state):
        self.generator.setstate(state["generator"])


class OwnIterator(IterableDataset):
    """Makes its cursor in `__iter__`, and has no state before that."""

    def __init__(self, length=11):
        self.length = length

    def __iter__(self):
        self.cursor = Cursor(own_share(self.length), augmented)
        return self

    def __next__(self):
        return next(self.cursor)

    def state_dict(self):
        return self.cursor.state_dict()

    def load_state_dict(self, state):
        self.cursor.load_state_dict(state)
