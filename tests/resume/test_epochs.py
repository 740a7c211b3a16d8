"""An epoch that is named is obeyed, and a pass that is not named takes the next one."""

import copy
import itertools
import os
import pickle

import pytest
import torch
from long_run_datasets import Augmented, Cursor, indices
from torch.utils.data import ConcatDataset, DistributedSampler, RandomSampler, Subset

from headrace import DataLoader, StatefulDataLoader
from headrace.samplers import ShardedSampler
from support import assert_same

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class OwnDistributedSampler(DistributedSampler):
    pass


class WithState:
    """Its state is all of its attributes, and it keeps its epoch under a name of its own."""

    def __init__(self):
        self.shift = 0

    def set_epoch(self, epoch):
        self.shift = epoch

    def __iter__(self):
        return Cursor([(index + self.shift) % 10 for index in range(10)])

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Lends:
    """Has the methods of the sampler that it wraps."""

    def __init__(self):
        self.inner = DistributedSampler(range(10), 2, 0)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __iter__(self):
        return iter(self.inner)


SAMPLERS = {
    "a wrapper": Lends,
    "torch's": lambda: DistributedSampler(range(10), 2, 0),
    "a subclass": lambda: OwnDistributedSampler(range(10), 2, 0),
    "ours": lambda: ShardedSampler(10, 2, 0),
    "with no epoch of its own": lambda: RandomSampler(range(10)),
    "with a state": WithState,
}


def loader_of(sampler, **options):
    return StatefulDataLoader(Augmented(), 2, sampler=SAMPLERS[sampler](), seed=0, **options)


@pytest.mark.parametrize("named_on", ["loader", "sampler"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_rule_holds_whatever_came_before(sampler, named_on):
    expected = [list(loader) for loader in [loader_of(sampler)] * 6]
    steps = itertools.product([None, 0, 2], [0, 2, None])  # a name, and the batches read
    for history in itertools.product(steps, repeat=2):
        loader, epoch = loader_of(sampler), 0
        # On one rank, until an epoch is named, even an iterator that is never read takes one.
        counts_all = sampler in ("a wrapper", "with no epoch of its own", "with a state")
        for name, count in [*history, (None, None)]:
            if name is not None:
                (loader if named_on == "loader" else loader.sampler).set_epoch(name)
                epoch, counts_all = name, False
            batches = iter(loader)
            assert_same(list(itertools.islice(batches, count)), expected[epoch][:count])
            epoch += counts_all or count != 0
            del batches


@pytest.mark.parametrize("workers", [{}, PERSISTENT], ids=["inline", "persistent"])
def test_a_rank_that_has_looked_at_the_data_stays_in_step(workers):
    samplers = [DistributedSampler(range(20), 2, rank) for rank in range(2)]
    ranks = [StatefulDataLoader(range(20), 2, sampler=s, seed=0, **workers) for s in samplers]
    samplers[0].set_epoch(0)
    list(itertools.islice(ranks[0], 2))
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        assert sorted(torch.cat([*ranks[0], *ranks[1]]).tolist()) == list(range(20))


def test_a_name_is_obeyed_after_a_loaded_state():
    loader = loader_of("torch's")
    first, _ = list(loader), list(itertools.islice(loader, 2))
    resumed = loader_of("torch's")
    resumed.load_state_dict(loader.state_dict())
    resumed.sampler.set_epoch(0)
    assert_same(list(resumed), first)


def test_a_sampler_names_the_epoch_of_an_unread_iterator_as_in_torch():
    expected = [list(loader) for loader in [loader_of("torch's")] * 4]
    loader = loader_of("torch's")
    batches = iter(loader)
    loader.sampler.set_epoch(2)
    assert_same([list(batches), list(loader)], expected[2:])


def test_a_sampler_may_be_given_its_epoch_before_the_loader_is_made():
    sampler = DistributedSampler(range(10), 1, 0)
    sampler.set_epoch(5)
    order = list(sampler)
    assert indices(StatefulDataLoader(Augmented(), 10, sampler=sampler, seed=0)) == [order]


@pytest.mark.parametrize("sampler", ["torch's", "a subclass", "with no epoch of its own"])
def test_the_sampler_stays_the_users(sampler):
    loader = loader_of(sampler)
    list(loader)
    untouched = SAMPLERS[sampler]()
    assert pickle.dumps(loader.sampler) == pickle.dumps(untouched)
    assert hasattr(untouched, "set_epoch") == isinstance(untouched, DistributedSampler)
    for clone in copy.copy(loader.sampler), copy.deepcopy(loader.sampler):
        if hasattr(clone, "set_epoch"):
            clone.set_epoch(3)
            assert (loader.sampler.epoch, clone.epoch) == (0, 3)
    assert loader.state_dict()["epoch"] == 0


def test_a_sampler_class_that_is_pickled_whole_does_not_need_us():
    import dill

    class Local(WithState):
        def set_epoch(self, epoch):
            self.shift = epoch

    list(StatefulDataLoader(range(10), sampler=(sampler := Local()), seed=0))
    assert b"headrace" not in dill.dumps(sampler, recurse=True)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_of_a_loader_hears_its_own_sampler(clone):
    next(iter(loader := loader_of("torch's")))
    (copied := clone(loader)).sampler.set_epoch(7)
    assert [each.state_dict()["epoch"] for each in (loader, copied)] == [0, 7]


def test_loaders_that_share_a_sampler_do_not_name_each_others_epochs():
    sampler = DistributedSampler(range(10), 1, 0)
    first, second = (StatefulDataLoader(Augmented(), 2, sampler=sampler, seed=0) for _ in "ab")
    assert_same([list(first) for _ in range(3)], [list(second) for _ in range(3)])


class ReportsEpoch:
    current = 0

    def set_epoch(self, epoch):
        self.current = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.current, os.getpid()


def epochs_seen(loader):
    return {int(epoch) for epochs, _ in loader for epoch in epochs}


@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, PERSISTENT, {**PERSISTENT, "worker_type": "thread"}],
    ids=["inline", "processes", "persistent", "threads"],
)
class TestAMapStyleDatasetGetsItsEpoch:
    def test_from_the_loader(self, workers):
        dataset = ConcatDataset([Subset(ReportsEpoch(), [0, 1]), ReportsEpoch()])
        with StatefulDataLoader(dataset, seed=0, **workers) as loader:
            assert [epochs_seen(loader), epochs_seen(loader)] == [{0}, {1}]
            loader.set_epoch(7)
            assert [epochs_seen(loader), epochs_seen(loader)] == [{7}, {8}]

    def test_from_the_program_if_that_sets_it(self, workers):
        (dataset := ReportsEpoch()).set_epoch(10)
        with StatefulDataLoader(dataset, seed=0, **workers) as loader:
            assert epochs_seen(loader) == {10}
            dataset.set_epoch(20)
            assert [epochs_seen(loader), epochs_seen(loader)] == [{20}, {20}]


def test_the_workers_that_get_an_epoch_persist():
    with StatefulDataLoader(ReportsEpoch(), 4, num_workers=1, persistent_workers=True) as loader:
        (_, first), (_, second) = *loader, *loader
    assert torch.equal(first, second)


def test_a_built_loader_does_not_keep_a_stale_copy():
    builder = DataLoader.builder(dataset := ReportsEpoch()).num_workers(1)
    loader = builder.build()
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert epochs_seen(loader) == {epoch}
    assert builder.persistent_workers().build().persistent_workers
    assert builder.stateful().build().persistent_workers
