"""The kinds of dataset that need more than `dataset[index]`."""

import inspect
from typing import Any, NoReturn

import torch
from torch.utils.data import ConcatDataset, IterableDataset, IterDataPipe, MapDataPipe, Subset
from torch.utils.data.graph_settings import apply_random_seed, apply_sharding

from headrace._core.scoped import as_own_call


class AsyncStream(IterableDataset[Any]):
    """Makes torch's constructor take an object that has only `__aiter__` for a stream."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __iter__(self) -> NoReturn:
        raise TypeError("an async stream can be read only by a headrace loader")

    def __aiter__(self) -> Any:
        return aiter(self.source)

    def __len__(self) -> int:
        return len(self.source)


def as_dataset(dataset: Any) -> Any:
    if hasattr(type(dataset), "__aiter__") and not (
        isinstance(dataset, IterableDataset) or hasattr(dataset, "__getitem__")
    ):
        return AsyncStream(dataset)
    return dataset


def is_async(dataset: Any) -> bool:
    if isinstance(dataset, IterableDataset):
        return hasattr(type(dataset), "__aiter__")
    if inspect.iscoroutinefunction(getattr(dataset, "__getitem__", None)):
        return True
    if isinstance(dataset, Subset):
        return is_async(dataset.dataset)
    return isinstance(dataset, ConcatDataset) and any(map(is_async, dataset.datasets))


def fetches_batches(dataset: Any) -> bool:
    """Whether the dataset has a `__getitems__` that does more than loop over the indices."""
    if type(dataset) is Subset:
        return fetches_batches(dataset.dataset)
    return bool(getattr(dataset, "__getitems__", None))


def with_set_epoch(dataset: Any) -> list[Any]:
    """The dataset if it has `set_epoch`, or else those inside torch's wrappers that do."""
    if hasattr(dataset, "set_epoch"):
        return [dataset]
    if isinstance(dataset, Subset):
        return with_set_epoch(dataset.dataset)
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else ()
    return [found for part in parts for found in with_set_epoch(part)]


def enter_epoch(dataset: Any, epoch: int | None) -> None:
    for part in with_set_epoch(dataset) if epoch is not None else ():
        as_own_call(part.set_epoch, epoch)


def shard_pipe(dataset: Any, count: int, number: int) -> None:
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        apply_sharding(dataset, count, number)


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        apply_random_seed(dataset, torch.Generator().manual_seed(seed))
