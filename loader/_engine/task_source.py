"""The `TaskSource` interface, which says what to load next, and `DataLoader`'s own source."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from headrace._config import Config
from headrace._core import keys, seeds
from headrace._core.datasets import seed_pipe
from headrace._core.messages import Begin, Startup, StreamQuirks, Task
from headrace._engine.fetch import table
from headrace._engine.pitfalls import Pitfalls
from headrace._engine.workers.schedule import Rotation, Schedule, Ticket
from headrace.samplers._ranks import find_ranks, has_process_group
from headrace.samplers._resumable import ResumableSampler


class TaskSource(Protocol):
    """Writes every message that workers get. It is all that tells the two loader classes apart."""

    # Whether a task gives the same batch each time, so that a dead worker's can be sent again.
    can_retry: bool
    # How many failed samples `on_error` has let pass in this epoch.
    errors: int

    def open(self, config: Config) -> Startup:
        """Called before the workers start."""

    def schedule(self) -> Schedule:
        """The rule that picks a worker for each task."""

    def needs_new_workers(self) -> bool:
        """Whether a worker's dataset is out of date, in a way that no message can put right."""

    def begin(self) -> tuple[list[Begin], int]:
        """Start an epoch. Returns a message for each worker, and the worker that goes first."""

    def pull(self) -> Ticket | None:
        """The next task, or None when the sampler has run out."""

    def advance(self, ticket: Ticket) -> None:
        """The ticket's result is being handed to the user."""

    def undoer(self) -> Callable[[], None]:
        """A function that takes back any later `advance` and change to `errors`."""

    def end(self) -> None:
        """Every batch of the epoch has been handed over."""


class TorchOrder:
    """Reads the sampler and draws the seeds at the same moments as torch's loader does."""

    can_retry = False
    errors = 0

    def __init__(self, quirks: StreamQuirks | None, pitfalls: Pitfalls) -> None:
        self._quirks = quirks
        self._pitfalls = pitfalls

    def open(self, config: Config) -> Startup:
        self._config = config
        self._sampler: Iterable[Any] = self._config.index_sampler
        self._epoch = -1
        self._group: Any = None
        if isinstance(self._config.dataset, IterDataPipe) and has_process_group():
            self._group = dist.new_group(backend="gloo")
        pipe_seed = self._seed_pipe()
        self._indices = self._iterate()
        self._seed = seeds.draw(self._config.generator)
        # Torch shards DataPipes by the process group alone, whatever the environment says.
        rank, world_size = find_ranks() if has_process_group() else (0, 1)
        return Startup(self._seed, pipe_seed, rank, world_size)

    def schedule(self) -> Schedule:
        return Rotation(None if self._config.in_order else self._config.cpu_depth)

    def needs_new_workers(self) -> bool:
        return False

    def begin(self) -> tuple[list[Begin], int]:
        self._pitfalls.begin(self._config)
        self._pitfalls.check_order(self._config)
        self._epoch += 1
        own = getattr(self._sampler, "sampler", self._sampler)
        self._looked_at = own if isinstance(own, ResumableSampler) else None
        if self._looked_at is not None:
            self._looked_at._begin_look()
        self._pulled = self.errors = 0
        pipe_seed = None
        if self._config.num_workers:
            # In the first epoch torch does both for a second time, and keeps the first seed.
            self._indices = self._iterate()
            drawn = self._seed_pipe()
            pipe_seed = drawn if self._epoch else None
        epoch = keys.torch_epoch(self._seed, self._epoch)
        return [
            Begin(key, pipe_seed, quirks=self._quirks)
            for key in keys.of_workers(epoch, self._config.num_workers, self._config.streaming)
        ], 0

    def pull(self) -> Ticket | None:
        try:
            indices = next(self._indices)
        except StopIteration:
            return None
        self._pulled += 1
        # A sampler may fill the same list again while this one waits to be sent.
        return Ticket(Task(self._pulled - 1, indices[:] if type(indices) is list else indices))

    def advance(self, ticket: Ticket) -> None:
        if self._looked_at is not None and ticket.task.number:
            self._confirm()
        if self._pitfalls.compares_workers and ticket.result:
            self._pitfalls.compare(ticket.worker, ticket.result)

    def undoer(self) -> Callable[[], None]:
        return _nothing

    def end(self) -> None:
        self._confirm()
        self._pitfalls.end()

    def _confirm(self) -> None:
        """The pass is no look, so a sampler of ours may take its next order after it."""
        if self._looked_at is not None:
            self._looked_at._is_looked_at, self._looked_at = False, None

    def _iterate(self) -> Iterator[Any]:
        is_table = table.is_table(self._config)
        return iter(table.slice_batches(self._sampler) if is_table else self._sampler)

    def _seed_pipe(self) -> int | None:
        if not isinstance(self._config.dataset, IterDataPipe):
            return None
        seed = torch.tensor(seeds.draw(self._config.generator), device="cpu")
        if self._group is not None:
            dist.broadcast(seed, src=0, group=self._group)
        seed_pipe(self._config.dataset, int(seed))
        return int(seed)


def _nothing() -> None:
    pass
