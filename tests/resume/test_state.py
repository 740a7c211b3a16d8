"""The saved state: its form, and what refuses it."""

import itertools
import pickle

import pytest
import torch.distributed.checkpoint as dcp
from long_run_datasets import Augmented
from released import LOADERS

from headrace import StatefulDataLoader
from headrace.samplers import ShuffleSampler
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")


def midway(loader):
    """The state after two batches of the second epoch, and the rest of that epoch."""
    list(loader)
    iterator = iter(loader)
    next(iterator), next(iterator)
    return loader.state_dict(), list(iterator)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", LOADERS)
def test_goes_through_distributed_checkpoint(name, tmp_path):
    state, rest = midway(LOADERS[name]())
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    resumed = LOADERS[name]()
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert_same(list(resumed), rest)


def test_describes_what_was_delivered_and_is_small():
    def state(**options):
        loader = StatefulDataLoader(range(100_000), 1000, shuffle=True, seed=1, **options)
        list(itertools.islice(loader, 3))
        return loader.state_dict()

    assert state(num_workers=2, prefetch_depth=20) == state()
    assert state()["batches"] == 3
    assert len(pickle.dumps(state())) < 400


def test_a_state_stays_as_it_was_when_the_loader_goes_on():
    loader = LOADERS["stream"]()
    iterator = iter(loader)
    next(iterator)
    state = loader.state_dict()
    frozen = pickle.dumps(state)
    list(iterator)
    assert pickle.dumps(state) == frozen


def without(key):
    return lambda state: {name: value for name, value in state.items() if name != key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_length": 11}, "dataset_length is 11, and the loader's is 10"),
        ({"batch_size": 4}, "batch_size is 4, and the loader's is 3"),
        ({"seed": 2}, "seed is 2, and the loader's is 1"),
        ({"drop_last": True}, "drop_last is True, and the loader's is False"),
        ({"world_size": 2}, "world_size is 2, and the loader's is 1"),
        ({"stream_workers": 2}, "stream_workers is 2, and the loader's is None"),
        ({"version": 4}, "version 4, .* version 3"),
        ({"batches": -1}, "batches should be a count, and is -1"),
        ({"batches": 99}, "99 batches.* 4"),
        ({"epoch": "1"}, "epoch should be a count, and is '1'"),
        ({"streams": ((1, 2),)}, "streams should be a row for each worker"),
        (without("epoch"), "epoch should be a count, and is missing"),
        (without("version"), "with a version"),
        (lambda state: None, "not None"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    state, rest = midway(LOADERS["shuffled"]())
    loader = LOADERS["shuffled"]()
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(change(state) if callable(change) else state | change)
    assert_same(list(loader), rest)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [(ShuffleSampler(10, seed=9), r"seed.* 0.* 9"), (None, "SequentialSampler has no load_state")],
)
def test_a_state_that_the_sampler_cannot_take_is_refused_at_once(sampler, message):
    state, _ = midway(LOADERS["sampler"]())
    loader = StatefulDataLoader(Augmented(), 3, sampler=sampler, seed=1)
    fresh = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == fresh
