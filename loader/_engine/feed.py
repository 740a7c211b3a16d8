"""Reads the sampler and draws the seeds, at the same moments as torch."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterDataPipe

from headrace import _seeds, _torch
from headrace._fetch import table
from headrace._fetch.datasets import seed_pipe
from headrace._fetch.recipe import Recipe
from headrace._messages import Begin, Task
from headrace._workers.schedule import Ticket


class Feed(Protocol):
    """What goes into the engine. It is all that tells the two loader classes apart."""

    positional: bool
    errors: int  # tolerated in this epoch

    def open(self, loader: DataLoader[Any], recipe: Recipe) -> tuple[int, int | None]:
        """Before workers start: their base seed, and a DataPipe's seed."""

    def begin(self, loader: DataLoader[Any]) -> tuple[list[Begin], int]:
        """Start an epoch: a message for each worker, and whose turn is first."""

    def pull(self) -> Ticket | None:
        """None when the sampler has run out."""

    def advance(self, ticket: Ticket) -> None:
        """The ticket has had its turn."""

    def end(self) -> None:
        """The epoch has run out."""

    def collating(self) -> AbstractContextManager[None]:
        """Surrounds a `collate_fn` that runs in the trainer."""


class TorchFeed:
    positional = False
    errors = 0

    def open(self, loader: DataLoader[Any], recipe: Recipe) -> tuple[int, int | None]:
        self._recipe = recipe
        self._sampler: Iterable[Any] = _torch.index_sampler(loader)
        self._epoch = -1
        self._group: Any = None
        if isinstance(loader.dataset, IterDataPipe) and _seeds.is_distributed():
            self._group = dist.new_group(backend="gloo")
        pipe_seed = self._seed_pipe(loader)
        self._indices = self._iterate()
        self._seed = _seeds.draw(loader.generator)
        return self._seed, pipe_seed

    def begin(self, loader: DataLoader[Any]) -> tuple[list[Begin], int]:
        self._epoch += 1
        self._pulled = self.errors = 0
        pipe_seed = None
        if self._recipe.num_workers:
            # In the first epoch torch does both for a second time, and keeps the first seed.
            self._indices = self._iterate()
            drawn = self._seed_pipe(loader)
            pipe_seed = drawn if self._epoch else None
        key = self._seed, self._epoch
        keys = self._recipe.worker_keys(key)
        return [Begin(self._epoch, key, pipe_seed) for key in keys], 0

    def pull(self) -> Ticket | None:
        try:
            indices = next(self._indices)
        except StopIteration:
            return None
        self._pulled += 1
        # A sampler may fill the same list again while this one waits to be sent.
        return Ticket(Task(self._pulled - 1, indices[:] if type(indices) is list else indices))

    def advance(self, ticket: Ticket) -> None:
        pass

    def end(self) -> None:
        pass

    def collating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _iterate(self) -> Iterator[Any]:
        is_table = table.is_table(self._recipe)
        return iter(table.slice_batches(self._sampler) if is_table else self._sampler)

    def _seed_pipe(self, loader: DataLoader[Any]) -> int | None:
        if not isinstance(loader.dataset, IterDataPipe):
            return None
        seed = torch.tensor(_seeds.draw(loader.generator), device="cpu")
        if self._group is not None:
            dist.broadcast(seed, src=0, group=self._group)
        seed_pipe(loader.dataset, int(seed))
        return int(seed)
