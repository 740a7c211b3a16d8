"""Reads the constructor's arguments back from a loader that somebody else has built."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset, default_collate, default_convert
from torch.utils.data.dataloader import DataLoader

from headrace._core import torch_private

# These decide which samples come, and are already built into the loader's sampler.
_FIXED = ("dataset", "shuffle", "sampler", "batch_sampler", "generator")
_FOR_ALL = (
    "dataset",
    "generator",
    "in_order",
    "num_workers",
    "pin_memory",
    "pin_memory_device",
    "worker_init_fn",
)
# Torch refuses these in a loader that has no workers.
_FOR_WORKERS = ("multiprocessing_context", "persistent_workers", "prefetch_factor", "timeout")


def arguments_of(loader: DataLoader[Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that build a loader like `loader`, with `changes` in place of its own."""
    _check(loader, changes)
    has_workers = changes.get("num_workers", loader.num_workers) != 0
    names = [*_FOR_ALL, *(_FOR_WORKERS if has_workers else ())]
    if changes.get("worker_type") == "thread" and has_workers:
        names.remove("multiprocessing_context")
    if loader.batch_size is None and loader.batch_sampler is not None:
        names.append("batch_sampler")
    else:
        names += ["batch_size", "drop_last"]
        if not isinstance(loader.dataset, IterableDataset):
            names.append("sampler")
    # The default depends on whether there are batches, which `changes` may alter.
    default = default_convert if loader.batch_sampler is None else default_collate
    if loader.collate_fn is not default:
        names.append("collate_fn")
    return {name: getattr(loader, name) for name in names} | dict(changes)


def _check(loader: object, changes: Mapping[str, Any]) -> None:
    name = type(loader).__name__
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"from_loader needs a torch DataLoader, not a {name}. If that wraps one, convert the "
            "one inside, as in `wrapper.loader = DataLoader.from_loader(wrapper.loader)`."
        )
    if method := torch_private.own_iteration(loader):
        raise TypeError(
            f"{name} has its own {method}, which from_loader would lose. To keep it, build an "
            f"instance of `class Fast({name}, headrace.DataLoader)` instead."
        )
    for keyword in _FIXED:
        if keyword in changes:
            raise TypeError(
                f"from_loader keeps the loader's samples and their order, so it takes no "
                f"{keyword}: pass that where the loader is built"
            )
