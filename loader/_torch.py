"""Every private name of torch that headrace relies on. tests/test_torch_private.py covers each."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.utils import _pytree
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate, pin_memory, worker
from torch.utils.data.dataloader import _BaseDataLoaderIter

T_co = TypeVar("T_co", covariant=True)
Function = TypeVar("Function", bound=Callable[..., Any])

collate_rules: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
stock_tensor_rule: Callable[..., Any] = collate.collate_tensor_fn
collate_by_rules: Callable[..., Any] = collate.collate
pin: Callable[[Any], Any] = pin_memory.pin_memory


def publish_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer in this process."""
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
    )


def on_flatten(kind: type, refuse: Callable[..., Any]) -> None:
    """Call `refuse` when a v2 transform meets a `kind`, which it would pass through in silence."""
    _pytree.register_pytree_node(kind, refuse, refuse)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    """The batch sampler, or the sampler when batching is off."""
    sampler: Iterable[Any] = loader._index_sampler
    return sampler


def reported_length(loader: DataLoader[Any]) -> int | None:
    """What an iterable dataset last answered to `len(loader)`."""
    length: int | None = loader._IterableDataset_len_called
    return length


def drop_persistent_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


class IteratorBase(_BaseDataLoaderIter):
    """What torch's `DataLoader.__iter__` and the frameworks expect of an iterator."""

    def __init__(self) -> None:
        """Leaves out torch's constructor, which sets up torch's engine."""

    def rewind(self, loader: Any) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        _uncompiled(self.rewind)(loader)

    def _shutdown_workers(self) -> None:
        self.close()


class LoaderBase(DataLoader[T_co]):
    """Torch's loader with another engine. Torch still keeps and rewinds a persistent iterator."""

    def _new_iterator(self) -> IteratorBase:
        raise NotImplementedError

    def _get_iterator(self) -> _BaseDataLoaderIter:
        return _uncompiled(self._new_iterator)()


def _uncompiled(function: Function) -> Function:
    """`torch.compile` follows a loop into the loader, and even into the workers that it forks."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
