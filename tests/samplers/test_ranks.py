"""Sharding across ranks, and grouping by length."""

from itertools import chain, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.samplers import LengthGroupedBatchSampler, ShardedSampler, ShuffleSampler

quick = settings(derandomize=True, deadline=None, max_examples=80, database=None)
runs = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 5)), max_size=3)
tails = st.sampled_from([{}, {"even": False}, {"drop_last": True}])


@quick
@given(st.integers(0, 70), runs, st.integers(1, 6), tails, st.booleans())
def test_resuming_on_other_world_sizes_loses_and_repeats_nothing(size, runs, last, tail, grouped):
    def make(world, rank):
        if grouped:
            lengths = np.arange(size) % 7
            return LengthGroupedBatchSampler(
                lengths, 2, window=3, num_replicas=world, rank=rank, **tail
            )
        return ShardedSampler(size, world, rank, **tail)

    whole, seen, state = list(make(1, 0)), [], make(1, 0).state_dict()
    for world, steps in [*runs, (last, size + 1)]:
        ranks = [make(world, rank) for rank in range(world)]
        for sampler in ranks:
            sampler.load_state_dict(state)
        shares = [list(islice(sampler, steps)) for sampler in ranks]
        if tail.get("even", True):
            assert len(set(map(len, shares))) == 1
            assert all(sampler.state_dict() == ranks[0].state_dict() for sampler in ranks)
        seen += [share[step] for step in range(steps) for share in shares if step < len(share)]
        state = ranks[0].state_dict()
        if state["position"] == len(whole):
            break
    # Repeats or losses occur only in the last round, as they do without a resume.
    assert seen == (whole * 6)[: len(seen)]
    surplus = len(seen) - len(whole)
    if "even" in tail:
        assert surplus == 0
    else:
        assert 0 <= (-surplus if tail else surplus) < world


@pytest.mark.parametrize("drop_last", [False, True])
def test_unshuffled_shares_are_torchs(drop_last):
    for size, world in [(0, 2), (1, 4), (10, 3), (12, 4)]:
        for rank in range(world):
            arguments = (range(size), world, rank, False, 0, drop_last)
            ours = ShardedSampler(*arguments)
            theirs = torch.utils.data.DistributedSampler(*arguments)
            assert isinstance(ours, type(theirs))
            assert list(ours) == list(theirs)
            assert (len(ours), ours.total_size) == (len(theirs), theirs.total_size)


def test_a_single_process_run_continues_on_ranks():
    single = ShuffleSampler(20_000, seed=4)
    order = list(single)
    single.seek(101)
    sharded = ShardedSampler(20_000, 2, 1, seed=4, even=False)
    sharded.load_state_dict(single.state_dict())
    assert list(sharded) == order[102::2]


def test_ranks_come_from_the_process_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="init_process_group"):
        list(ShardedSampler(8))
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 3)
    assert list(ShardedSampler(8, shuffle=False)) == [3, 7]
    assert len(LengthGroupedBatchSampler([1] * 8, 1)) == 8
    assert len(LengthGroupedBatchSampler([1] * 8, 1, num_replicas=None)) == 2


@quick
@given(st.lists(st.integers(0, 9), max_size=60), st.integers(1, 7), st.integers(1, 5))
def test_grouped_batches_hold_each_sample_once(lengths, batch_size, window):
    sampler = LengthGroupedBatchSampler(lengths, batch_size, window=window)
    batches = list(sampler)
    assert len(batches) == len(sampler) == -(-len(lengths) // batch_size)
    assert sorted(chain(*batches)) == list(range(len(lengths)))
    dropping = LengthGroupedBatchSampler(lengths, batch_size, window=window, drop_last=True)
    assert list(dropping) == batches[: len(lengths) // batch_size]
    assert all(len(batch) == batch_size for batch in dropping)


def test_grouping_saves_padding_without_ordering_the_batches():
    lengths = np.arange(6400) % 500 + 1

    def widths(window):
        batches = LengthGroupedBatchSampler(lengths, 16, window=window)
        return np.array([lengths[batch].max() for batch in batches])

    assert widths(1).sum() * 16 > 1.8 * lengths.sum()
    assert widths(50).sum() * 16 < 1.05 * lengths.sum()
    assert abs(np.corrcoef(widths(50), np.arange(400) % 50)[0, 1]) < 0.2


def test_drop_last_does_not_prefer_long_samples():
    sampler, dropped = LengthGroupedBatchSampler(range(9), 4, drop_last=True), set()
    for epoch in range(80):
        sampler.set_epoch(epoch)
        dropped |= set(range(9)) - set(chain(*sampler))
    assert dropped == set(range(9))
