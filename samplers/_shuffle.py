"""A shuffle that starts anywhere at once."""

from collections.abc import Iterator, Sized

from ._checks import integer, size_of, word
from ._permutation import Permutation
from ._ranks import Claim
from ._resumable import Cursor, ResumableSampler, Share


class ShuffleSampler(ResumableSampler[int]):
    """Every index once, in an order fixed by `seed` and the epoch, in constant memory.

    Args:
        dataset: a dataset, or its length.
        seed: with the epoch, the only source of the order.
    """

    def __init__(self, dataset: Sized | int, *, seed: int = 0) -> None:
        size = size_of(dataset)
        self._seed = word("seed", seed)
        # The settings are ShardedSampler's, so that a run can move between one rank and many.
        settings = {"size": size, "seed": self._seed, "shuffle": 1}
        super().__init__(size, Share(Claim(0, 1)), settings)

    def seek(self, position: int) -> None:
        """Make the next pass of this epoch skip its first `position` indices."""
        self._start_at(Cursor(self.epoch, integer("position", position, 0, self._count)))

    def _items(self, cursor: Cursor, positions: range) -> Iterator[int]:
        return Permutation(self._count, self._seed, cursor.epoch).stream(positions)
