"""Reads any sampler so that its order depends on the seed and the epoch alone."""

import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils import data

from headrace._resume.position import Position, checksum
from headrace._seeds import derive, generators_kept, seed_generators
from headrace._snapshots import Snapshot, keeps_state, restore, snapshot

SLOW_SECONDS = 2.0

# These carry nothing between epochs, and draw from a global generator at their first pull only.
_STOCK = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
    tuple,
)
_END = object()


class Mark(NamedTuple):
    sampler: Snapshot | None
    is_last: bool


def chain(sampler: Any) -> list[Any]:
    """The sampler, and those that it wraps."""
    links: list[Any] = []
    while sampler is not None and not any(sampler is link for link in links):
        links.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return links


def may_carry(sampler: Any) -> bool:
    """Whether an epoch's order may depend on the earlier ones, through the sampler's attributes."""
    return not (is_stock(sampler) or any(hasattr(link, "set_epoch") for link in chain(sampler)))


def is_stock(sampler: Any) -> bool:
    kinds = map(type, chain(sampler))
    return all(kind in _STOCK or kind.__module__.startswith("headrace.") for kind in kinds)


def source_of(sampler: Any) -> Any:
    """What may keep a state: torch's `BatchSampler` has none of its own."""
    return sampler.sampler if type(sampler) is data.BatchSampler else sampler


class Pass:
    """One epoch of a sampler. It reads one batch ahead, in order to know which is the last."""

    def __init__(self, sampler: Iterable[Any], seed: int, position: Position) -> None:
        self._sampler = sampler
        self._source = source_of(sampler)
        self._seed = seed
        self._position = position
        self._links = chain(sampler)
        owned = (getattr(link, "generator", None) for link in self._links)
        self._generators = {
            generator: generator.initial_seed()  # which may differ between ranks
            for generator in owned
            if isinstance(generator, torch.Generator) and generator is not torch.default_generator
        }
        self._left_at: dict[torch.Generator, torch.Tensor] = {}
        self._draws_once = is_stock(sampler) and not self._generators
        self._began: float | None = time.monotonic()
        with self._isolated():
            if position.restored:
                self._resume()
            else:
                self._open(position.epoch)
            # A sampler that has run out may have rewound itself.
            self._ahead = _END if position.finished else self._read()
            at_boundary = position.sampler and not (position.batches or position.finished)
            if self._ahead is _END and at_boundary:
                self._open(position.epoch)  # that was what remained of the previous epoch
                self._ahead = self._read()

    def pull(self) -> tuple[Any, Mark] | None:
        indices = self._ahead
        if indices is _END:
            return None
        with nullcontext() if self._draws_once else self._isolated():
            state = snapshot(self._source, self._iterator)
            self._ahead = self._read()
            if self._ahead is _END:
                state = snapshot(self._source, self._iterator)
        if isinstance(indices, Exception):
            raise indices
        return indices, Mark(state, self._ahead is _END)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with generators_kept(list(self._generators)):
            for generator, state in self._left_at.items():
                generator.set_state(state)
            yield
            self._left_at = {generator: generator.get_state() for generator in self._generators}

    def _open(
        self, epoch: int, saved: Snapshot | None = None, *, from_earlier: bool = False
    ) -> None:
        """A state from an earlier epoch is loaded before `set_epoch`, and one from this after."""
        self._epoch, self._pulls = epoch, 0

        def iterate() -> Any:
            if from_earlier:
                self._begin_epoch()
            return iter(self._source)

        if not from_earlier:
            self._begin_epoch()
        self._iterator = self._batches = restore(self._source, saved, iterate)
        if isinstance(self._sampler, data.BatchSampler) and self._source is not self._sampler:
            # Our own batching, since the state may be the iterator's.
            size, drop_last = self._sampler.batch_size, self._sampler.drop_last
            self._batches = iter(data.BatchSampler(_rest_of(self._iterator), size, drop_last))

    def _begin_epoch(self) -> None:
        self._seed_for("start")
        for link in self._links:
            if hasattr(link, "set_epoch"):
                link.set_epoch(self._epoch)

    def _seed_for(self, moment: int | str) -> None:
        # No rank here: samplers that split one order among the ranks need the same draws on all.
        key = self._seed, self._epoch, "sampler", moment
        seed_generators(key)
        if moment != "start" and (keeps_state(self._source) or keeps_state(self._iterator)):
            return  # its state may hold its generator's, which a new seed would undo
        for generator, own_seed in self._generators.items():
            generator.manual_seed(derive((*key, own_seed)))

    def _read(self) -> Any:
        """The next indices, `_END`, or the sampler's error, which waits for its turn."""
        if not (self._draws_once and self._pulls):
            self._seed_for(self._pulls)
        self._pulls += 1
        self._position.pulls = self._pulls
        try:
            indices = next(self._batches, _END)
        except Exception as error:
            return error
        return indices[:] if type(indices) is list else indices

    def _resume(self) -> None:
        position = self._position
        if position.sampler is not None:
            self._open(position.epoch, position.sampler, from_earlier=not position.batches)
            self._pulls = position.batches
            return
        for epoch, pulls in position.history or ():
            self._replay(epoch, pulls)
        reached = self._replay(position.epoch, position.batches)
        if position.finished:
            self._read()  # whatever the sampler does on running out
        if reached is _END or position.checksum not in (None, checksum(reached)):
            raise RuntimeError(
                f"cannot resume: replayed to batch {position.batches} of epoch {position.epoch}, "
                f"{type(self._source).__name__} gives other indices than when the state was saved. "
                "Use the sampler that the state was saved with, newly made; or give it state_dict "
                "and load_state_dict."
            )

    def _replay(self, epoch: int, pulls: int) -> Any:
        self._open(epoch)
        indices = None
        for _ in range(pulls):
            indices = self._read()
            if self._began is not None and time.monotonic() - self._began > SLOW_SECONDS:
                self._began = None
                warnings.warn(
                    f"Resuming replays {type(self._source).__name__} to its position, which is "
                    "slow. Give it state_dict and load_state_dict, or use headrace.samplers.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return indices


def _rest_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """`iter()` on the iterator itself may rewind a sampler that is its own iterator."""
    while (index := next(iterator, _END)) is not _END:
        yield index
