"""A stateful loader's batches depend on seed, epoch, rank and position, and on nothing else."""

import copy
import itertools
import multiprocessing
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from long_run_datasets import Augmented, indices
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from headrace import DataLoader, StatefulDataLoader, sample_rng
from headrace._resume import sampling
from headrace.samplers import ShardedSampler
from support import assert_same


def epochs(count=2, dataset=None, seed=7, shuffle=True, **options):
    loader = StatefulDataLoader(dataset or Augmented(), 3, shuffle, seed=seed, **options)
    with loader:
        return [list(loader) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1},
        {"num_workers": 2, "prefetch_depth": 1},
        {"num_workers": 3, "prefetch_depth": 7, "persistent_workers": True},
        {"num_workers": 2, "prefetch_factor": 1},
    ],
)
def test_workers_and_depths_change_nothing(options):
    assert_same(epochs(**options), epochs())


class Private(Augmented):
    def __getitem__(self, index):
        return index, sample_rng().random()


@pytest.mark.parametrize(
    "options",
    [
        {"item_concurrency": 4},
        {"num_workers": 2, "worker_type": "thread"},
        {"num_workers": 2, "item_concurrency": 4},
    ],
)
def test_threads_keep_the_order_and_sample_rng(options):
    assert_same(epochs(dataset=Private(), **options), epochs(dataset=Private()))


def test_the_global_generators_are_neither_read_nor_moved():
    def states():
        return torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]

    first = epochs()
    torch.manual_seed(1), random.seed(2), np.random.seed(3)
    before = states()
    assert_same(epochs(), first)
    assert_same(states(), before)


def test_no_draw_repeats_across_generators_epochs_seeds_or_ranks():
    runs = epochs() + epochs(seed=8)
    other_rank = epochs(rank=1, num_replicas=2, shuffle=False)
    draws = torch.cat([batch[:, 1:] for epoch in runs + other_rank for batch in epoch])
    assert len(draws.unique()) == draws.numel()
    assert indices(runs[0]) != indices(runs[1]) != indices(runs[3])
    # The order leaves the rank out, so that frameworks can split it.
    look = StatefulDataLoader(Augmented(), 3, shuffle=True, seed=7, rank=1, num_replicas=2)
    assert indices([next(iter(look))]) == indices(runs[0][:1])


def test_each_iter_starts_the_next_epoch_unless_one_was_chosen():
    expected = epochs(4)
    loader = StatefulDataLoader(Augmented(), 3, shuffle=True, seed=7)
    assert_same(next(iter(loader)), expected[0][0])
    assert_same(list(loader), expected[1])
    for _ in range(2):
        loader.set_epoch(2)
        assert_same(list(loader), expected[2])
    assert_same(list(loader), expected[3])


def test_set_epoch_on_the_sampler_chooses_the_epoch():
    sampler = DistributedSampler(Augmented(), 1, 0)
    loader = StatefulDataLoader(Augmented(), 10, sampler=sampler, seed=0)
    sampler.set_epoch(5)
    order = list(sampler)
    assert indices(loader) == [order]
    assert loader.state_dict()["epoch"] == 5


class OwnDistributedSampler(DistributedSampler):
    pass


@pytest.mark.parametrize("looks", [0, 1, None], ids=["unread", "one batch", "whole epoch"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize(
    "sampler",
    [
        lambda: DistributedSampler(range(10), 2, 0),
        lambda: OwnDistributedSampler(range(10), 2, 0),
        lambda: ShardedSampler(10, 2, 0),
        lambda: RandomSampler(range(10)),
    ],
    ids=["torch's", "the user's", "ours", "with no epoch of its own"],
)
def test_looking_at_the_data_does_not_put_a_rank_out_of_step(sampler, workers, looks):
    def run(look):
        with StatefulDataLoader(Augmented(), 2, sampler=sampler(), seed=0, **workers) as loader:
            for epoch in range(3):
                look(loader)
                loader.sampler.set_epoch(epoch)
                yield list(loader)
                assert loader.state_dict()["epoch"] == epoch

    with_looks = run(lambda loader: list(itertools.islice(loader, looks)))
    assert_same(list(with_looks), list(run(lambda _: None)))


def test_a_sampler_that_a_loader_listens_to_can_be_saved_and_copied():
    sampler = DistributedSampler(range(10), 1, 0)
    list(StatefulDataLoader(Augmented(), 2, sampler=sampler, seed=0))
    assert type(sampler.epoch) is int
    for clone in copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler)):
        clone.set_epoch(3)
        assert (sampler.epoch, clone.epoch) == (0, 3)


def test_loaders_that_share_a_distributed_sampler_each_move_on():
    sampler = DistributedSampler(range(10), 1, 0)
    loaders = [StatefulDataLoader(Augmented(), 2, sampler=sampler, seed=0) for _ in range(2)]
    for epoch in range(3):
        assert_same(*map(list, loaders))
        assert [loader.state_dict()["epoch"] for loader in loaders] == [epoch] * 2


def test_any_free_thread_takes_the_next_batch():
    others_loaded = multiprocessing.Semaphore(0)

    def first_waits_for_the_rest(index, sample):
        if index:
            others_loaded.release()
            return True
        return all(others_loaded.acquire(timeout=20) for _ in range(5))

    options = {"num_workers": 2, "worker_type": "thread", "prefetch_depth": 4}
    loader = StatefulDataLoader(range(6), None, transform=first_waits_for_the_rest, **options)
    assert list(loader) == [True] * 6


def test_the_builder_makes_one():
    loader = DataLoader.builder(Augmented()).batch_size(3).shuffle().stateful(seed=7).build()
    assert type(loader) is StatefulDataLoader
    assert_same(list(loader), epochs(1)[0])


def test_only_the_stateful_class_offers_to_resume():
    assert not {"state_dict", "load_state_dict", "set_epoch"} & set(dir(DataLoader))


def test_arrival_order_is_refused():
    with pytest.raises(ValueError, match="leave in_order out"):
        StatefulDataLoader(Augmented(), in_order=False, seed=0)


@pytest.mark.parametrize(
    "sampler",
    [
        RandomSampler(range(20)),
        RandomSampler(range(20), replacement=True, num_samples=70),
        SubsetRandomSampler(range(20)),
        WeightedRandomSampler(range(1, 21), 30),
    ],
)
def test_another_threads_draws_do_not_change_the_order_of_torchs_samplers(sampler, monkeypatch):
    def order(sampler):
        loader = StatefulDataLoader(range(20), 4, sampler=sampler, seed=3)
        return torch.cat([*loader, *loader]).tolist()

    def seed_and_let_a_thread_draw(key, seed=sampling.seed_generators):
        seed(key)
        (thread := threading.Thread(target=torch.rand, args=[3])).start()
        thread.join()

    # A subclass draws from the global generator itself.
    subclassed = copy.copy(sampler)
    subclassed.__class__ = type("Subclass", (type(sampler),), {})
    expected = order(subclassed)
    monkeypatch.setattr(sampling, "seed_generators", seed_and_let_a_thread_draw)
    assert order(sampler) == expected
    assert sampler.generator is None
