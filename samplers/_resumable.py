"""Epochs, positions and state: what the three samplers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.utils.data import Sampler

from ._checks import MAX_WORD, VERSION, integer, read_state
from ._share import Share

T = TypeVar("T")


@dataclass(slots=True)
class _Cursor:
    epoch: int
    position: int = 0  # in the order that all ranks share, so it holds for any number of them


class ResumableSampler(Sampler[T], ABC):
    """Yields one rank's share of an order of `count` items, which `settings` and the epoch fix."""

    def __init__(self, count: int, share: Share, settings: dict[str, int]) -> None:
        self._count = count
        self._share = share
        self._settings = settings
        self._cursor = _Cursor(0)  # the newest iterator's
        self._loaded: _Cursor | None = None  # where iterators start, until one is advanced

    @abstractmethod
    def _items(self, epoch: int, positions: range) -> Iterator[T]:
        """The items at `positions` of the epoch's order, which wrap around its end."""

    @property
    def epoch(self) -> int:
        """The epoch of the next iterator."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. Setting the current epoch again keeps a loaded position."""
        epoch = integer("epoch", epoch, 0, MAX_WORD)
        if epoch != self.epoch:
            self._cursor, self._loaded = _Cursor(epoch), None

    def state_dict(self) -> dict[str, int]:
        """What the newest iterator has yielded so far."""
        return {
            "version": VERSION,
            **self._settings,
            "epoch": self._cursor.epoch,
            "position": min(self._cursor.position, self._count),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass continue from a state. One that does not fit raises `ValueError`."""
        self._start_at(*read_state(state_dict, self._settings, self._count))

    def __len__(self) -> int:
        return len(self._share.positions(0, self._count))

    def __iter__(self) -> Iterator[T]:
        self._cursor = _Cursor(self.epoch, self._loaded.position if self._loaded else 0)
        return self._run(self._cursor, self._loaded)

    def _start_at(self, epoch: int, position: int) -> None:
        self._cursor = self._loaded = _Cursor(epoch, position)

    def _run(self, cursor: _Cursor, loaded: _Cursor | None) -> Iterator[T]:
        # This waits for the first next(), because torch's loader drops an unused iterator.
        if self._loaded is loaded:
            self._loaded = None
        positions = self._share.positions(cursor.position, self._count)
        if positions:
            step = positions.step
            for item in self._items(cursor.epoch, positions):
                cursor.position += step
                yield item
        cursor.position = self._count
