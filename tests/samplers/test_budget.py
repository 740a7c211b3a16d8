"""`TokenBudgetBatchSampler`, and resuming either batch sampler with another size of batch."""

from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.samplers import LengthGroupedBatchSampler, TokenBudgetBatchSampler

quick = settings(derandomize=True, deadline=None, max_examples=30, database=None)


def log_normal(count, median, sigma, longest):
    drawn = np.random.default_rng(0).lognormal(np.log(median), sigma, count)
    return drawn.clip(1, longest).astype(int)


def cost(lengths, batch, padded):
    chosen = [lengths[index] for index in batch]
    return max(chosen) * len(chosen) if padded else sum(chosen)


@quick
@given(
    st.lists(st.integers(0, 9) | st.integers(500, 600), max_size=50),
    st.integers(600, 2000),
    st.booleans(),
    st.integers(1, 5),
)
def test_ranks_get_equally_many_batches_within_the_budget(lengths, budget, padded, world):
    ranks = [
        TokenBudgetBatchSampler(lengths, budget, padded=padded, num_replicas=world, rank=rank)
        for rank in range(world)
    ]
    expected = len(ranks[0])
    for epoch in range(2):
        shares = []
        for sampler in ranks:
            sampler.set_epoch(epoch)
            shares.append(list(sampler))
            assert len(shares[-1]) == len(sampler) == expected
        assert all(cost(lengths, batch, padded) <= budget for batch in chain(*shares))
        seen = list(chain(*chain(*shares)))
        assert set(seen) == set(range(len(lengths)))
        # A sample repeats only if the last round has fewer samples than ranks.
        assert len(seen) == len(lengths) or all(len(share[-1]) == 1 for share in shares)


@pytest.mark.parametrize(
    ("shape", "budget", "padded", "least"),
    [
        ((120, 0.8, 1024), 4096, True, 0.95),
        ((400, 1.0, 4096), 16384, True, 0.95),
        ((80_000, 0.5, 480_000), 1_600_000, True, 0.95),
        ((120, 0.8, 1024), 4096, False, 0.99),
        ((1000, 0.6, 4096), 4096, False, 0.99),
        ((400, 0.3, 2048), 2048, False, 0.99),
        ((80_000, 0.5, 480_000), 1_600_000, False, 0.99),
    ],
)
def test_the_budget_is_used_by_batches_that_change_with_the_epoch(shape, budget, padded, least):
    lengths = log_normal(20_000, *shape)
    sampler = TokenBudgetBatchSampler(lengths, budget, padded=padded)
    first = list(sampler)
    assert sorted(chain(*first)) == list(range(len(lengths)))
    assert max(cost(lengths, batch, padded) for batch in first) <= budget
    assert lengths.sum() >= least * budget * len(first)
    longest = [lengths[batch].max() for batch in first]
    assert abs(np.corrcoef(longest, np.arange(len(first)))[0, 1]) < 0.1
    sampler.set_epoch(1)
    assert len(set(map(frozenset, first)) & set(map(frozenset, sampler))) < 0.05 * len(first)


def test_unpadded_batches_mix_long_and_short():
    lengths = log_normal(20_000, 120, 0.8, 1024)
    spreads = [np.ptp(lengths[b]) for b in TokenBudgetBatchSampler(lengths, 4096, padded=False)]
    assert np.quantile(spreads, 0.05) > 100


LENGTHS = np.arange(150) * 7 % 11
KINDS = {
    "grouped": lambda size, **ranks: LengthGroupedBatchSampler(LENGTHS, size, window=3, **ranks),
    "padded": lambda size, **ranks: TokenBudgetBatchSampler(LENGTHS, 10 * size, **ranks),
    "unpadded": lambda size, **ranks: TokenBudgetBatchSampler(
        LENGTHS, 10 * size, padded=False, **ranks
    ),
}
runs = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 8))


@quick
@given(st.sampled_from(list(KINDS)), st.lists(runs, min_size=1, max_size=4))
def test_resuming_with_other_ranks_and_sizes_loses_and_repeats_nothing(kind, runs):
    make, seen, state = KINDS[kind], [], KINDS[kind](1).state_dict()
    for world, size, steps in [*runs, (2, 4, None)]:
        ranks = [make(size, num_replicas=world, rank=rank, even=False) for rank in range(world)]
        for sampler in ranks:
            sampler.load_state_dict(state)
            batches = list(islice(sampler, steps))
            sizes = [len(b) if kind == "grouped" else LENGTHS[b].sum() / 10 for b in batches]
            assert max(sizes, default=0) <= size
            seen += chain(*batches)
        state = ranks[0].state_dict()
    assert sorted(seen) == list(range(150))
    sampler.set_epoch(1)
    fresh = make(4, num_replicas=2, rank=1, even=False)
    fresh.set_epoch(1)
    assert list(sampler) == list(fresh)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resized_epoch_resumes_exactly_and_refuses_damage(kind):
    before, after, again = KINDS[kind](2), KINDS[kind](4), KINDS[kind](4)
    list(islice(before, 7))
    after.load_state_dict(before.state_dict())
    batches = iter(after)
    next(batches)
    state = after.state_dict()
    for resizes in (None, [[2]], [[0, 1]], [[20, 999]], "ab"):
        with pytest.raises(ValueError, match="state's resizes"):
            again.load_state_dict({**state, "resizes": resizes})
    again.load_state_dict(state)
    assert list(again) == list(batches)
