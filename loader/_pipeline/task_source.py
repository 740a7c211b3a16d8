"""The `TaskSource` interface, which says what to load next, and `DataLoader`'s own source."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe
from torch.utils.data.dataloader import DataLoader

from headrace._core import keys, seeds, torch_private
from headrace._core.messages import Begin, Startup, Task
from headrace._fetch import table
from headrace._fetch.config import WorkerConfig
from headrace._fetch.datasets import seed_pipe
from headrace._pipeline.pitfalls import Pitfalls
from headrace._pipeline.plan import LoaderPlan
from headrace._workers.schedule import Rotation, Schedule, Ticket
from headrace.samplers._ranks import find_ranks, has_process_group


class TaskSource(Protocol):
    """Writes every message that workers get. It is all that tells the two loader classes apart."""

    # Whether a task gives the same batch each time, so that a dead worker's can be sent again.
    can_retry: bool
    # How many failed samples `on_error` has let pass in this epoch.
    errors: int

    def open(self, loader: DataLoader[Any], config: WorkerConfig) -> Startup:
        """Called before the workers start."""

    def schedule(self, loader: DataLoader[Any], plan: LoaderPlan) -> Schedule:
        """The rule that picks a worker for each task."""

    def needs_new_workers(self) -> bool:
        """Whether a worker's dataset is out of date, in a way that no message can put right."""

    def begin(self, loader: DataLoader[Any]) -> tuple[list[Begin], int]:
        """Start an epoch. Returns a message for each worker, and the worker that goes first."""

    def pull(self) -> Ticket | None:
        """The next task, or None when the sampler has run out."""

    def advance(self, ticket: Ticket) -> None:
        """The ticket's result is being handed to the user."""

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back any later `advance` and change to `errors`."""

    def end(self) -> None:
        """Every batch of the epoch has been handed over."""


class TorchOrder:
    """Reads the sampler and draws the seeds at the same moments as torch's loader does."""

    can_retry = False
    errors = 0

    def __init__(self, pitfalls: Pitfalls) -> None:
        self._pitfalls = pitfalls

    def open(self, loader: DataLoader[Any], config: WorkerConfig) -> Startup:
        self._config = config
        self._sampler: Iterable[Any] = torch_private.index_sampler(loader)
        self._epoch = -1
        self._group: Any = None
        if isinstance(loader.dataset, IterDataPipe) and has_process_group():
            self._group = dist.new_group(backend="gloo")
        pipe_seed = self._seed_pipe(loader)
        self._indices = self._iterate()
        self._seed = seeds.draw(loader.generator)
        # Torch shards DataPipes by the process group alone, whatever the environment says.
        rank, world_size = find_ranks() if has_process_group() else (0, 1)
        return Startup(self._seed, pipe_seed, rank, world_size)

    def schedule(self, loader: DataLoader[Any], plan: LoaderPlan) -> Schedule:
        return Rotation(None if loader.in_order else plan.cpu_depth)

    def needs_new_workers(self) -> bool:
        return False

    def begin(self, loader: DataLoader[Any]) -> tuple[list[Begin], int]:
        self._pitfalls.begin(loader)
        self._pitfalls.check_order(loader)
        self._epoch += 1
        self._pulled = self.errors = 0
        pipe_seed = None
        if self._config.num_workers:
            # In the first epoch torch does both for a second time, and keeps the first seed.
            self._indices = self._iterate()
            drawn = self._seed_pipe(loader)
            pipe_seed = drawn if self._epoch else None
        epoch = keys.torch_epoch(self._seed, self._epoch)
        return [Begin(key, pipe_seed) for key in self._config.worker_keys(epoch)], 0

    def pull(self) -> Ticket | None:
        try:
            indices = next(self._indices)
        except StopIteration:
            return None
        self._pulled += 1
        # A sampler may fill the same list again while this one waits to be sent.
        return Ticket(Task(self._pulled - 1, indices[:] if type(indices) is list else indices))

    def advance(self, ticket: Ticket) -> None:
        if self._pitfalls.compares_workers and ticket.result:
            self._pitfalls.compare(ticket.worker, ticket.result)

    def bookmark(self) -> Callable[[], None]:
        return _nothing

    def end(self) -> None:
        self._pitfalls.end()

    def _iterate(self) -> Iterator[Any]:
        is_table = table.is_table(self._config)
        return iter(table.slice_batches(self._sampler) if is_table else self._sampler)

    def _seed_pipe(self, loader: DataLoader[Any]) -> int | None:
        if not isinstance(loader.dataset, IterDataPipe):
            return None
        seed = torch.tensor(seeds.draw(loader.generator), device="cpu")
        if self._group is not None:
            dist.broadcast(seed, src=0, group=self._group)
        seed_pipe(loader.dataset, int(seed))
        return int(seed)


def _nothing() -> None:
    pass
