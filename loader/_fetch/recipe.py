"""Everything that a worker needs to know, as plain data."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from headrace._options import OnError
from headrace._seeds import Key

if TYPE_CHECKING:
    from headrace._decode.decoding import Decoding


@dataclass(frozen=True)
class Recipe:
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
    decoding: Decoding | None
    on_error: OnError
    # Whether the sampler may draw any sample of the dataset, so that any can replace a bad one.
    samples_all: bool
    # Whether randomness follows a batch's position, as in `StatefulDataLoader`, not its worker.
    positional: bool
    rank: int
    world_size: int

    @property
    def streaming(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    def worker_keys(self, key: Key) -> list[Key]:
        """Each stream counts its own batches, so each needs a key of its own."""
        workers = range(max(1, self.num_workers))
        return [(*key, "stream", worker) if self.streaming else key for worker in workers]
