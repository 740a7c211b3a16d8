"""The `TensorDataset` gather and the sliced samplers give what the general path gives."""

import itertools
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from headrace import DataLoader
from headrace._core import torch_private
from support import assert_same


class General(data.TensorDataset):
    """A subclass never takes the fast path."""


def columns(length, width=3):
    rows = torch.arange(length)
    return rows, rows[:, None].expand(-1, width).to(torch.bfloat16).contiguous(), rows > 2


def transcript(kind, dataset, own_generator, stop, **options):
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1)
    loader = kind(dataset, generator=generator if own_generator else None, **options)
    seen = []
    for epoch_stop in (stop, None):
        for batch in itertools.islice(loader, epoch_stop):
            seen.append((batch, torch.rand(1), torch.rand(1, generator=generator)))
        seen.append((torch.get_rng_state(), generator.get_state()))
    return seen


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    st.sampled_from([12, 13, 1, 30]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 1, 3]),
    st.fixed_dictionaries(
        {
            "batch_size": st.sampled_from([4, 1, 13, 50]),
            "shuffle": st.sampled_from([True, True, False]),
            "drop_last": st.booleans(),
            "num_workers": st.sampled_from([0, 0, 0, 0, 1]),
        }
    ),
)
def test_the_same_batches_and_generator_states(length, subset, own_generator, stop, options):
    def run(kind, table):
        dataset = table(*columns(length))
        if subset:
            dataset = data.Subset(dataset, range(-1, -length - 1, -1))
        return transcript(kind, dataset, own_generator, stop, **options)

    fast = run(DataLoader, data.TensorDataset)
    assert_same(fast, run(DataLoader, General))
    assert_same(fast, run(data.DataLoader, data.TensorDataset))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_fast_path_reads_no_single_row(monkeypatch, workers):
    dataset = data.TensorDataset(*columns(9, width=5_000))  # enough for a shared buffer
    options = {"batch_size": 4, "shuffle": True, "num_workers": workers}
    expected = transcript(data.DataLoader, dataset, False, 1, **options)
    monkeypatch.setattr(data.TensorDataset, "__getitem__", None)
    assert_same(transcript(DataLoader, dataset, False, 1, **options), expected)
    (batch,) = DataLoader(dataset, batch_sampler=[[-1, 0]], num_workers=workers)
    assert batch[0].tolist() == [8, 0]


@pytest.mark.parametrize(
    "indices",
    [
        [-1, 0, -6],
        (1, 2),
        [True, True],
        [np.int64(1), 2],
        [[0, 1], [2, 3]],
        np.array([5, -2]),
        np.array([3, 1], np.int32),
        np.arange(6)[::-2],
        torch.tensor([4, 4]),
    ],
    ids=repr,
)
def test_unusual_indices(indices):
    dataset = data.TensorDataset(*columns(6))
    assert_same(*(list(k(dataset, batch_sampler=[indices])) for k in (DataLoader, data.DataLoader)))


@pytest.mark.parametrize("index", [6, -7, 2**70])
@pytest.mark.parametrize("column", [torch.ones(6), torch.ones(6, 2), torch.ones(6, 0)])
def test_an_index_out_of_range_raises_torchs_error(index, column):
    errors = []
    for kind in (DataLoader, data.DataLoader):
        with pytest.raises((IndexError, ValueError, RuntimeError)) as caught:
            list(kind(data.TensorDataset(column), batch_sampler=[[0, index]]))
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "column",
    [
        torch.arange(12.0).view(3, 4).t(),
        torch.ones(4, 2, requires_grad=True),
        torch.ones(4, 0),
        torch.ones(4, 2, dtype=torch.uint16),
        torch.full((4,), 1 + 2j).conj(),
        torch.ones(4, 2, 3, 2, 2).contiguous(memory_format=torch.channels_last_3d),
    ],
    ids=["transposed", "gradient", "empty", "uint16", "conjugate", "channels last"],
)
def test_unusual_columns(column):
    dataset = data.TensorDataset(column)
    (ours,), (theirs,) = (next(iter(kind(dataset, 3))) for kind in (DataLoader, data.DataLoader))
    assert_same(ours, theirs)
    assert (ours.stride(), ours.requires_grad) == (theirs.stride(), theirs.requires_grad)


def test_a_batch_is_no_view_of_the_table():
    column = torch.zeros(4)
    next(iter(DataLoader(data.TensorDataset(column), 2)))[0].add_(1)
    assert not column.any()


@pytest.mark.parametrize("kind", [tuple, Sequence, torch.Tensor])
def test_an_extended_collate_map_is_heeded(monkeypatch, kind):
    monkeypatch.setitem(torch_private.collate_rules, kind, lambda batch, **_: len(batch))
    dataset = data.TensorDataset(torch.ones(3))
    assert_same(list(DataLoader(dataset, 2)), list(data.DataLoader(dataset, 2)))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_size_that_grows_in_mid_epoch(drop_last):
    def run(kind):
        loader = kind(data.TensorDataset(*columns(21)), 2, drop_last=drop_last)
        for batch in loader:
            loader.batch_sampler.batch_size += 2
            yield batch

    assert_same(list(run(DataLoader)), list(run(data.DataLoader)))
