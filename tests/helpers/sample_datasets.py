"""Datasets and helpers for the engine's tests. A spawned worker can import this module."""

import gc
import multiprocessing
import os
import random
import threading
from collections import Counter, namedtuple
from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from support import running, wait_until

# How long a test waits for something that must happen.
PATIENCE = 30

Pair = namedtuple("Pair", "left right")


def draws():
    return torch.rand(2), np.random.rand(), random.random()


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def worker_id():
    info = get_worker_info()
    return -1 if info is None else info.id


def whereabouts(_):
    return os.getpid(), threading.get_native_id()


def first(samples):
    return samples[0]


def values(batches):
    return [batch.tolist() for batch in batches]


class Calls(Dataset):
    """Sample `i` is `make(i)`."""

    def __init__(self, make, length):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return iter(self.generate())


class Noisy(Dataset):
    """Each sample depends on its worker, on all three generators and on the calls before it."""

    def __init__(self, length):
        self.length, self.calls = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.calls += 1
        return index, worker_id(), self.calls, *draws()


class NoisyInBulk(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class NoisyStream(IterableDataset):
    """Worker `i` yields `lengths[i]` samples."""

    def __init__(self, lengths):
        self.lengths = lengths

    def __iter__(self):
        start = random.random()
        count = self.lengths[max(worker_id(), 0)]
        return ((position, worker_id(), start, *draws()) for position in range(count))


def large(index):
    """Large enough to be delivered in a shared buffer."""
    return torch.full((16_384,), float(index))


def holds(batch, indices):
    return torch.equal(batch, torch.stack([large(index) for index in indices]))


def failing_at(*bad, error=ValueError):
    def make(index):
        if index in bad:
            raise error("bad sample")
        return index

    return make


class Count:
    """A counter that forked workers and threads share."""

    def __init__(self):
        self._shared = multiprocessing.Value("i", 0)

    def add(self):
        with self._shared.get_lock():
            self._shared.value += 1

    @property
    def value(self):
        return self._shared.get_obj().value


class Gate:
    """An event that forked workers share. A worker may be killed while it waits."""

    def __init__(self):
        self._is_open = multiprocessing.RawValue("b", 0)

    def open(self):
        self._is_open.value = 1

    def wait(self):
        wait_until(lambda: self._is_open.value, PATIENCE)


@contextmanager
def nothing_left():
    """What the block starts is gone after it, with no help from the garbage collector."""
    before = Counter(running())
    gc.disable()
    try:
        yield lambda: list((Counter(running()) - before).elements())
        wait_until(lambda: not Counter(running()) - before, 10)
    finally:
        gc.enable()
