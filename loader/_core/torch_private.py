"""Every private name of torch that headrace relies on. Each has a test of its own."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.utils.data._utils import collate, pin_memory, worker
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

T_co = TypeVar("T_co", covariant=True)
Subclass = TypeVar("Subclass", bound=torch.Tensor)
_CPU = torch.device("cpu")
Function = TypeVar("Function", bound=Callable[..., Any])

collate_rules: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
stock_tensor_rule: Callable[..., Any] = collate.collate_tensor_fn
stock_array_rule: Callable[..., Any] = collate.collate_numpy_array_fn
stock_scalar_rule: Callable[..., Any] = collate.collate_numpy_scalar_fn
collate_by_rules: Callable[..., Any] = collate.collate
collation = collate
pin: Callable[[Any], Any] = pin_memory.pin_memory


def publish_worker_info(worker_id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer in this process."""
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=num_workers, seed=seed, dataset=dataset
    )


def tensor_without_storage(
    kind: type[Subclass], shape: Sequence[int], dtype: torch.dtype
) -> Subclass:
    """An instance of a tensor subclass that has a shape and a type, and takes no memory.

    Its `__torch_dispatch__` is called whenever compiled code asks for its device.
    """
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, shape, dtype=dtype, device=_CPU, dispatch_device=True
    )
    # Compiled code that takes the memory without asking for that raises, where it would crash.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def lend_storage(lender: torch.Tensor, borrower: torch.Tensor) -> None:
    """Give a tensor without storage the memory and strides of another, unseen by its subclass."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        borrower.set_(lender)  # type: ignore[call-overload]


# Inside this, a tensor subclass's `__torch_function__` is not asked.
plain_tensor_functions: Callable[[], AbstractContextManager[object]] = (
    torch._C.DisableTorchFunctionSubclass
)


def default_store() -> Any:
    """The key-value store of the process group. Unlike a collective, it waits for no other rank."""
    return torch.distributed.distributed_c10d._get_default_store()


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
    """Make the next `iter(loader)` build a new iterator, where it would rewind the last one."""
    loader._iterator = None


class IteratorBase(_BaseDataLoaderIter):
    """What torch's `DataLoader.__iter__` and the frameworks expect of an iterator."""

    def __init__(self) -> None:
        """Leaves out torch's constructor, which sets up torch's engine."""

    @property
    def is_reusable(self) -> bool:
        """Whether its workers can serve another epoch."""
        raise NotImplementedError

    def rewind(self, reported_length: int | None) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        _uncompiled(self.rewind)(reported_length(loader))

    def _shutdown_workers(self) -> None:
        self.close()


class LoaderBase(DataLoader[T_co]):
    """Torch's loader with another engine. Torch still keeps and rewinds a persistent iterator."""

    def _new_iterator(self) -> IteratorBase:
        raise NotImplementedError

    def __iter__(self) -> _BaseDataLoaderIter:
        if isinstance(kept := self._iterator, IteratorBase) and not kept.is_reusable:
            kept.close()
            drop_persistent_iterator(self)
        return super().__iter__()

    def _get_iterator(self) -> _BaseDataLoaderIter:
        return _uncompiled(self._new_iterator)()


def own_iteration(loader: DataLoader[Any]) -> str | None:
    """The name of a method by which a subclass changes what its loader yields, if there is one."""
    for name in ("__iter__", "__len__", "_get_iterator", "_index_sampler"):
        owner = next(base for base in type(loader).__mro__ if name in vars(base))
        if owner is not DataLoader and not owner.__module__.startswith("headrace."):
            return name
    return None


def _uncompiled(function: Function) -> Function:
    """Keep `torch.compile` from tracing `function`, and the workers that it forks."""
    return torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
