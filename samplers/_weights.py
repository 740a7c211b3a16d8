"""Draws by weight. Saved states rely on their order, so no step here may ever change."""

import reprlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._permutation import GOLDEN, Indices, growing_blocks, random_words

Weights = NDArray[np.float64]

_CIRCLE = 2**63


def as_weights(weights: ArrayLike, count: int, of: str) -> Weights:
    """Check that there are `count` weights, and return a copy in which the largest is 1."""
    try:
        array = np.asarray(weights).astype("<f8", casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError(f"weights must be numbers, not {reprlib.repr(weights)}") from None
    if array.shape != (count,):
        raise ValueError(
            f"weights must hold one number for each {of}, so {count}, not shape {array.shape}"
        )
    if (bad := np.flatnonzero(~(np.isfinite(array) & (array >= 0)))).size:
        raise ValueError(
            f"a weight must be finite and not negative, but weights[{bad[0]}] is {array[bad[0]]}"
        )
    if not array.any():
        raise ValueError(f"at least one weight must be above 0, not {reprlib.repr(weights)}")
    array /= array.max()
    return array


def stratified_draw(weights: Weights, *key: int) -> Indices:
    """Draw as many indices as there are weights, sorted. Each count is off by less than two."""
    count = len(weights)
    # With the weights laid end to end, one random point falls in each of `count` equal stretches.
    offsets = ((random_words(count, *key) >> np.uint64(44)) + 0.5) / 2**20
    return np.searchsorted(_cumulative(weights) * count, np.arange(count) + offsets)


class Interleaving:
    """Says which source each of an endless row of draws comes from.

    Every source owns an arc of a circle, as long as its weight, and each draw moves on by the
    golden ratio of a turn. So every stretch of draws has the right proportions to within a few
    draws. So has every n-th draw, which is what one of n ranks takes.
    """

    def __init__(self, weights: Weights, *key: int) -> None:
        self._ends = [int(share * _CIRCLE) for share in _cumulative(weights).tolist()]
        self._start = int(random_words(1, *key, len(weights))[0]) % _CIRCLE
        self._step = GOLDEN >> 1

    def stream(self, first: int) -> Iterator[int]:
        """The sources of all draws from this one on."""
        for block in growing_blocks(range(first, _CIRCLE - 1)):
            yield from self.sources(block.start, len(block)).tolist()

    def sources(self, first: int, count: int) -> Indices:
        """The sources of `count` draws in a row."""
        start = (self._start + first * self._step) % _CIRCLE
        points = np.arange(count, dtype=np.uint64) * np.uint64(self._step)
        points = (points + np.uint64(start)) & np.uint64(_CIRCLE - 1)
        return np.searchsorted(np.array(self._ends, np.uint64), points, side="right")

    def counts(self, draws: int) -> list[int]:
        """How many of the first `draws` draws each source has had, without making them."""
        # Turning a point on by `_CIRCLE - end` completes one more turn just if it is past `end`.
        turns = [
            _floor_sum(draws, self._step, self._start + _CIRCLE - end, _CIRCLE)
            for end in (0, *self._ends)
        ]
        return [before - after for before, after in pairwise(turns)]


def _cumulative(weights: Weights) -> Weights:
    """Running shares that end at exactly 1. Unlike `sum`, `cumsum` adds alike on every CPU."""
    sums = np.cumsum(weights)
    sums /= sums[-1]
    return sums


def _floor_sum(count: int, step: int, start: int, divisor: int) -> int:
    """The sum of `(start + i * step) // divisor` for i below `count`, by Euclid's algorithm."""
    total = 0
    while count:
        total += count * (count - 1) // 2 * (step // divisor) + count * (start // divisor)
        step %= divisor
        count, start = divmod(count * step + start % divisor, divisor)
        step, divisor = divisor, step
    return total
