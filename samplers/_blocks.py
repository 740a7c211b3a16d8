"""An order that keeps runs of neighbours together, and gives each run to one rank."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from ._permutation import Indices, Permutation


class Blocks:
    """What is left of an epoch: the whole runs from `_first` on, and then single samples.

    A *hand* is `window` runs, shuffled together. In each deal every rank gets one hand. What is too
    little for that is cut into equal pieces. Saved states rely on this order.
    """

    def __init__(self, size: int, block: int, window: int, key: tuple[int, int] | None) -> None:
        self._block, self._hand, self._key = block, block * window, key
        self._runs, self._first = size // block, 0
        self._order = Permutation(self._runs, *key) if key else None
        self._singles = np.arange(self._runs * block, size, dtype=np.int64)

    def stream(self, rank: int, ranks: int, start: int) -> Iterator[int]:
        """A rank's samples, without the first `start`."""
        first, used = divmod(start, self._hand)
        for deal in count(first):
            if not len(hand := self._dealt(deal, rank, ranks)):
                return
            yield from hand[used:].tolist()
            used = 0

    def remove(self, ranks: int, each: int) -> None:
        """Take out what `ranks` ranks have used in `each` steps. Begun hands go to the end."""
        deal, used = divmod(each, self._hand)
        left = [self._dealt(deal, rank, ranks)[used:] for rank in range(ranks if used else 0)]
        end = (deal + bool(used)) * self._hand * ranks
        self._singles = np.concatenate([self._singles[max(0, end - self._in_runs) :], *left])
        self._first = min(self._runs, self._first + end // self._block)

    @property
    def _in_runs(self) -> int:
        return (self._runs - self._first) * self._block

    def _dealt(self, deal: int, rank: int, ranks: int) -> Indices:
        start = deal * self._hand * ranks
        left = max(0, self._in_runs + len(self._singles) - start)
        size, more = divmod(min(left, self._hand * ranks), ranks)
        hand = self._take(start + rank * size + min(rank, more), size + (rank < more))
        if self._key is None or not len(hand):
            return hand
        return hand[Permutation(len(hand), *self._key, int(hand[0]))[:]]

    def _take(self, start: int, size: int) -> Indices:
        block, end = self._block, min(start + size, self._in_runs)
        turns = slice(self._first + start // block, self._first - (-end // block))
        runs = self._order[turns] if self._order else np.arange(turns.start, turns.stop)
        inside = (runs[:, None] * block + np.arange(block)).ravel()[start % block :]
        first, last = (max(0, each - self._in_runs) for each in (start, start + size))
        return np.concatenate([inside[: max(0, end - start)], self._singles[first:last]])
