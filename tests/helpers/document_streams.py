"""Sources of numbered documents, one for each way in which a dataset can keep its position."""

import io
import json

import torch
from torch.utils.data import IterableDataset, get_worker_info


def document(number):
    """Every token of every document is different, so a lost or repeated one shows."""
    return [100 * number + place for place in range(number * 7 % 13)]


def documents(first, count):
    return [document(number) for number in range(first, first + count)]


def tokens(sequences):
    return [token for sequence in sequences for token in sequence["input_ids"].flatten().tolist()]


def parse(record):
    """The document in a WebDataset record. A spawned worker cannot import a test's own module."""
    return json.loads(record["json"])


def plain(sample):
    """A sample that `==` can compare."""
    if isinstance(sample, dict):
        return {key: plain(value) for key, value in sample.items()}
    return sample.tolist() if isinstance(sample, torch.Tensor) else sample


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_json(state):
    return json.loads(json.dumps(state))


class Stateless(IterableDataset):
    """Splits itself among workers, and starts from another sample in each epoch."""

    def __init__(self, samples):
        self.samples, self.epoch, self.reads = samples, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(self.read, range(self.count()))

    def count(self):
        return len(self.own())

    def own(self):
        worker, indices = get_worker_info(), range(len(self.samples))
        return indices[worker.id :: worker.num_workers] if worker else indices

    def read(self, position):
        self.reads += 1
        own = self.own()
        return self.samples[own[(position + self.epoch) % len(own)]]


class Stateful(Stateless):
    """Goes on from where it was left, and rewinds only at its end."""

    position = 0

    def __iter__(self):
        while self.position < self.count():
            self.position += 1
            yield self.read(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnIterator(Stateful):
    """Never rewinds."""

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == self.count():
            raise StopIteration
        self.position += 1
        return self.read(self.position - 1)


class StatefulIterator(Stateless):
    def __iter__(self):
        iterator = OwnIterator(self.samples)
        iterator.set_epoch(self.epoch)
        return iterator
