"""One test for each private name of torch that we use, so that a change there shows here."""

import pickle

import numpy as np
import pytest
import torch
from sample_datasets import Stream, nothing_left, values
from torch.utils import data
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

from headrace import DataLoader
from headrace._core import torch_private


def test_default_collate_consults_the_rules(monkeypatch):
    monkeypatch.setitem(
        torch_private.collate_rules, complex, lambda batch, collate_fn_map: sum(batch)
    )
    assert data.default_collate([1j, 2j]) == 3j


def test_the_stock_tensor_rule_is_the_one_in_use():
    assert torch_private.collate_rules[torch.Tensor] is torch_private.stock_tensor_rule
    assert torch_private.stock_tensor_rule([torch.ones(2)] * 3, collate_fn_map=None).shape == (3, 2)


def test_the_stock_numpy_rules_are_the_ones_in_use():
    assert torch_private.collate_rules[np.ndarray] is torch_private.stock_array_rule
    assert torch_private.stock_scalar_rule in torch_private.collate_rules.values()
    assert torch_private.stock_scalar_rule([np.int8(1)], collate_fn_map=None).dtype is torch.int8


def test_collating_by_other_rules():
    rules = {int: lambda batch, collate_fn_map: sum(batch)}
    assert torch_private.collate_by_rules([{"a": 1}, {"a": 2}], collate_fn_map=rules) == {"a": 3}


def test_a_subclass_that_makes_its_own_iterator_is_found():
    class Own(data.DataLoader):
        def _get_iterator(self):
            return iter("own")

    assert list(Own([])) == list("own")
    assert torch_private.own_iteration(Own([])) == "_get_iterator"
    assert torch_private.own_iteration(data.DataLoader([])) is None


def test_pin_walks_a_batch():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert torch_private.pin({"a": [Pinnable(), 1]}) == {"a": ["pinned", 1]}


def test_published_worker_info_is_seen(monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", None)
    torch_private.publish_worker_info(1, 2, 3, "dataset")
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "dataset")


def test_a_tensor_without_storage_has_a_shape_and_hides_nothing_from_plain_functions():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments):
            return "asked"

        __torch_dispatch__ = __torch_function__

    tensor = torch_private.tensor_without_storage(Hollow, (2**20, 2**20), torch.float64)
    assert tensor.shape == "asked"
    with torch_private.plain_tensor_functions():
        assert (tensor.shape, tensor.dtype) == ((2**20, 2**20), torch.float64)


def test_is_profiling():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_index_sampler():
    batched, single = data.DataLoader(range(3)), data.DataLoader(range(3), batch_size=None)
    assert torch_private.index_sampler(batched) is batched.batch_sampler
    assert torch_private.index_sampler(single) is single.sampler


def test_reported_length():
    class Sized(Stream):
        def __len__(self):
            return 6

    loader = data.DataLoader(Sized(list), batch_size=2)
    assert torch_private.reported_length(loader) is None
    assert (len(loader), torch_private.reported_length(loader)) == (3, 6)


def test_the_persistent_iterator_hangs_off_the_loader_alone():
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    with nothing_left() as started:
        iter(loader)
        assert started()
        torch_private.drop_persistent_iterator(loader)


def test_torch_asks_for_our_iterator_and_it_is_one_of_torchs():
    batches = iter(DataLoader(range(3)))
    assert isinstance(batches, torch_private.IteratorBase) and isinstance(
        batches, _BaseDataLoaderIter
    )
    assert iter(batches) is batches
    with pytest.raises(NotImplementedError):
        pickle.dumps(batches)


def test_torch_rewinds_a_persistent_iterator_through_reset():
    with DataLoader(range(2), num_workers=1, persistent_workers=True) as loader:
        next(batches := iter(loader))
        assert iter(loader) is batches
        assert values(batches) == [[0], [1]]


def test_shutdown_workers_has_torchs_name():
    assert hasattr(data.dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers")
    with nothing_left():
        batches = iter(DataLoader(range(3), num_workers=1))
        batches._shutdown_workers()
