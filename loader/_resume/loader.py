"""The loader that can be saved and resumed."""

import asyncio
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from headrace._dataloader import DataLoader
from headrace._engine.iterator import LoaderIterator
from headrace._options import Device, OnError, WorkerType, check_count
from headrace._resume import state
from headrace._resume.epochs import Run
from headrace._resume.feed import PositionFeed
from headrace._resume.listening import listen_for_epochs
from headrace._snapshots import keeps_state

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
        listen_for_epochs(self)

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
        run.has_delivered = False

    def _new_feed(self) -> PositionFeed:
        return PositionFeed(self._headrace_run)

    def _new_iterator(self) -> LoaderIterator:
        own = self._headrace
        iterator = _Iterator(self, own.options, self._new_feed(), own.tally)
        own.iterators.add(iterator)
        return iterator


class _Iterator(LoaderIterator):
    """Heeds a sampler's `set_epoch` up to the first `next()`, as torch does without workers."""

    def rewind(self, loader: Any) -> None:
        # A position holds nothing of a stream before its first batch. Only a new worker's copy of
        # the stream stands there: this one's has read ahead.
        has_place = self._recipe.streaming and keeps_state(self._recipe.dataset)
        if has_place and not loader._headrace_run.has_delivered:
            self.close()
        super().rewind(loader)

    def _begin(self, loader: Any) -> None:
        super()._begin(loader)
        loader._headrace_run.catch_up(loader)  # a sampler that ran out may have moved itself on
        # Weak, since a loader holds its persistent iterator.
        self._unread: weakref.ref[StatefulDataLoader[Any]] | None = weakref.ref(loader)
        self._position = loader._headrace_run.position

    def _next(self) -> Any:
        if self._unread is not None:
            self._first_read(self._unread())
            self._unread = None
        return super()._next()

    def _first_read(self, loader: StatefulDataLoader[Any] | None) -> None:
        if loader is None or self._closed or loader._headrace_run.position is not self._position:
            return
        if loader._headrace_run.first_read(loader):
            self.rewind(loader)
