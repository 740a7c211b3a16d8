"""Reads any sampler so that its order depends on the seed and the epoch alone."""

import copy
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils import data

from headrace._core import keys
from headrace._core.scoped import as_own_call
from headrace._core.seeds import derive, draw, generators_kept, seed_generators
from headrace._core.sources import END, SavedState, Source
from headrace._resume.positions import Position, checksum

T = TypeVar("T")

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
_UNREAD = object()


def chain(sampler: object) -> list[Any]:
    """The sampler, and those that it wraps."""
    links: list[Any] = []
    while sampler is not None and not any(sampler is link for link in links):
        links.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return links


def generators_of(sampler: object) -> list[torch.Generator]:
    owned = (getattr(link, "generator", None) for link in chain(sampler))
    return [g for g in owned if isinstance(g, torch.Generator) and g is not torch.default_generator]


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


class SamplerProgress(NamedTuple):
    """What the sampler's side of the position becomes when a batch is delivered."""

    saved: SavedState | None = None  # None leaves the earlier state in place
    is_last: bool = False


class SamplerPass(Source[Any]):
    """One epoch of a sampler, with a batch's indices or the sampler's error for each read.

    It reads one batch ahead, in order to know which is the last. Its state is taken after the last
    batch, and once in `save_every` batches unless that is 0. With None, both that and the reading
    ahead wait for `complete`.
    """

    epoch: int

    def __init__(
        self, sampler: Iterable[Any], seed: int, position: Position, save_every: int | None
    ) -> None:
        super().__init__(source_of(sampler))
        self._sampler, self._seed = sampler, seed
        # A generator's first seed may differ between ranks.
        self._generators = {each: each.initial_seed() for each in generators_of(sampler)}
        self._generator_states: dict[torch.Generator, torch.Tensor] = {}
        self._draws_once = is_stock(sampler) and not self._generators
        self._is_busy = False
        self._warns_at: float | None = None
        self._isolated(self._go_to, position)
        self._pulled = self._first = position.batches
        # Our samplers have small states, and need the latest one to resume on other ranks.
        self._save_every = save_every if self.has_state and not is_stock(sampler) else 1

    def pull(self) -> tuple[Any, SamplerProgress] | None:
        """The next batch's indices, or None after the last."""
        if self._ahead is END:
            return None
        self._is_busy = True
        indices, place = self._pull() if self._draws_once else self._isolated(self._pull)
        self._is_busy = False
        if isinstance(indices, Exception):
            raise indices
        return None if indices is END else (indices, place)

    def complete(self, position: Position) -> Position:
        """Bring the sampler's side of a position in this pass up to date."""
        is_there = position.batches == self._pulled > self._first
        is_at_rest = not self._is_busy and (self._ahead is END or self._ahead is _UNREAD)
        if self._save_every is None and is_there and is_at_rest:
            self._is_busy = True
            saved, is_last = self._isolated(self._look_ahead, True)
            self._is_busy = False
            self._first = self._pulled if is_last else self._first  # Another pass may move it on.
            position = position._replace(sampler=saved, finished=is_last, history=None)
        return position._replace(sampler_reads=self.reads)

    def _go_to(self, position: Position) -> None:
        self._warns_at = time.monotonic() + SLOW_SECONDS if position.restored else None
        saved = position.sampler if position.restored else None
        if position.restored and not saved:
            for epoch, reads in position.history or ():
                self.reset(epoch)
                for _ in range(reads):
                    self.read()
        self.reset(position.epoch, saved)
        is_replayed = self.reads < position.batches
        try:
            self.replay(position.batches, position.checksum)
        except RuntimeError:
            if not (position.is_skipped and self._last is END):  # Skipping may pass the end.
                raise
            position = position._replace(finished=True)
        if position.finished and is_replayed:
            self.read()  # for whatever the sampler does on running out
        self._warns_at = None
        # A sampler that has run out may have rewound itself, so it is not read again.
        self._ahead = END if position.finished else self.read()

    def _pull(self) -> tuple[Any, SamplerProgress]:
        indices = self.read() if self._ahead is _UNREAD else self._ahead
        self._ahead = END if indices is END else _UNREAD
        self._pulled += indices is not END
        if indices is END or (every := self._save_every) is None:
            return indices, SamplerProgress()
        return indices, self._look_ahead(saves=every > 0 and self._pulled % every == 0)

    def _look_ahead(self, saves: bool) -> SamplerProgress:
        saved = self.state() if saves and self._ahead is not END else None
        if self._ahead is not END:
            self._ahead = self.read()
        if self._ahead is not END:
            return SamplerProgress(saved)
        return SamplerProgress(SavedState.take(self.holder, self.iterator, self._pulled), True)

    def _isolated(self, function: Callable[..., T], *arguments: object) -> T:
        """Call it with the sampler's draws kept apart from the program's."""
        with generators_kept(list(self._generators)):
            for generator, state in self._generator_states.items():
                generator.set_state(state)
            result = as_own_call(function, *arguments)
            self._generator_states = {each: each.get_state() for each in self._generators}
        return result

    def _set_epoch(self) -> None:
        self._seed_for("start")
        for link in chain(self._sampler):
            if hasattr(link, "set_epoch"):
                link.set_epoch(self.epoch)

    def _open(self) -> Any:
        sampler = self._sampler
        iterator = self._batches = iter(self._with_own_generator())
        if isinstance(sampler, data.BatchSampler) and sampler is not self.holder:
            # The batches are formed here, since the state may be in the holder's iterator.
            indices = _rest_of(iterator)
            self._batches = iter(data.BatchSampler(indices, sampler.batch_size, sampler.drop_last))
        return iterator

    def _read(self, number: int) -> Any:
        if not (self._draws_once and number):
            self._seed_for(number)
        if self._warns_at and time.monotonic() > self._warns_at:
            self._warns_at = None
            warnings.warn(
                f"Resuming replays {type(self.holder).__name__} to its position, which is slow. "
                "Give it state_dict and load_state_dict, or use headrace.samplers.",
                RuntimeWarning,
                stacklevel=2,
            )
        try:
            indices = next(self._batches, END)
        except Exception as error:  # It is raised when its batch is pulled.
            self._last = None
            return error
        self._last = indices[:] if type(indices) is list else indices
        return self._last

    def _is_at(self, expected: int | None) -> bool:
        return expected in (None, checksum(self._last))

    def _seed_for(self, moment: int | str) -> None:
        key = keys.sampler(self._seed, self.epoch, moment)
        seed_generators(key)
        if moment != "start" and self.has_state:
            return  # its state may hold its generator's, which a new seed would undo
        for generator, own_seed in self._generators.items():
            generator.manual_seed(derive(keys.sampler_generator(key, own_seed)))

    def _with_own_generator(self) -> Any:
        """Torch's random samplers would use the global generator, which other threads draw from.

        This copy gives the order that they give when that generator is seeded for the first read.
        """
        if type(sampler := self.holder) not in _RANDOM or sampler.generator is not None:
            return sampler
        own = copy.copy(sampler)
        own.generator = torch.Generator(getattr(sampler, "weights", torch.empty(0)).device)
        own.generator.manual_seed(derive(keys.sampler(self._seed, self.epoch, 0)))
        if type(sampler) is data.RandomSampler:  # It would take only a seed from the global one.
            own.generator.manual_seed(draw(own.generator))
        return own


def _rest_of(iterator: Iterator[Any]) -> Iterator[Any]:
    """`iter()` on the iterator itself may rewind a sampler that is its own iterator."""
    while (index := next(iterator, END)) is not END:
        yield index
