"""A fast path for `TensorDataset`: one gather for each field, in place of a loop over rows."""

import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from headrace._config import Config
from headrace._core import seeds, torch_private
from headrace._engine.fetch.stacking import stacks_as_torch_does
from headrace.collate._memory import Allocator, is_dense


def is_table(config: Config) -> bool:
    dataset = config.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return (
        type(dataset) is TensorDataset
        and config.batched
        and config.collate_fn is default_collate
        and config.transform is None
        and config.decoder is None
        and stacks_as_torch_does()
        and not any(issubclass(tuple, kind) for kind in torch_private.collate_rules)
    )


def gather(dataset: Any, indices: Any, allocate: Allocator | None) -> list[torch.Tensor] | None:
    """The collated rows, or None for what only the general path handles, errors included."""
    try:
        while type(dataset) is Subset:
            subset, dataset = dataset.indices, dataset.dataset
            indices = [subset[index] for index in as_list(indices)]
        rows = _as_rows(indices)
        if rows is None or not all(map(_is_plain, dataset.tensors)):
            return None
        try:
            return [_select(tensor, rows, allocate) for tensor in dataset.tensors]
        except IndexError:
            return [
                _select(tensor, rows.where(rows >= 0, rows + len(tensor)), allocate)
                for tensor in dataset.tensors
            ]
    except Exception:
        return None


def as_list(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices


def slice_batches(sampler: Iterable[Any]) -> Iterable[Any]:
    """The same batches as arrays, and the same draws at the same pulls, for the stock samplers."""
    if type(sampler) is not BatchSampler:
        return sampler
    order = sampler.sampler
    if type(order) is SequentialSampler or (
        type(order) is RandomSampler
        and not order.replacement
        and order.num_samples == len(order.data_source)
    ):
        return _slices(sampler, order)
    return sampler


def _slices(
    batches: BatchSampler, order: SequentialSampler | RandomSampler
) -> Iterator[NDArray[np.int64]]:
    count, size, drop_last = len(order.data_source), batches.batch_size, batches.drop_last
    rows = None
    if isinstance(order, RandomSampler):
        generator = order.generator or torch.Generator().manual_seed(seeds.draw(None))
        rows = torch.randperm(count, generator=generator).numpy(force=True)
    start = 0
    # Without `drop_last`, torch follows a `batch_size` that changes in mid-epoch.
    while (end := start + (size if drop_last else batches.batch_size)) <= count:
        yield np.arange(start, end, dtype=np.int64) if rows is None else rows[start:end]
        start = end
    if isinstance(order, RandomSampler) and order.generator is not None:
        torch.randperm(count, generator=generator)  # torch draws and discards one when it runs out
    if start < count and not drop_last:
        yield np.arange(start, count, dtype=np.int64) if rows is None else rows[start:]


def _as_rows(indices: Any) -> torch.Tensor | None:
    if isinstance(indices, np.ndarray):
        usable = indices.dtype == np.int64 and indices.ndim == 1 and indices.flags.carray
        return torch.from_numpy(indices) if usable and len(indices) else None
    # Other types, bool among them, index a tensor in other ways.
    if type(indices) is list and set(map(type, indices)) == {int}:
        return torch.frombuffer(array.array("q", indices), dtype=torch.int64)
    return None


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and is_dense(tensor)
        and not tensor.requires_grad
        and tensor.is_contiguous()
    )


def _select(tensor: torch.Tensor, rows: torch.Tensor, allocate: Allocator | None) -> torch.Tensor:
    if allocate is None:
        return tensor.index_select(0, rows)
    out = allocate((len(rows), *tensor.shape[1:]), tensor.dtype)
    return torch.index_select(tensor, 0, rows, out=out)
