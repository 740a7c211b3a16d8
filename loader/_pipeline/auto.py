"""`num_workers="auto"`: the number that stands for it, and the choice of a fixed count."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset
from torch.utils.data.dataloader import DataLoader

from headrace._core import machine
from headrace._core.options import Options
from headrace._fetch.config import WorkerConfig

# More than this seldom helps one rank, and a fixed count has no way to find out.
_MOST_FIXED = 16
_BYTES_FOR_A_WORKER = 2**30


class AutoCount(int):
    """`loader.num_workers` under "auto". Given to a loader, it means "auto" again.

    So a framework reads a number, and a loader that it rebuilds from that number still adapts.
    """

    reason: str
    # Whether batches have depended on it, so that it must not be chosen again.
    is_final: bool

    def __new__(cls, count: int, reason: str = "", is_final: bool = False) -> "AutoCount":
        number = super().__new__(cls, count)
        number.reason, number.is_final = reason, is_final
        return number


def as_count(num_workers: int | str) -> int:
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be an integer or "auto", not {num_workers!r}')
    return AutoCount(1)


def fixed_count(dataset: object, options: Options, is_final: bool) -> AutoCount:
    """This goes by limits and never by load, so that equal jobs get equal batches."""
    cores = machine.usable_cores()
    bounds = {
        f"one for each of this rank's {cores} cores": cores,
        "the most that is chosen without measuring": _MOST_FIXED,
        "one for each GiB of this rank's memory": machine.usable_memory().limit
        / _BYTES_FOR_A_WORKER,
    }
    if options.worker_type == "thread" and isinstance(dataset, IterableDataset):
        bounds = {"threads cannot split a stream": 1}
    reason = min(bounds, key=bounds.__getitem__)
    count = max(1, int(bounds[reason]))
    return AutoCount(count, f"{reason}; fixed, as the count shapes the batches", is_final)


def may_open_files(config: WorkerConfig) -> bool:
    """Whether loading runs the user's code, which "auto" therefore never moves to the trainer.

    A file that it opened there would be shared, with its position, by every worker forked later.
    """
    collates = getattr(config.collate_fn, "__module__", "").startswith(("torch.", "headrace."))
    return bool(config.transform or config.decoder) or not (collates and _is_data(config.dataset))


def _is_data(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_data(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_data, dataset.datasets))
    return type(dataset) in (list, tuple, range, np.ndarray, np.memmap, Tensor, TensorDataset)


@contextmanager
def saved_count(loader: DataLoader[Any], state: object) -> Iterator[None]:
    """Under "auto", take the count that a state depends on, unless the block refuses the state."""
    before = loader.num_workers
    saved = state.get("stream_workers") if isinstance(state, Mapping) else None
    try:
        if isinstance(before, AutoCount) and type(saved) is int and saved >= 0:
            loader.num_workers = AutoCount(saved, "as in the state that was loaded", is_final=True)
        yield
    except BaseException:
        loader.num_workers = before
        raise
