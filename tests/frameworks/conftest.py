"""Frameworks patch classes and set variables, in a process that other tests share."""

import gc
import itertools
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(autouse=True)
def isolated():
    with mock.patch.dict(os.environ, OFFLINE):
        yield


@pytest.fixture(autouse=True, scope="module")
def collected():
    yield
    gc.collect()  # trainers are full of cycles, which may hold batches


@pytest.fixture
def accelerate(monkeypatch):
    """The package, put back afterwards as `enable_accelerate` found it."""
    import accelerate
    from accelerate import accelerator, data_loader, state

    for owner, name in [
        (data_loader, "DataLoader"),
        (data_loader, "_PYTORCH_DATALOADER_KWARGS"),
        (data_loader.DataLoaderAdapter, "__init__"),
        *itertools.product(
            [data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher],
            ["__iter__", "set_epoch"],
        ),
        (accelerator, "save_accelerator_state"),
        (accelerator, "load_accelerator_state"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    yield accelerate
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


class Noisy:
    """Yields (index, features), with an augmentation from each global generator."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, index / 24 + torch.rand(3) + np.random.rand() + random.random()


@pytest.fixture
def noisy():
    return Noisy()


@pytest.fixture
def second_of_two():
    """Makes a Lightning strategy that shards as rank 1 of 2 does, without a process group."""
    from lightning.pytorch.strategies import ParallelStrategy, SingleDeviceStrategy

    class Sharding(SingleDeviceStrategy, ParallelStrategy):
        is_distributed = True
        distributed_sampler_kwargs = property(lambda _: {"num_replicas": 2, "rank": 1})
        global_rank = local_rank = 0
        world_size = 1

    return Sharding
