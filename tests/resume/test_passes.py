"""Looks, passes inside passes, and loaders that share a dataset."""

from itertools import islice

import pytest
import torch
from long_run_datasets import Augmented, Stream, StreamWithState, Windows
from torch.utils.data import DistributedSampler, IterableDataset, Subset

from headrace import StatefulDataLoader, streams
from headrace.samplers import ShuffleSampler
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")

PERSISTENT = {"num_workers": 2, "persistent_workers": True}
WORKERS = pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, PERSISTENT], ids=["inline", "processes", "persistent"]
)
KINDS = {
    "shuffled": lambda: {"dataset": Augmented(), "shuffle": True},
    "our sampler": lambda: {"dataset": Augmented(), "sampler": ShuffleSampler(10)},
    "with a state": lambda: {"dataset": Windows()},
    "stream": lambda: {"dataset": Stream()},
    "stream with a state": lambda: {"dataset": StreamWithState()},
    "our stream": lambda: {"dataset": streams.shuffle(range(14), 4)},
}


@WORKERS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inside", [lambda loader: next(iter(loader)), list], ids=["look", "pass"])
def test_a_pass_inside_an_epoch_changes_neither_training_nor_its_state(kind, workers, inside):
    def make():
        return StatefulDataLoader(**KINDS[kind](), batch_size=2, seed=0, **workers)

    with make() as calm, make() as loader, make() as resumed:
        expected = [*calm, *calm]
        first = list(islice(batches := iter(loader), 2))
        before = loader.state_dict()
        inside(loader)
        assert_same(loader.state_dict(), before)
        assert_same([*first, *batches, *loader], expected)
        resumed.load_state_dict(before)
        next(iter(resumed))
        assert_same([*resumed, *resumed], expected[2:])


@WORKERS
def test_a_look_on_one_rank_takes_no_epoch_and_leaves_the_state(workers):
    def make():
        sampler = DistributedSampler(range(10), 2, 1)
        return StatefulDataLoader(Augmented(), 2, sampler=sampler, seed=0, **workers)

    with make() as calm, make() as loader:
        for _ in range(3):
            next(iter(loader))
            assert_same(loader.state_dict(), calm.state_dict())
            assert_same(list(loader), list(calm))


def test_a_look_does_not_use_up_a_named_epoch():
    calm, loader = (StatefulDataLoader(Augmented(), 2, shuffle=True, seed=0) for _ in range(2))
    calm.set_epoch(5), loader.set_epoch(5)
    next(iter(loader))
    assert_same([*loader, *loader], [*calm, *calm])


def test_an_iterator_that_is_kept_after_a_look_does_not_hold_the_state():
    loader = StatefulDataLoader(range(10), 2, seed=0)
    next(kept := iter(loader))
    list(loader)
    assert (loader.state_dict()["epoch"], loader.state_dict()["finished"]) == (1, True)
    assert next(kept).tolist() == [2, 3]


def test_training_on_looks_alone_warns():
    loader = StatefulDataLoader(range(10), 2, sampler=DistributedSampler(range(10), 2, 0), seed=0)
    with pytest.warns(RuntimeWarning, match="keep the iterator"):
        for _ in range(10):
            next(iter(loader))


class Epochs:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.epoch


@pytest.mark.parametrize("workers", [{}, PERSISTENT, {**PERSISTENT, "worker_type": "thread"}])
def test_validation_does_not_move_the_epoch_of_the_dataset_that_it_shares(workers):
    dataset = Epochs()
    train, validation = (
        StatefulDataLoader(Subset(dataset, part), 2, seed=0, **workers)
        for part in (range(30), range(30, 40))
    )
    with train, validation:
        train.set_epoch(7)
        seen = []
        for step, batch in enumerate(train):
            seen += batch.tolist()
            if step % 4 == 0:
                list(validation)
    assert seen == [7] * 30


class EpochStream(Epochs, IterableDataset):
    def __iter__(self):
        return iter([self.epoch] * 2)


@WORKERS
@pytest.mark.filterwarnings("ignore:Workers 0 and 1")
def test_an_epoch_that_is_named_on_a_stream_is_obeyed(workers):
    (stream := EpochStream()).set_epoch(3)
    with StatefulDataLoader(stream, seed=0, **workers) as loader:
        seen = [set(map(int, loader))]
        stream.set_epoch(9)
        seen += [set(map(int, loader)), set(map(int, loader))]
    assert seen == [{3}, {9}, {10}]


class OwnGenerator:
    """Like Albumentations, it draws from a generator that no loader seeds."""

    def __init__(self, gate=None):
        self.generator, self.gate = torch.Generator().manual_seed(0), gate

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.gate and index == 0:
            assert self.gate.wait(60)
        if self.gate and index == 3:
            self.gate.set()
        return torch.rand((), generator=self.generator)


def test_a_slow_sample_does_not_change_the_draws_of_the_datasets_own_generator():
    def run(gate):
        return list(StatefulDataLoader(OwnGenerator(gate), num_workers=2, seed=0))

    assert_same(run(torch.multiprocessing.Event()), run(None))
