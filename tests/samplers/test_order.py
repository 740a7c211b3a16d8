"""The shuffle is a permutation, mixes well and never changes."""

import math
import random
import tracemalloc
import zlib
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from headrace import DataLoader
from headrace.samplers import LengthGroupedBatchSampler, ShardedSampler, ShuffleSampler


def head(size, count, seed=0, epoch=0):
    sampler = ShuffleSampler(size, seed=seed)
    sampler.set_epoch(epoch)
    return list(islice(sampler, count))


def assert_uniform(counts):
    """Chi-squared is within five standard deviations, on either side."""
    counts = np.ravel(counts)
    freedom = counts.size - 1
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


def test_every_size_is_a_permutation():
    edges = [2**bits + offset for bits in range(11, 17) for offset in (-1, 0, 1)]
    for size in [*range(200), *edges, *random.Random(0).sample(range(4097, 20_000), 30)]:
        assert sorted(ShuffleSampler(size, seed=size)) == list(range(size)), size


def test_the_order_is_pinned():
    # Saved states depend on these values. If this fails, fix the code and not the numbers.
    assert head(10, 6, seed=7, epoch=3) == [6, 0, 8, 3, 2, 1]
    assert head(10**9, 3, seed=7, epoch=3) == [419997989, 848817888, 153012947]
    assert head(2**62, 2, seed=7, epoch=3) == [3796930034197337859, 3497770539369596001]
    for size, checksum in {4096: 2723578509, 4097: 1734210272, 100_000: 2348985793}.items():
        assert zlib.crc32(str(list(ShuffleSampler(size, seed=7))).encode()) == checksum
    sharded = ShardedSampler(10, 2, 1, seed=7)
    sharded.set_epoch(3)
    assert list(sharded)[:3] == [0, 3, 1]
    grouped = LengthGroupedBatchSampler([5, 1, 9, 3, 3, 7, 2, 8, 4, 6, 3], 2, window=3, seed=7)
    assert list(grouped) == [[1, 10], [8, 0], [5, 7], [9, 2], [6, 4], [3]]
    assert grouped.state_dict() == {
        "version": 1,
        "size": 11,
        "lengths_crc32": 3836892871,
        "batch_size": 2,
        "window": 3,
        "seed": 7,
        "drop_last": 0,
        "epoch": 0,
        "position": 6,
    }


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_all_orders_of_a_tiny_dataset_are_equally_likely(size):
    orders = Counter(tuple(head(size, size, epoch=epoch)) for epoch in range(1500))
    assert len(orders) == math.factorial(size)
    assert_uniform(list(orders.values()))


@pytest.mark.parametrize("size", [1000, 4097, 50_000, 10**9, 2**62])
def test_neighbours_are_unrelated(size):
    count = min(size, 20_000)
    orders = np.array([head(size, count, seed=seed) for seed in range(100_000 // count)])
    high, low = (orders / size * 16).astype(int), orders % 16
    # Lags of a power of two are where a weak Feistel network shows.
    for digit in (high, low):
        for lag in (1, 2, 64, 128):
            assert_uniform(np.bincount((digit[:, :-lag] * 16 + digit[:, lag:]).ravel()))
    assert_uniform(np.bincount((np.arange(count) * 16 // count * 16 + high).ravel()))


@pytest.mark.parametrize("size", [3000, 5000])
def test_seeds_and_epochs_give_unrelated_orders(size):
    orders = np.array([head(size, size, seed, epoch) for seed in range(5) for epoch in range(5)])
    assert np.abs(np.corrcoef(orders) - np.eye(25)).max() < 5 / math.sqrt(size)


def test_a_billion_samples_need_no_table():
    tracemalloc.start()
    try:
        sampler = ShuffleSampler(10**9)
        sampler.seek(10**9 - 10_000)
        tail = set(sampler)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(tail) == 10_000 and max(tail) < 10**9
    assert peak < 4 << 20


@pytest.mark.parametrize("position", [0, 1, 8191, 8192, 9999, 10_000])
def test_seek_skips_to_a_position_once(position):
    sampler = ShuffleSampler(10_000)
    sampler.set_epoch(0)
    order = list(sampler)
    sampler.seek(position)
    assert list(sampler) == order[position:]
    assert list(sampler) == order


def test_global_generators_are_not_drawn_from():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()

    before = states()
    for sampler in (ShuffleSampler(9), ShardedSampler(9), LengthGroupedBatchSampler([1] * 9, 2)):
        sampler.set_epoch(0)
        assert list(sampler) == list(sampler)
    assert states() == before


@pytest.mark.parametrize(
    "make", [ShuffleSampler, ShardedSampler, lambda size: LengthGroupedBatchSampler([1] * size, 2)]
)
def test_a_whole_pass_takes_the_next_order_until_an_epoch_is_named(make):
    def order(epoch):
        (named := make(30)).set_epoch(epoch)
        return list(named)

    sampler = make(30)
    next(iter(sampler))
    assert [list(sampler) for _ in range(3)] == [order(epoch) for epoch in range(3)]
    sampler.set_epoch(1)
    assert list(sampler) == list(sampler) == order(1) != order(2)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_look_that_prefetches_the_whole_epoch_takes_no_order(persistent):
    calm, sampler = ShardedSampler(16, 2, 0), ShardedSampler(16, 2, 0)
    options = {"num_workers": 2, "persistent_workers": persistent, "collate_fn": list}
    with DataLoader(range(16), 2, sampler=sampler, **options) as loader:
        for _ in range(3):
            next(iter(loader))
            assert [index for batch in loader for index in batch] == list(calm)
