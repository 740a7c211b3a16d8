"""Code written for torchdata's `StatefulDataLoader`, run with both classes side by side."""

import inspect
import itertools
import pickle

import pytest
import torch
from long_run_datasets import Cursor, Windows, own_share
from torch.utils.data import DistributedSampler, IterableDataset
from torchdata import stateful_dataloader as torchdata
from torchdata.stateful_dataloader import sampler as their_samplers

import headrace
from headrace.samplers import ShardedSampler, ShuffleSampler
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:Resuming reads")

THEIRS, OURS = torchdata.StatefulDataLoader, headrace.StatefulDataLoader


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.rand(())


class Plain(IterableDataset):
    def __iter__(self):
        return iter(own_share(14))


class StateInIterator(IterableDataset):
    def __iter__(self):
        return Cursor(own_share(14))


class StateInDataset(IterableDataset):
    done = 0

    def __iter__(self):
        for number in own_share(14)[self.done :]:
            self.done += 1
            yield number
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


SET_UPS = {
    "map-style": lambda: {"dataset": range(14)},
    "map-style with a state": lambda: {"dataset": Windows(14)},
    "stream": lambda: {"dataset": Plain()},
    "state in the iterator": lambda: {"dataset": StateInIterator()},
    "state in the dataset": lambda: {"dataset": StateInDataset()},
    "rare snapshots": lambda: {"dataset": StateInDataset(), "snapshot_every_n_steps": 2},
    "their sampler": lambda: {
        "dataset": range(28),
        "sampler": their_samplers.StatefulDistributedSampler(range(28), 2, 1),
    },
}


def state_after(loader, count):
    list(itertools.islice(loader, count))
    return pickle.loads(pickle.dumps(loader.state_dict()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_both_resume_to_the_same_batches(set_up, workers):
    def run(kind):
        def make():
            return kind(**SET_UPS[set_up](), batch_size=2, num_workers=workers)

        (resumed := make()).load_state_dict(state_after(make(), 3))
        return list(make()), list(resumed)

    whole, rest = run(OURS)
    assert_same(rest, whole[3:])
    assert_same((whole, rest), run(THEIRS))


def test_ours_takes_every_argument_of_theirs():
    theirs, ours = (inspect.signature(kind).parameters for kind in (THEIRS, OURS))
    assert {name: ours[name].default for name in theirs} == {
        name: parameter.default for name, parameter in theirs.items()
    }


@pytest.mark.parametrize("kind", [THEIRS, OURS])
def test_torchs_seed_governs_the_order_and_a_state_brings_its_own(kind):
    def make(seed):
        torch.manual_seed(seed)
        return kind(range(40), 4, shuffle=True)

    whole = torch.cat(list(make(0)))
    assert torch.equal(torch.cat(list(make(0))), whole)
    assert not torch.equal(torch.cat(list(make(1))), whole)
    state = state_after(make(0), 3)
    (resumed := make(1)).load_state_dict(state)
    assert torch.equal(torch.cat(list(resumed)), whole[12:])


def test_the_seed_is_drawn_as_torch_draws_its_own():
    for generator in None, torch.Generator():
        (generator or torch.default_generator).manual_seed(3)
        expected = iter(torch.utils.data.DataLoader([], generator=generator))._base_seed
        (generator or torch.default_generator).manual_seed(3)
        assert OURS([], generator=generator).state_dict()["seed"] == expected


@pytest.mark.parametrize("kind", [THEIRS, OURS])
def test_an_empty_state_is_a_fresh_start(kind):
    next(iter(loader := kind(range(4), 2)))
    loader.load_state_dict({})
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_their_state_is_refused_by_name(workers):
    with pytest.raises(ValueError, match="saved by torchdata"):
        OURS(range(4)).load_state_dict(state_after(THEIRS(range(4), num_workers=workers), 1))


def test_from_an_epochs_last_step_they_give_an_empty_pass_and_we_the_next_epoch():
    def resumed(kind):
        (loader := kind(range(4), 2)).load_state_dict(state_after(kind(range(4), 2), 2))
        return loader

    assert [len(list(resumed(kind))) for kind in (THEIRS, OURS)] == [0, 2]
    (ours := resumed(OURS)).set_epoch(0)
    assert list(ours) == []


def test_only_ours_resumes_global_draws():
    def is_exact(kind):
        batches = iter(loader := kind(Noisy(), 2))
        next(batches)
        state, rest = loader.state_dict(), torch.cat(list(batches))
        (resumed := kind(Noisy(), 2)).load_state_dict(state)
        return torch.equal(torch.cat(list(resumed)), rest)

    assert [is_exact(THEIRS), is_exact(OURS)] == [False, True]


def test_only_ours_resumes_with_another_worker_count():
    def resumed(kind):
        (loader := kind(range(4))).load_state_dict(state_after(kind(range(4), num_workers=1), 2))
        return torch.cat(list(loader)).tolist()

    assert resumed(OURS) == [2, 3]
    with pytest.raises(AssertionError, match="single process"):
        resumed(THEIRS)


def test_only_ours_moves_the_sampler_to_the_next_epoch():
    def repeats(kind):
        loader = kind(range(20), 10, sampler=DistributedSampler(range(20), 2, 0))
        return torch.equal(*loader, *loader)

    assert [repeats(THEIRS), repeats(OURS)] == [True, False]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("before", "after"), [((4, 2), (2, 4)), ((1, 8), (4, 2)), ((2, 3), (3, 5))]
)
def test_a_run_resumes_on_other_ranks_with_another_batch_size(before, after, workers, monkeypatch):
    def ranks(world_size, batch_size):
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        for rank in range(world_size):
            monkeypatch.setenv("RANK", str(rank))
            sampler = ShardedSampler(61, world_size, rank, even=False)
            yield OURS(range(61), batch_size, sampler=sampler, num_workers=workers)

    seen, states = [], []
    for loader in ranks(*before):
        seen += itertools.islice(loader, 3)
        states.append(loader.state_dict())
    for loader in ranks(*after):
        loader.load_state_dict(states[0])
        seen += loader
    assert sorted(torch.cat(seen).tolist()) == list(range(61))


def test_another_batch_size_needs_a_sampler_with_a_state():
    state = state_after(OURS(range(9), 2, sampler=ShuffleSampler(9)), 2)
    (resumed := OURS(range(9), 5, sampler=ShuffleSampler(9))).load_state_dict(state)
    assert [batch.tolist() for batch in resumed] == [list(ShuffleSampler(9))[4:]]
    with pytest.raises(ValueError, match="batch_size is 2, and the loader's is 5"):
        OURS(range(9), 5, shuffle=True).load_state_dict(state_after(OURS(range(9), 2, True), 2))


@pytest.mark.parametrize("every", [-1, 1.5, True])
def test_a_bad_snapshot_interval_is_refused(every):
    with pytest.raises(ValueError, match="snapshot_every_n_steps must be an integer"):
        OURS(range(4), snapshot_every_n_steps=every)
