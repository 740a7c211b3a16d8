"""The resume protocol, which all of our samplers share."""

import io
import pickle
from itertools import islice

import pytest
import torch

from headrace.samplers import (
    LengthGroupedBatchSampler,
    MixtureSampler,
    ShardedSampler,
    ShuffleSampler,
    TokenBudgetBatchSampler,
)

LENGTHS = [index * 7 % 11 for index in range(41)]
MAKERS = {
    "shuffle": lambda: ShuffleSampler(13, seed=1),
    "sharded": lambda: ShardedSampler(22, 3, 1, seed=1),
    "in order": lambda: ShardedSampler(22, 3, 2, shuffle=False, even=False),
    "dropping": lambda: ShardedSampler(22, 3, 0, drop_last=True),
    "grouped": lambda: LengthGroupedBatchSampler(LENGTHS, 3, window=4),
    "grouped ranks": lambda: LengthGroupedBatchSampler(LENGTHS, 3, num_replicas=3, rank=2),
    "weighted": lambda: ShardedSampler(41, 3, 1, weights=LENGTHS),
    "mixture": lambda: MixtureSampler([3, 19], [1, 2], seed=1),
    "mixture ranks": lambda: MixtureSampler([3, 19], [1, 2], num_replicas=3, rank=2),
    "budget": lambda: TokenBudgetBatchSampler(LENGTHS, 20),
    "budget ranks": lambda: TokenBudgetBatchSampler(
        LENGTHS, 20, padded=False, num_replicas=3, rank=2
    ),
}


@pytest.fixture(params=MAKERS)
def make(request):
    return MAKERS[request.param]


def epoch_of(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def state_after(sampler, count, epoch=2):
    sampler.set_epoch(epoch)
    list(islice(sampler, count))
    return sampler.state_dict()


def test_resumes_at_every_step_and_goes_on_to_the_next_epoch(make):
    whole = epoch_of(make(), 2)
    for cut in range(len(whole) + 2):
        state, sampler = state_after(make(), cut), make()
        sampler.load_state_dict(state)
        sampler.set_epoch(2)
        assert len(sampler) == len(whole)
        assert sampler.state_dict() == state
        iter(sampler)  # as torch's loader does
        assert sampler.state_dict() == state
        assert list(sampler) == whole[cut:]
        assert list(sampler) == whole
        assert epoch_of(sampler, 3) == epoch_of(make(), 3)


@pytest.mark.parametrize("cut", [2, 1000])
def test_another_epoch_forgets_the_loaded_position(make, cut):
    sampler = make()
    sampler.load_state_dict(state_after(make(), cut))
    assert epoch_of(sampler, 3) == epoch_of(make(), 3)


def test_state_follows_the_newest_iterator_only(make):
    sampler = make()
    started, unstarted = iter(sampler), iter(sampler)
    next(started)
    state = state_after(make(), 3)
    sampler.load_state_dict(state)
    next(started), next(unstarted)
    assert sampler.state_dict() == state
    assert list(sampler) == epoch_of(make(), 2)[3:]
    iter(sampler)
    assert sampler.state_dict()["position"] == 0


def test_state_and_sampler_can_be_saved(make):
    sampler, file = make(), io.BytesIO()
    state = state_after(sampler, 2)
    assert {type(value) for value in state.values()} == {int}
    torch.save(state, file)
    file.seek(0)
    sampler.load_state_dict(torch.load(file, weights_only=True))
    assert list(pickle.loads(pickle.dumps(sampler))) == epoch_of(make(), 2)[2:]


def test_a_refused_state_shows_both_values_and_changes_nothing(make):
    sampler, state, other = make(), state_after(make(), 2), state_after(make(), 1, epoch=5)
    sampler.load_state_dict(state)
    for key in state.keys() - {"epoch", "position", "batch_size", "max_tokens"}:
        with pytest.raises(ValueError, match=f"{key} 99, .* {key} {state[key]}$"):
            sampler.load_state_dict({**other, key: 99})
    damaged = [None, {}, {"version": 1}, {**other, "extra": 1}, {**other, "epoch": "5"}]
    for bad in damaged + [{**other, "position": position} for position in (-1, 99, 1.0, None)]:
        with pytest.raises(ValueError, match="state"):
            sampler.load_state_dict(bad)
    assert sampler.state_dict() == state
    assert list(sampler) == epoch_of(make(), 2)[2:]


@pytest.mark.parametrize("workers", [0, 1])
def test_resumes_in_torchs_loader(workers):
    sampler = MAKERS["shuffle"]()
    sampler.load_state_dict(state_after(MAKERS["shuffle"](), 4))
    loader = torch.utils.data.DataLoader(range(13), None, sampler=sampler, num_workers=workers)
    assert list(loader) == epoch_of(MAKERS["shuffle"](), 2)[4:]

    batches = MAKERS["grouped"]()
    batches.load_state_dict(state_after(MAKERS["grouped"](), 4))
    loader = torch.utils.data.DataLoader(range(41), batch_sampler=batches, num_workers=workers)
    assert [batch.tolist() for batch in loader] == epoch_of(MAKERS["grouped"](), 2)[4:]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ShuffleSampler(-1), "dataset"),
        (lambda: ShuffleSampler(iter([])), "__len__"),
        (lambda: ShuffleSampler(5, seed=0.5), "seed"),
        (lambda: ShuffleSampler(5).seek(6), "position .* 0 to 5, not 6"),
        (lambda: ShuffleSampler(5).set_epoch(-1), "epoch"),
        (lambda: ShardedSampler(5, 2, 2), "rank .* 0 to 1, not 2"),
        (lambda: list(ShardedSampler(5, 2)), "nothing says which one this is"),
        (lambda: LengthGroupedBatchSampler([1.5], 1), "one integer for each"),
        (lambda: LengthGroupedBatchSampler([-1], 1), "negative"),
        (lambda: LengthGroupedBatchSampler([1], 0), "batch_size"),
        (lambda: LengthGroupedBatchSampler([1], 1, window=0), "window"),
        (lambda: ShardedSampler(3, weights=[1, -2, 1]), r"weights\[1\] is -2"),
        (lambda: ShardedSampler(2, weights=[1, float("nan")]), r"weights\[1\] is nan"),
        (lambda: ShardedSampler(2, weights=[float("inf"), 1]), r"weights\[0\] is inf"),
        (lambda: ShardedSampler(2, weights=[0, 0]), r"above 0, not \[0, 0\]"),
        (lambda: ShardedSampler(2, weights=["1", "2"]), "must be numbers, not .'1'"),
        (lambda: ShardedSampler(3, weights=[1, 1]), r"each sample, so 3, not shape \(2,\)"),
        (lambda: MixtureSampler([4, 4], [1]), "each part, so 2"),
        (lambda: MixtureSampler([4, 0], [1, 1]), "part 1 is empty"),
        (lambda: MixtureSampler([4, -3], [1, 1]), r"sizes\[1\] .* not -3"),
        (lambda: MixtureSampler(4, [1]), "sizes must be .* not 4"),
        (lambda: MixtureSampler([4], [1], num_samples=0.5), "num_samples .* not 0.5"),
        (lambda: TokenBudgetBatchSampler([1, 9, 12], 8), "sample 1 has length 9, .*=8 .2 in all"),
        (lambda: TokenBudgetBatchSampler([1, -4], 8), r"lengths\[1\] is -4"),
        (lambda: TokenBudgetBatchSampler([1], 0), "max_tokens .* not 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
