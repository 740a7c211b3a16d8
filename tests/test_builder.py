"""The builder, and the checks on options."""

import asyncio
import inspect

import pytest
import torch
from sample_datasets import Stream, values

from headrace import DataLoader, StatefulDataLoader

builder = DataLoader.builder(range(5))


async def awaited(index, sample):
    return sample


class Remote:
    def __len__(self):
        return 1

    async def __getitem__(self, index):
        return index


def test_defaults():
    loader = builder.build()
    assert type(loader) is DataLoader
    assert (loader.batch_size, loader.drop_last, loader.num_workers) == (1, False, 0)
    assert (loader.prefetch_depth, loader.device_prefetch_depth) == (2, 2)
    assert (loader.item_concurrency, loader.pin_memory) == (1, False)
    assert builder.num_workers(1).build().persistent_workers


def test_there_is_a_method_for_every_option_that_works():
    options = set(inspect.signature(DataLoader).parameters)
    missing = {name for name in options if not hasattr(builder, name)}
    assert missing == {"dataset", "pin_memory_device", "unknown"}


@pytest.mark.parametrize(
    ("name", "value"),
    list(
        {
            "batch_size": 3,
            "sampler": [1],
            "batch_sampler": [[1]],
            "generator": torch.Generator(),
            "collate_fn": list,
            "transform": max,
            "worker_type": "thread",
            "worker_init_fn": print,
            "multiprocessing_context": torch.multiprocessing.get_context("spawn"),
            "persistent_workers": False,
            "item_concurrency": 4,
            "prefetch_depth": 7,
            "prefetch_factor": 3,
            "device_prefetch_depth": 5,
            "pin_memory": True,
            "drop_last": True,
            "device": "meta",
            "in_order": False,
            "timeout": 2.5,
            "on_error": "skip",
            "max_errors": 0,
        }.items()
    ),
)
def test_a_method_sets_its_attribute(name, value):
    loader = getattr(builder.num_workers(1), name)(value).build()
    assert getattr(loader, name) == value


def test_it_is_immutable_and_a_second_call_replaces_the_first():
    pairs = builder.batch_size(2)
    assert values(pairs.batch_size(4).drop_last().build()) == [[0, 1, 2, 3]]
    assert values(pairs.shuffle().shuffle(False).build()) == [[0, 1], [2, 3], [4]]
    assert list(pairs.batch_size(None).build()) == list(range(5))
    assert type(pairs.shuffle().build().sampler) is torch.utils.data.RandomSampler


def test_prefetch_factor_replaces_the_default_depth():
    assert builder.num_workers(1).prefetch_factor(3).build().prefetch_depth is None


def test_it_builds_subclasses():
    class Mine(DataLoader):
        pass

    assert type(Mine.builder(range(2)).build()) is Mine
    assert type(builder.stateful(seed=1).batch_size(2).build()) is StatefulDataLoader


COUNTS = ["prefetch_depth", "device_prefetch_depth", "item_concurrency"]
BAD_OWN = [
    *((name, value) for name in COUNTS for value in (0, -1, 1.5, True)),
    ("max_errors", -1),
    ("worker_type", "fibre"),
    ("on_error", "ignore"),
    ("device", "gpu"),
    ("decode", "yes"),
    ("event_loop", 1),
    ("transform", 1),
    ("transform", lambda sample: sample),
    ("transform", awaited),
]
BAD_TORCHS = [
    ("batch_size", 0),
    ("batch_size", -1),
    ("num_workers", -1),
    ("prefetch_factor", 0),
    ("timeout", -1),
    ("shuffle", "no"),
    ("sampler", 1),
    ("generator", 1),
    ("collate_fn", 1),
    ("multiprocessing_context", 1),
]


@pytest.mark.parametrize(("name", "value"), BAD_OWN + BAD_TORCHS)
def test_a_bad_value_raises_at_its_call(name, value):
    with pytest.raises(ValueError, match=name):
        getattr(builder, name)(value)


@pytest.mark.parametrize(("name", "value"), BAD_OWN)
def test_the_constructor_checks_the_same(name, value):
    with pytest.raises(ValueError, match=name):
        DataLoader(range(5), **{name: value})


def test_a_torchvision_transform_is_pointed_to_decode():
    from torchvision import transforms

    with pytest.raises(ValueError, match="decode="):
        builder.transform(transforms.ToTensor())


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="did you mean 'num_workers'"):
        DataLoader(range(5), num_worker=2)
    with pytest.raises(AttributeError, match="did you mean 'prefetch_depth'"):
        builder.prefetch_dept(2)
    with pytest.raises(TypeError, match=r"The options are .*item_concurrency"):
        DataLoader(range(5), zzz=2)
    with pytest.raises(TypeError, match="StatefulDataLoader"):
        DataLoader(range(5), seed=2)


def test_pairs_that_cannot_work_are_refused_with_a_way_out():
    loop, threads = asyncio.new_event_loop(), {"worker_type": "thread", "num_workers": 2}
    loop.close()
    with pytest.raises(ValueError, match="worker_type='thread'"):
        DataLoader(Remote(), event_loop=loop, num_workers=1)
    with pytest.raises(ValueError, match="async def __getitem__"):
        DataLoader(range(5), event_loop=loop)
    with pytest.raises(ValueError, match="no multiprocessing_context"):
        DataLoader(range(5), multiprocessing_context="spawn", **threads)
    with pytest.raises(ValueError, match="num_workers=1"):
        DataLoader(Stream(list), **threads)


def test_a_second_call_of_stateful_replaces_the_first():
    builder = DataLoader.builder(range(4)).stateful(seed=3, snapshot_every_n_steps=7)
    loader = builder.stateful().build()
    assert (loader.seed, loader.snapshot_every_n_steps) == (None, 1)
