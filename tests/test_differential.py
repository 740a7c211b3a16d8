"""Torch's loader and ours, with the same seeds: the same batches and the same generator states."""

import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_datasets import Noisy, NoisyInBulk, NoisyStream, draws, seed_all
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import headrace
from support import assert_same


class EagerSampler:
    """Draws when `iter()` is called and again at every pull, so that any other timing shows."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        order = torch.randperm(self.length).tolist()
        return ((index + random.randrange(2)) % self.length for index in order)


SAMPLERS = {
    "sequential": lambda n, generator: {},
    "shuffle": lambda n, generator: {"shuffle": True},
    "eager": lambda n, generator: {"sampler": EagerSampler(n)},
    "weighted": lambda n, generator: {
        "sampler": data.WeightedRandomSampler(range(1, n + 1), n + 2, generator=generator)
    },
    "distributed": lambda n, generator: {"sampler": data.DistributedSampler(range(n), 2, 1)},
}


def reseed(worker):
    np.random.seed(torch.initial_seed() % 2**32)
    random.seed(worker)


def transcript(kind, configure, stops):
    """All that a training loop sees. Epoch `k` breaks after `stops[k]` batches."""
    seed_all(7)
    generator = torch.Generator().manual_seed(8)
    loader = kind(**configure(generator))
    seen = []
    for stop in stops:
        batches = iter(loader)
        seen.append((draws(), generator.get_state()))
        seen += [
            (batch, draws(), generator.get_state()) for batch in itertools.islice(batches, stop)
        ]
    return [*seen, torch.get_rng_state(), generator.get_state(), draws()]


def assert_alike(configure, stops=(None, 1, None)):
    assert_same(
        transcript(headrace.DataLoader, configure, stops),
        transcript(data.DataLoader, configure, stops),
    )


@st.composite
def common_options(draw):
    options = {
        "num_workers": draw(st.integers(0, 3)),
        "batch_size": draw(st.sampled_from([3, None, 1, 4])),
        "worker_init_fn": draw(st.sampled_from([None, reseed])),
    }
    if options["batch_size"]:
        options["drop_last"] = draw(st.booleans())
    if options["num_workers"]:
        options["persistent_workers"] = draw(st.booleans())
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
    return options


STOPS = st.tuples(st.sampled_from([None, 0, 1, 2]), st.none())


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    common_options(),
    st.sampled_from([Noisy, NoisyInBulk]),
    st.sampled_from([13, 12, 1, 30]),
    st.sampled_from(list(SAMPLERS)),
    st.booleans(),
    STOPS,
)
def test_map_style(options, dataset, length, sampler, own_generator, stops):
    def configure(generator):
        generator = generator if own_generator else None
        order = SAMPLERS[sampler](length, generator)
        return {"dataset": dataset(length), "generator": generator, **order, **options}

    assert_alike(configure, stops)


@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(common_options(), st.permutations([0, 5, 12]), st.booleans(), STOPS)
def test_iterable(options, lengths, own_generator, stops):
    if options.get("persistent_workers") and stops[0] is not None:
        # Once a stream has ended, what torch sends ahead depends on when it hears of that.
        lengths = [length + 24 for length in lengths]

    def configure(generator):
        generator = generator if own_generator else None
        return {"dataset": NoisyStream(lengths), "generator": generator, **options}

    assert_alike(configure, stops)


WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_batch_samplers(workers):
    class Ragged:
        def __iter__(self):
            return map(tuple, np.split(np.random.permutation(20), [1, 4, 6, 11, 12, 15]))

    assert_alike(lambda _: {"dataset": NoisyInBulk(20), "batch_sampler": Ragged(), **workers})


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_iter_datapipes_are_shuffled_and_sharded_alike(workers):
    def configure(_):
        pipe = IterableWrapper(range(20)).shuffle(buffer_size=5).sharding_filter()
        return {"dataset": pipe, "batch_size": 3, "shuffle": True, **workers}

    assert_alike(configure)


def test_map_datapipes():
    pipe = SequenceWrapper(range(9))
    assert_alike(lambda _: {"dataset": pipe, "shuffle": True, "num_workers": 1}, [None])


@pytest.mark.parametrize("workers", [0, 2])
def test_subsets_and_concatenations(workers):
    def configure(_):
        dataset = data.Subset(data.Subset(Noisy(6) + Noisy(5), range(1, 11)), [9, 0, 4, -2, 5])
        return {"dataset": dataset, "batch_size": 2, "num_workers": workers}

    assert_alike(configure, [None])


def test_chained_streams():
    chain = NoisyStream([3, 1]) + NoisyStream([2, 4])
    assert_alike(lambda _: {"dataset": chain, "batch_size": 2, "num_workers": 2}, [None])


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_other_start_methods_give_the_batches_of_a_fork(method):
    def configure(**extra):
        options = {"batch_size": 2, "num_workers": 1, "persistent_workers": True, **extra}
        return lambda _: {"dataset": Noisy(9), "shuffle": True, **options}

    stops = [1, None]
    assert_same(
        transcript(headrace.DataLoader, configure(multiprocessing_context=method), stops),
        transcript(data.DataLoader, configure(multiprocessing_context="fork"), stops),
    )
