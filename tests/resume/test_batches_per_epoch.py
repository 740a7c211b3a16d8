"""Epochs of a fixed length, each of which goes on where the last one stopped."""

import os
from itertools import chain, islice

import pytest
import torch
from document_streams import through_torch
from long_run_datasets import Augmented, Stream, StreamWithState, Windows

from headrace import StatefulDataLoader, streams
from headrace.samplers import ShardedSampler
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads", "ignore:Reaching epoch")

DATA = {
    "shuffled": lambda: {"dataset": Augmented(), "shuffle": True},
    "our sampler": lambda: {"dataset": Augmented(), "sampler": ShardedSampler(10)},
    "with a state": lambda: {"dataset": Windows()},
    "stream": lambda: {"dataset": Stream()},
    "stream with a state": lambda: {"dataset": StreamWithState()},
    "our stream": lambda: {"dataset": streams.shuffle(Augmented(), 4)},
}
WORKERS = pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["inline", "processes", "persistent"],
)


def make(name, workers=(), **options):
    return StatefulDataLoader(**DATA[name](), batch_size=3, seed=1, **dict(workers), **options)


def endless(name, workers, count):
    with make(name, workers) as loader:
        return list(islice(chain.from_iterable([loader] * count), count))


@WORKERS
@pytest.mark.parametrize("size", [1, 3, 4, 9])
@pytest.mark.parametrize("name", DATA)
def test_the_epochs_are_the_ordinary_ones_cut_elsewhere(name, size, workers):
    with make(name, workers, batches_per_epoch=size) as loader:
        epochs = [list(loader) for _ in range(4)]
        assert [*map(len, epochs), len(loader)] == [size] * 5
    assert_same([*chain(*epochs)], endless(name, workers, 4 * size))


@WORKERS
@pytest.mark.parametrize("name", DATA)
def test_it_resumes_after_any_batch(name, workers):
    def run(loader, first=0):
        for epoch in range(first, 3):
            loader.set_epoch(epoch)
            yield from loader

    with make(name, workers, batches_per_epoch=3) as loader:
        whole, states = zip(*[(batch, loader.state_dict()) for batch in run(loader)], strict=True)
    assert [(each["epoch"], each["batches"]) for each in states[2:4]] == [(0, 3), (1, 1)]
    for cut in range(0, 9, 1 + bool(workers)):
        with make(name, workers, batches_per_epoch=3) as resumed:
            resumed.load_state_dict(through_torch(states[cut]))
            assert_same(tuple(run(resumed, states[cut]["epoch"])), whole[cut + 1 :])


@WORKERS
@pytest.mark.parametrize("name", ["our sampler", "stream with a state", "our stream"])
@pytest.mark.parametrize("named_on", ["loader", "sampler or stream"])
def test_looks_and_an_epoch_that_is_named_twice_change_nothing(name, workers, named_on):
    with make(name, workers, batches_per_epoch=3) as loader:
        inner = loader.dataset if name == "our stream" else loader.sampler
        namer, got = loader if named_on == "loader" else inner, []
        for epoch in range(3):
            namer.set_epoch(epoch)
            list(islice(loader, 2))
            namer.set_epoch(epoch)
            for number, batch in enumerate(loader):
                got.append(batch)
                if number == 1:
                    next(iter(loader))
            next(iter(loader))
    assert_same(got, endless(name, workers, 9))


@pytest.mark.parametrize("data", [range(100), Stream()], ids=["persistent", "stream"])
def test_workers_go_on_from_one_epoch_to_the_next(data):
    options = {"num_workers": 1, "transform": lambda *_: os.getpid(), "batches_per_epoch": 2}
    with StatefulDataLoader(data, persistent_workers=type(data) is range, **options) as loader:
        assert len({int(batch) for _ in range(3) for batch in loader}) == 1


def test_workers_that_do_not_persist_see_changes_to_the_dataset():
    data, got = [0] * 20, []
    with StatefulDataLoader(data, num_workers=1, batches_per_epoch=1) as loader:
        for epoch in range(3):
            data[:] = [epoch] * 20
            got += loader
    assert torch.cat(got).tolist() == [0, 1, 2]


@WORKERS
def test_epochs_that_are_named_on_a_stream_go_on(workers):
    with make("our stream", workers, batches_per_epoch=2) as loader:
        epochs = [loader.dataset.set_epoch(epoch) or list(loader) for epoch in range(4)]
    assert_same([*chain(*epochs)], endless("our stream", workers, 8))


def test_an_epoch_that_is_named_again_after_a_resume_goes_back_to_the_checkpoint():
    def on(ranks):
        sampler = ShardedSampler(400, ranks, 0, shuffle=False)
        return StatefulDataLoader(range(400), sampler=sampler, batches_per_epoch=4)

    (loader := on(4)).set_epoch(1)
    next(iter(loader))
    (resumed := on(1)).load_state_dict(loader.state_dict())
    for _ in range(2):
        resumed.set_epoch(1)
        assert torch.cat(list(resumed)).tolist() == [20, 21, 22]


def test_a_break_leaves_the_rest_for_the_next_epoch():
    loader = StatefulDataLoader(range(100), batches_per_epoch=4)
    assert torch.cat([*islice(loader, 2), *loader]).tolist() == list(range(6))


@WORKERS
@pytest.mark.parametrize("name", ["shuffled", "stream", "our stream"])
def test_a_far_epoch_is_reached(name, workers):
    with make(name, workers, batches_per_epoch=3) as loader:
        loader.set_epoch(5)
        state = through_torch(loader.state_dict())
        assert_same([*loader, *loader], expected := endless(name, workers, 21)[15:])
        loader.load_state_dict(state)
        assert_same([*loader, *loader], expected)


def test_ranks_with_unequal_shares_get_equal_epochs():
    for rank in range(3):
        stream = streams.split(range(7))
        loader = StatefulDataLoader(stream, rank=rank, num_replicas=3, batches_per_epoch=5)
        assert torch.cat(list(loader)).tolist() == (list(range(rank, 7, 3)) * 3)[:5]


def test_what_cannot_work_is_refused():
    with pytest.raises(RuntimeError, match="the data holds no batch"):
        list(StatefulDataLoader([], batches_per_epoch=2))
    with pytest.raises(ValueError, match="saved without batches_per_epoch"):
        make("shuffled", batches_per_epoch=2).load_state_dict(make("shuffled").state_dict())
