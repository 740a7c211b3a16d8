"""One test for each private name of torch in headrace._torch, so that a change there shows here."""

import pickle

import pytest
import torch
from sample_datasets import Stream, nothing_left, values
from torch.utils import _pytree, data
from torch.utils.data._utils import worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

from headrace import DataLoader, _torch


def test_default_collate_consults_the_rules(monkeypatch):
    monkeypatch.setitem(_torch.collate_rules, complex, lambda batch, collate_fn_map: sum(batch))
    assert data.default_collate([1j, 2j]) == 3j


def test_the_stock_tensor_rule_is_the_one_in_use():
    assert _torch.collate_rules[torch.Tensor] is _torch.stock_tensor_rule
    assert _torch.stock_tensor_rule([torch.ones(2)] * 3, collate_fn_map=None).shape == (3, 2)


def test_collating_by_other_rules():
    rules = {int: lambda batch, collate_fn_map: sum(batch)}
    assert _torch.collate_by_rules([{"a": 1}, {"a": 2}], collate_fn_map=rules) == {"a": 3}


def test_pin_walks_a_batch():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert _torch.pin({"a": [Pinnable(), 1]}) == {"a": ["pinned", 1]}


def test_published_worker_info_is_seen(monkeypatch):
    monkeypatch.setattr(worker, "_worker_info", None)
    _torch.publish_worker_info(1, 2, 3, "dataset")
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.seed, info.dataset) == (1, 2, 3, "dataset")


def test_flattening_can_be_refused():
    class Opaque:
        pass

    _torch.on_flatten(Opaque, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        _pytree.tree_flatten([Opaque()])


def test_is_profiling():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert _torch.is_profiling()
    assert not _torch.is_profiling()


def test_index_sampler():
    batched, single = data.DataLoader(range(3)), data.DataLoader(range(3), batch_size=None)
    assert _torch.index_sampler(batched) is batched.batch_sampler
    assert _torch.index_sampler(single) is single.sampler


def test_reported_length():
    class Sized(Stream):
        def __len__(self):
            return 6

    loader = data.DataLoader(Sized(list), batch_size=2)
    assert _torch.reported_length(loader) is None
    assert (len(loader), _torch.reported_length(loader)) == (3, 6)


def test_the_persistent_iterator_hangs_off_the_loader_alone():
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True)
    with nothing_left() as started:
        iter(loader)
        assert started()
        _torch.drop_persistent_iterator(loader)


def test_torch_asks_for_our_iterator_and_it_is_one_of_torchs():
    batches = iter(DataLoader(range(3)))
    assert isinstance(batches, _torch.IteratorBase) and isinstance(batches, _BaseDataLoaderIter)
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
