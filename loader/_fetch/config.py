"""Everything that a worker needs to know, as plain data."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from headrace._core import keys
from headrace._core.decoder import Decoder
from headrace._core.options import OnError
from headrace._core.seeds import Key


@dataclass(frozen=True)
class WorkerConfig:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    batched: bool
    drop_last: bool
    num_workers: int
    threaded: bool
    worker_init_fn: Callable[[int], None] | None
    transform: Callable[[Any, Any], Any] | None
    concurrency: int
    event_loop: asyncio.AbstractEventLoop | None
    decoder: Decoder | None
    on_error: OnError
    # Whether the sampler may draw any sample of the dataset, so that any can replace a bad one.
    samples_all: bool

    @property
    def streaming(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def worker_keys(self, epoch: Key) -> list[Key]:
        """The `Begin.key` of each worker."""
        workers = range(max(1, self.num_workers))
        return [keys.stream(epoch, worker) if self.streaming else epoch for worker in workers]
