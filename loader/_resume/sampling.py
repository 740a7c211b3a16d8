"""Reads any sampler so that its order depends on the seed and the epoch alone."""

import copy
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.utils import data

from headrace._core import keys
from headrace._core.own_calls import own_calls
from headrace._core.seeds import Key, derive, draw, generators_kept, seed_generators
from headrace._core.snapshots import SavedState, keeps_state, restore
from headrace._resume.positions import Position, checksum

SLOW_SECONDS = 2.0

_RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
# These carry nothing between epochs, and draw from a global generator at their first read only.
_STOCK = (
    *_RANDOM,
    data.BatchSampler,
    data.DistributedSampler,
    data.SequentialSampler,
    list,
    range,
    tuple,
)
_END, _UNREAD = object(), object()


def chain(sampler: object) -> list[Any]:
    """The sampler, and those that it wraps."""
    links: list[Any] = []
    while sampler is not None and not any(sampler is link for link in links):
        links.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return links


def is_stock(sampler: object) -> bool:
    """Whether it is made of torch's samplers and ours alone."""
    kinds = map(type, chain(sampler))
    return all(kind in _STOCK or kind.__module__.startswith("headrace.") for kind in kinds)


def may_carry(sampler: object) -> bool:
    """Whether an epoch's order may depend on the earlier ones, through the sampler's attributes."""
    return not (is_stock(sampler) or any(hasattr(link, "set_epoch") for link in chain(sampler)))


def source_of(sampler: Any) -> Any:
    """The sampler that may keep a state. Torch's `BatchSampler` has none of its own."""
    return sampler.sampler if type(sampler) is data.BatchSampler else sampler


class Mark(NamedTuple):
    """What the sampler's side of the position becomes when a batch is delivered."""

    saved: SavedState | None = None  # None leaves the earlier state in place
    is_last: bool = False


class SamplerPass:
    """One epoch of a sampler. It reads one batch ahead, in order to know which is the last.

    Its state is taken after the last batch, and once in `save_every` batches unless that is 0.
    With None, both that and the reading ahead wait for `complete`.
    """

    def __init__(
        self, sampler: Iterable[Any], seed: int, position: Position, save_every: int | None
    ) -> None:
        self._sampler = sampler
        self._source = source_of(sampler)
        self._seed = seed
        self._links = chain(sampler)
        owned = (getattr(link, "generator", None) for link in self._links)
        self._generators = {
            generator: generator.initial_seed()  # which may differ between ranks
            for generator in owned
            if isinstance(generator, torch.Generator) and generator is not torch.default_generator
        }
        self._generator_states: dict[torch.Generator, torch.Tensor] = {}
        self._draws_once = is_stock(sampler) and not self._generators
        self._replay_began: float | None = time.monotonic()
        self._may_be_spent = self._is_busy = False
        with self._isolated():
            if position.restored:
                self._resume(position)
            else:
                self._open(position.epoch)
                self._may_be_spent = position.sampler is not None  # if that state was loaded
            # A sampler that has run out may have rewound itself, so it is not read again.
            self._ahead = _END if position.finished else self._read()
        self._pulled = self._first = position.batches
        # Our samplers have small states, and need the latest one to resume on other ranks.
        has_state = keeps_state(self._source) or keeps_state(self._iterator)
        self._save_every = save_every if has_state and not is_stock(sampler) else 1

    def pull(self) -> tuple[Any, Mark] | None:
        """The next batch's indices, or None after the last."""
        if self._ahead is _END:
            return None
        self._is_busy = True
        with nullcontext() if self._draws_once else self._isolated():
            indices = self._read() if self._ahead is _UNREAD else self._ahead
            self._ahead, mark = _END if indices is _END else _UNREAD, Mark()
            if indices is not _END:
                self._pulled += 1
                if (every := self._save_every) is not None:
                    mark = self._look_ahead(saves=every > 0 and self._pulled % every == 0)
        self._is_busy = False
        if isinstance(indices, Exception):
            raise indices
        return None if indices is _END else (indices, mark)

    def complete(self, position: Position) -> Position:
        """Bring the sampler's side of a position in this pass up to date."""
        is_there = position.batches == self._pulled > self._first
        is_at_rest = not self._is_busy and (self._ahead is _END or self._ahead is _UNREAD)
        if self._save_every is None and is_there and is_at_rest:
            self._is_busy = True
            with self._isolated():
                mark = Mark(self._save(), True) if self._ahead is _END else self._look_ahead(True)
            self._is_busy = False
            position = position._replace(sampler=mark.saved, finished=mark.is_last, history=None)
        return position._replace(sampler_reads=self._reads)

    def _look_ahead(self, saves: bool) -> Mark:
        saved = self._save() if saves else None
        self._ahead = self._read()
        return Mark(self._save(), is_last=True) if self._ahead is _END else Mark(saved)

    def _save(self) -> SavedState | None:
        return SavedState.take(self._source, self._iterator, self._pulled)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        """Keeps the sampler's draws apart from the program's."""
        with generators_kept(list(self._generators)), own_calls():
            for generator, state in self._generator_states.items():
                generator.set_state(state)
            yield
            self._generator_states = {each: each.get_state() for each in self._generators}

    def _open(self, epoch: int, saved: SavedState | None = None) -> None:
        """A state from an earlier epoch is loaded before `set_epoch`, and one from this after."""
        self._epoch, self._reads = epoch, saved.batches if saved else 0
        is_from_earlier = self._may_be_spent = saved is not None and not saved.batches

        def iterate() -> object:
            if is_from_earlier:
                self._set_epoch()
            return iter(_with_own_generator(self._source, keys.sampler(self._seed, epoch, 0)))

        if not is_from_earlier:
            self._set_epoch()
        self._iterator = self._batches = restore(self._source, saved and saved.thaw(), iterate)
        if isinstance(self._sampler, data.BatchSampler) and self._source is not self._sampler:
            # The batches are formed here, since the state may be in the source's iterator.
            size, drop_last = self._sampler.batch_size, self._sampler.drop_last
            self._batches = iter(data.BatchSampler(_rest_of(self._iterator), size, drop_last))

    def _set_epoch(self) -> None:
        self._seed_for("start")
        for link in self._links:
            if hasattr(link, "set_epoch"):
                link.set_epoch(self._epoch)

    def _seed_for(self, moment: int | str) -> None:
        key = keys.sampler(self._seed, self._epoch, moment)
        seed_generators(key)
        if moment != "start" and (keeps_state(self._source) or keeps_state(self._iterator)):
            return  # its state may hold its generator's, which a new seed would undo
        for generator, own_seed in self._generators.items():
            generator.manual_seed(derive(keys.sampler_generator(key, own_seed)))

    def _read(self) -> Any:
        """The next indices, `_END`, or the sampler's error, which is raised when it is pulled."""
        if not (self._draws_once and self._reads):
            self._seed_for(self._reads)
        self._reads += 1
        try:
            indices = next(self._batches, _END)
        except Exception as error:
            return error
        if indices is _END and self._may_be_spent:  # that was the rest of the earlier epoch
            self._open(self._epoch)
            return self._read()
        self._may_be_spent = False
        return indices[:] if type(indices) is list else indices

    def _resume(self, position: Position) -> None:
        if position.sampler is None:
            for epoch, reads in position.history or ():
                self._open(epoch)
                self._replay(reads)
        self._open(position.epoch, position.sampler)
        if self._reads == position.batches and position.sampler:
            return
        reached = self._replay(position.batches)
        if position.finished:
            self._read()  # for whatever the sampler does on running out
        if reached is _END or position.checksum not in (None, checksum(reached)):
            raise RuntimeError(
                f"cannot resume: replayed to batch {position.batches} of epoch {position.epoch}, "
                f"{type(self._source).__name__} gives other indices than when the state was saved. "
                "Use the sampler that the state was saved with, newly made; or give it state_dict "
                "and load_state_dict."
            )

    def _replay(self, reads: int) -> Any:
        """Read on until the sampler has been read so often. Returns the last indices."""
        indices = None
        for _ in range(self._reads, reads):
            indices = self._read()
            if self._replay_began and time.monotonic() - self._replay_began > SLOW_SECONDS:
                self._replay_began = None
                warnings.warn(
                    f"Resuming replays {type(self._source).__name__} to its position, which is "
                    "slow. Give it state_dict and load_state_dict, or use headrace.samplers.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return indices


def _with_own_generator(sampler: Any, key: Key) -> Any:
    """Torch's random samplers would use the global generator, which other threads draw from too.

    This copy gives the order that they give when that generator is seeded with `key`.
    """
    if type(sampler) not in _RANDOM or sampler.generator is not None:
        return sampler
    own = copy.copy(sampler)
    device = getattr(sampler, "weights", torch.empty(0)).device
    own.generator = torch.Generator(device).manual_seed(derive(key))
    if type(sampler) is data.RandomSampler:  # It would take only a seed from the global one.
        own.generator.manual_seed(draw(own.generator))
    return own


def _rest_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """`iter()` on the iterator itself may rewind a sampler that is its own iterator."""
    while (index := next(iterator, _END)) is not _END:
        yield index
