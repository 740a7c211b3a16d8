"""The loader that can be saved and resumed."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from headrace._dataloader import DataLoader
from headrace._options import Device, OnError, WorkerType, check_count
from headrace._resume import state
from headrace._resume.feed import PositionFeed, Run

T_co = TypeVar("T_co", covariant=True)


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` whose batches depend on `seed`, the epoch, the rank and their position alone.

    It therefore resumes exactly, random augmentations included, and replaces a worker that dies.
    Each `iter()` starts the next epoch, except the first one after construction, `set_epoch` or
    `load_state_dict`.
    """

    # Lightning reads this signature to rebuild a loader, so it names every argument.
    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        seed: int,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        prefetch_depth: int | None = None,
        device_prefetch_depth: int = 2,
        item_concurrency: int = 1,
        worker_type: WorkerType = "process",
        transform: Callable[[Any, Any], Any] | None = None,
        decode: Any = None,
        device: Device | None = None,
        event_loop: asyncio.AbstractEventLoop | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        **unknown: NoReturn,
    ) -> None:
        arguments = dict(locals())
        for name in ("self", "seed", "unknown", "__class__"):
            del arguments[name]
        check_count("seed", seed, least=0)
        if not in_order:
            raise ValueError(
                "a run in order of arrival cannot be resumed: leave in_order out. "
                "Here any free worker takes the next batch in any case."
            )
        super().__init__(**arguments, **unknown)
        vars(self).setdefault("seed", seed)
        self._headrace_run = Run(int(seed))

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` run this epoch. A loaded state of the same epoch is kept."""
        check_count("epoch", epoch, least=0)
        run = self._headrace_run
        run.move(run.at_epoch(int(epoch)), self)

    def state_dict(self) -> dict[str, Any]:
        """What has been delivered so far, whatever has been prefetched."""
        return state.save(self._headrace_run.position, self, self._headrace_run.seed)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` go on after the last batch that the state saw."""
        run = self._headrace_run
        run.move(state.load(state_dict, self, run.seed), self)

    def _new_feed(self) -> PositionFeed:
        return PositionFeed(self._headrace_run)
