"""`MixtureSampler`, and `ShardedSampler` with weights."""

from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DistributedSampler

from headrace.samplers import MixtureSampler, ShardedSampler

SIZES, WEIGHTS = [5000, 3, 0, 700, 40], np.array([0.55, 0.1, 0, 0.345, 0.005])


def parts_of(indices):
    return np.searchsorted(np.cumsum(SIZES), indices, side="right")


def epochs_of(sampler, epochs):
    indices = []
    for epoch in epochs:
        sampler.set_epoch(epoch)
        indices += sampler
    return np.array(indices)


@pytest.mark.parametrize(("world", "slack"), [(1, 3), (2, 4), (3, 4), (8, 7), (64, 7)])
def test_proportions_hold_over_any_stretch_of_any_rank(world, slack):
    sampler = MixtureSampler(SIZES, WEIGHTS, num_samples=9000 * world, num_replicas=world, rank=0)
    so_far = np.cumsum(parts_of(list(sampler))[:, None] == np.arange(5), axis=0)
    assert np.abs(so_far[300:] - so_far[:-300] - 300 * WEIGHTS).max() <= slack
    assert so_far[-1, 2] == 0


def test_a_part_repeats_nothing_until_it_is_used_up_even_across_epochs():
    indices = epochs_of(MixtureSampler(SIZES, WEIGHTS, num_samples=9001, seed=3), range(4))
    for part in (0, 1, 3, 4):
        drawn, size = indices[parts_of(indices) == part] - sum(SIZES[:part]), SIZES[part]
        passes = drawn[: len(drawn) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(size)).all()
        assert len(np.unique(passes, axis=0)) == (6 if size == 3 else len(passes))


@pytest.mark.parametrize("epoch", [0, 2**64 - 1])
def test_a_mixture_resumes_far_into_an_epoch_on_other_ranks(epoch):
    def make(world, rank, position):
        sampler = MixtureSampler(
            [10**15, 7], [1, 2], num_samples=2**62, num_replicas=world, rank=rank
        )
        sampler.load_state_dict({**sampler.state_dict(), "epoch": epoch, "position": position})
        return sampler

    whole = list(islice(make(1, 0, 2**61), 20_000))
    assert list(islice(make(3, 1, 2**61 + 11_000), 3000)) == whole[11_001::3]


def test_a_mixture_takes_a_concat_dataset_and_is_not_sharded_again_by_frameworks():
    sampler = MixtureSampler(ConcatDataset([range(4), range(6)]), torch.tensor([1, 3]))
    assert list(sampler) == list(MixtureSampler(torch.tensor([4, 6]), [0.25, 0.75]))
    assert len(sampler) == 10
    assert isinstance(sampler, DistributedSampler)


def test_ranks_share_one_weighted_draw():
    weights = np.tile([0.5, 1.5, 0, 6, 0, 0, 0, 0], 1250)
    whole = list(ShardedSampler(len(weights), weights=weights))
    for rank in range(4):
        assert list(ShardedSampler(len(weights), 4, rank, weights=weights)) == whole[rank::4]
    counts = np.bincount(whole, minlength=len(weights))
    assert np.abs(counts - weights).max() < 2
    assert not counts[weights == 0].any()
    np.testing.assert_allclose(counts.reshape(-1, 8).mean(0), weights[:8], atol=0.05)
    assert abs(np.corrcoef(whole, np.arange(len(whole)))[0, 1]) < 0.05


def test_a_light_sample_is_drawn_as_often_as_its_weight_says():
    drawn = epochs_of(ShardedSampler(3, weights=[0.1, 1.9, 1]), range(1000))
    assert np.abs(np.bincount(drawn) - [100, 1900, 1000]).max() < 40
