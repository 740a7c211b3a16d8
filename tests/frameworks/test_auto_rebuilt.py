"""Frameworks read `num_workers` as a number, and the loader that they rebuild is still "auto"."""

import pytest
import torch
from long_run_datasets import StreamWithState

import headrace
from headrace import StatefulDataLoader
from headrace._core import machine
from support import assert_same


@pytest.mark.filterwarnings("ignore:::lightning")
def test_fabric_keeps_auto(second_of_two):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu")
    fabric._requires_distributed_sampler = lambda loader: True
    fabric.strategy.distributed_sampler_kwargs = second_of_two().distributed_sampler_kwargs
    given = StatefulDataLoader(range(8), 2, seed=0, num_workers="auto")
    prepared = fabric.setup_dataloaders(given)
    assert torch.cat(list(prepared)).tolist() == [1, 3, 5, 7]
    assert '"auto" chose' in prepared._dataloader.explain()


def test_accelerate_keeps_auto_and_a_streams_saved_count(accelerate, monkeypatch):
    def make(cores):
        monkeypatch.setattr(machine, "usable_cores", lambda: cores)
        return StatefulDataLoader(StreamWithState(), 2, seed=0, num_workers="auto")

    headrace.enable_accelerate()
    with make(cores=2) as first:
        next(batches := iter(first))
        state, rest = first.state_dict(), list(batches)
    resumed = make(cores=1)
    resumed.load_state_dict(state)
    configuration = accelerate.DataLoaderConfiguration(dispatch_batches=False)
    prepared = accelerate.Accelerator(cpu=True, dataloader_config=configuration).prepare(resumed)
    assert '"auto" chose 2' in prepared.base_dataloader.explain()
    assert_same(list(prepared), rest)
