"""The base of our samplers, which keeps their epoch and position, and deals positions to ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch.utils.data import Sampler

from ._checks import read_state, word
from ._ranks import Claim, Ranks, find_ranks

T = TypeVar("T")

# An epoch may be resumed with another size of batch. This lists each earlier size, with the number
# of batches that were taken at it.
Resizes = tuple[tuple[int, int], ...]


@dataclass
class Cursor:
    """How far an iterator has come."""

    epoch: int
    position: int = 0  # in the order that all ranks share, so it holds for any number of them
    resizes: Resizes = ()
    # For blocks, each number of ranks that the epoch has had, with the position at which it began.
    worlds: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Share:
    """How to deal out an order that all ranks know.

    Ranks take positions in turn, and a round is one position for each. So after any number of
    rounds, the ranks together have used the start of the order and nothing else.
    """

    own: Claim  # from the sampler's arguments
    drop_last: bool = False
    even: bool = True
    told: Claim = Claim()  # noqa: RUF009 - by its loader or a framework

    @property
    def ranks(self) -> Ranks:
        return find_ranks(self.own, self.told, must_split=True)

    def positions(self, ranks: Ranks, start: int, count: int) -> range:
        """A rank's positions from `start` on. Any past `count` fill the last round."""
        if self.drop_last:
            count -= (count - start) % ranks.num_replicas
        elif self.even:
            count += (start - count) % ranks.num_replicas
        return range(start + ranks.rank, count, ranks.num_replicas)


class ResumableSampler(Sampler[T], ABC):
    """Yields one rank's share of an order of `count` items, which `settings` and the epoch fix."""

    def __init__(self, count: int, share: Share, settings: dict[str, int]) -> None:
        self._count = count
        self._share = share
        self._settings = settings
        self._cursor = Cursor(0)  # the newest iterator's
        self._loaded: Cursor | None = None  # where iterators start, until one is advanced
        self._counts_epochs = bool(settings.get("shuffle", True))  # until one is named
        # Our loader sets this until its pass is more than a look, however far it has read ahead.
        self._is_looked_at = False

    @property
    def epoch(self) -> int:
        """The epoch that was last named, loaded or begun."""
        return self._cursor.epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order. Setting the current epoch again keeps a loaded position."""
        epoch, self._counts_epochs = word("epoch", epoch), False
        if epoch != self.epoch:
            self._cursor, self._loaded = Cursor(epoch), None

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the newest iterator, with the settings that it depends on."""
        cursor = self._cursor
        return {"version": 1, **self._settings, "epoch": cursor.epoch, "position": cursor.position}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Make the next pass continue from a state. One that does not fit raises `ValueError`."""
        self._start_at(Cursor(*read_state(state_dict, self._settings, self._count)))

    def __len__(self) -> int:
        return len(self._share.positions(self._share.ranks, 0, self._count))

    def __iter__(self) -> Iterator[T]:
        return self._iterate(self._share.ranks)

    @abstractmethod
    def _items(self, cursor: Cursor, positions: range) -> Iterator[T]:
        """Yield the items at `positions`. Those past the end give every rank a last item."""

    def _count_for(self, cursor: Cursor) -> int:
        """The number of items in the cursor's order."""
        return self._count

    def _begin_look(self) -> None:
        if self._is_looked_at and self._counts_epochs and not self._loaded:
            self._cursor = Cursor(self.epoch)
        self._is_looked_at = True

    def _start_at(self, cursor: Cursor) -> None:
        self._cursor = self._loaded = cursor

    def _iterate(self, ranks: Ranks) -> Iterator[T]:
        last = self._cursor
        if self._loaded:
            self._cursor = replace(self._loaded)
        else:
            is_spent = self._counts_epochs and last.position == self._count_for(last)
            self._cursor = Cursor(last.epoch + is_spent)
        return self._run(self._cursor, self._loaded, ranks)

    def _run(self, cursor: Cursor, loaded: Cursor | None, ranks: Ranks) -> Iterator[T]:
        # This waits for the first next(), because torch's loader drops an unused iterator.
        if self._loaded is loaded:
            self._loaded = None
        count = self._count_for(cursor)
        if positions := self._share.positions(ranks, cursor.position, count):
            position, step = cursor.position, positions.step
            for item in self._items(cursor, positions):
                position += step
                cursor.position = position if position < count else count
                yield item
        cursor.position = count
