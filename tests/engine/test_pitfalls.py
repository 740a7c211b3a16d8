"""The warnings about set-ups that train on the wrong data, and the set-ups that get none."""

import warnings

import pytest
import torch
from long_run_datasets import own_share
from torch.utils import data

from headrace import DataLoader, StatefulDataLoader
from headrace.samplers import ShardedSampler


def said(loader, before_epoch=lambda epoch: None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "This DataLoader will create|.*multi-threaded")
        for epoch in range(3):
            before_epoch(epoch)
            list(loader)
    return [str(warning.message) for warning in caught]


class Numbers(data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return ({"text": str(n), "ids": torch.arange(3) + n} for n in self.numbers())


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("length", [2, 20])
def test_workers_that_yield_the_same_stream(kind, length):
    loader = kind(Numbers(lambda: range(length)), 2, num_workers=3)
    (text,) = said(loader)
    assert "same batches" in text and "get_worker_info" in text
    assert sum(len(batch["text"]) for batch in loader) == 3 * length


@pytest.mark.parametrize(
    "numbers", [lambda: own_share(20), lambda: [0] * 20, list], ids=["split", "constant", "empty"]
)
def test_streams_that_are_not_repeated(numbers):
    assert said(DataLoader(Numbers(numbers), 2, num_workers=2)) == []


@pytest.mark.parametrize("kind", [data.DistributedSampler, ShardedSampler])
def test_a_distributed_sampler_that_repeats_its_order(kind):
    def make(loader=DataLoader, **options):
        sampler = kind(range(8), 2, 0, **options)
        sampler.set_epoch(0)  # Ours would otherwise take the next order by itself.
        return loader(range(8), 2, sampler=sampler)

    (text,) = said(make())
    assert "sampler.set_epoch(epoch)" in text
    loader = make()
    assert said(loader, loader.sampler.set_epoch) == []
    assert said(make(shuffle=False)) == said(make(StatefulDataLoader)) == []
    with torch.no_grad():
        assert said(make()) == []


def test_a_look_at_the_data_is_no_repeated_order():
    loader = DataLoader(range(8), 2, sampler=data.DistributedSampler(range(8), 2, 0))
    next(iter(loader))
    assert said(loader, loader.sampler.set_epoch) == []
