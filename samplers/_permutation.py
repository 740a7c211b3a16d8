"""A keyed permutation that can be read at any position.

Saved states rely on this order: no constant or step here may ever change. It uses wrapping
64-bit arithmetic alone, since NumPy and torch do not promise stable random streams.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

# A Feistel network mixes poorly when its halves have few bits, so small ranges are sorted by hash.
_SORT_LIMIT = 4096
_ROUNDS = 8
_BLOCK = 8192  # amortises NumPy's calls and stays in the cache

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_27, _30, _31, _32 = (np.uint64(bits) for bits in (27, 30, 31, 32))


class Permutation:
    """One order of `range(size)`, chosen by a key of any number of 64-bit words."""

    def __init__(self, size: int, *key: int) -> None:
        state = np.zeros(1, np.uint64)
        for word in (size, *key):
            state = _mix(state + _GOLDEN + np.uint64(word))
        small = size <= _SORT_LIMIT
        self._keys = _mix(state + _GOLDEN * np.arange(size if small else _ROUNDS, dtype=np.uint64))
        self._table = np.argsort(self._keys, kind="stable").astype(np.uint64) if small else None
        self._size = np.uint64(size)
        bits = size.bit_length() // 2
        self._bits, self._mask = np.uint64(bits), np.uint64((1 << bits) - 1)
        self._rows = np.uint64(-(-size >> bits))

    def take(self, positions: range) -> Words:
        """The values at `positions`, which wrap around the end."""
        # np.arange(start, stop, step) counts in floating point, which miscounts huge ranges.
        at = np.arange(len(positions), dtype=np.uint64) * np.uint64(positions.step)
        at = (at + np.uint64(positions.start)) % self._size
        if self._table is not None:
            return self._table[at.astype(np.intp)]
        values = self._encrypt(at)
        # The network's grid overhangs `size` by less than a row: walk the cycle back inside.
        while (outside := np.flatnonzero(values >= self._size)).size:
            values[outside] = self._encrypt(values[outside])
        return values

    def stream(self, positions: range) -> Iterator[int]:
        """As `take`, computed a block at a time."""
        for start in range(0, len(positions), _BLOCK):
            yield from self.take(positions[start : start + _BLOCK]).tolist()

    def _encrypt(self, values: Words) -> Words:
        row, column = values >> self._bits, values & self._mask
        for row_key, column_key in self._keys.reshape(-1, 2):
            row += ((_mix(column + row_key) >> _32) * self._rows) >> _32
            row = np.minimum(row, row - self._rows)  # modulo `rows`, without a division
            column ^= _mix(row + column_key) & self._mask
        column |= row << self._bits
        return column


def _mix(words: Words) -> Words:
    """SplitMix64's finaliser. Overwrites its argument."""
    words ^= words >> _30
    words *= _FIRST
    words ^= words >> _27
    words *= _SECOND
    words ^= words >> _31
    return words
