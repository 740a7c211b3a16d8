"""`ShardedSampler(block=n)` keeps neighbours together, on any sequence of world sizes."""

from itertools import chain, islice

import pytest
from document_streams import through_json
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.samplers import ShardedSampler


@pytest.mark.parametrize("window", [1, 3])
def test_each_run_goes_to_one_rank_and_is_read_with_few_others(window):
    shares = [list(ShardedSampler(600, 4, rank, block=5, window=window)) for rank in range(4)]
    assert sorted(chain(*shares)) == list(range(600))
    for share in shares:
        hands = [share[start : start + 5 * window] for start in range(0, 150, 5 * window)]
        assert {len({index // 5 for index in hand}) for hand in hands} == {window}
        assert any(hand != sorted(hand) for hand in hands) and hands != sorted(hands)


def test_each_epoch_has_its_own_order_and_none_without_shuffle():
    sampler = ShardedSampler(100, block=10)
    assert list(sampler) != list(sampler)
    assert list(ShardedSampler(9, 2, 1, False, block=2)) == [2, 3, 6, 7, 0]


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.integers(0, 90),
    st.integers(1, 9),
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=3),
    st.integers(1, 4),
)
def test_it_resumes_on_any_ranks_and_gives_each_sample_once(size, block, window, stops, last):
    def make(ranks, rank, state, **options):
        sampler = ShardedSampler(size, ranks, rank, block=block, window=window, **options)
        sampler.load_state_dict(state or sampler.state_dict())
        return sampler

    seen, state = [], None
    for ranks, steps in [*stops, (last, None)]:
        left = size - len(seen)
        assert {len(list(make(ranks, r, state))) for r in range(ranks)} == {-(-left // ranks)}
        assert len(list(make(ranks, 0, state, drop_last=True))) == left // ranks
        samplers = [make(ranks, rank, state, even=False) for rank in range(ranks)]
        whole = list(make(ranks, 0, state, even=False))
        seen += [index for sampler in samplers for index in islice(sampler, steps)]
        state = through_json(samplers[0].state_dict())
        assert steps is None or list(make(ranks, 0, state, even=False)) == whole[steps:]
    assert sorted(seen) == list(range(size))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"block": 0}, "block must"),
        ({"window": 2}, "pass block"),
        ({"block": 2, "weights": [1]}, "leave"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        ShardedSampler(1, **options)
