"""Random numbers and permutations that can be read at any position.

Saved states rely on these orders: no constant or step here may ever change. They use wrapping
64-bit arithmetic alone, since NumPy and torch do not promise stable random streams.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]
Indices = NDArray[np.int64]

GOLDEN = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio
BLOCK = 8192  # positions computed at once: enough to amortise NumPy's calls, and few to cache
_FIRST_BLOCK = 256

# A Feistel network mixes poorly when its halves have few bits, so small ranges are sorted by hash.
_SORT_LIMIT = 4096
_ROUNDS = 8

_GOLDEN = np.uint64(GOLDEN)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_1, _27, _30, _31, _32 = (np.uint64(bits) for bits in (1, 27, 30, 31, 32))


class Permutation:
    """One order of `range(size)`, chosen by a key of any number of 64-bit words."""

    def __init__(self, size: int, *key: int) -> None:
        self._size = size
        self._table: Indices | None = None
        if size <= _SORT_LIMIT:
            self._table = np.argsort(random_words(size, size, *key), kind="stable")
        else:
            self._round_keys = random_words(_ROUNDS, size, *key)[:, None]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> Indices:
        blocks = [self._take(block) for block in blocks_of(range(self._size)[part])]
        return np.concatenate(blocks) if blocks else np.empty(0, np.int64)

    def stream(self, positions: range) -> Iterator[int]:
        """The values at `positions`, which wrap around the end."""
        for block in growing_blocks(positions):
            yield from self._take(block).tolist()

    def _take(self, positions: range) -> Indices:
        # np.arange(start, stop, step) counts in floating point, which miscounts huge ranges.
        at = np.arange(len(positions), dtype=np.uint64) * np.uint64(positions.step)
        at = (at + np.uint64(positions.start)) % np.uint64(self._size)
        if self._table is not None:
            return self._table[at.view(np.int64)]
        return _permute(at, _grids([self._size]), self._round_keys).view(np.int64)


class Reshuffled:
    """Several ranges, each gone through again and again, in a new order for every pass."""

    def __init__(self, sizes: Sequence[int], seed: int) -> None:
        self._grids = _grids(sizes)
        self._keys = random_words(len(sizes), seed)

    def take(self, ranges: Indices, passes: Words, positions: Words) -> Indices:
        """For each i, the value at `positions[i]` of pass `passes[i]` over range `ranges[i]`."""
        keys = _mix(self._keys[ranges] + _GOLDEN * passes)
        round_keys = _mix(keys + _GOLDEN * np.arange(_ROUNDS, dtype=np.uint64)[:, None])
        return _permute(positions, self._grids[:, ranges], round_keys).view(np.int64)


def random_words(count: int, *key: int) -> Words:
    """The first `count` numbers of the SplitMix64 sequence that `key` chooses."""
    state = np.zeros(1, np.uint64)
    for word in key:
        state = _mix(state + _GOLDEN + np.uint64(word))
    return _mix(state + _GOLDEN * np.arange(count, dtype=np.uint64))


def blocks_of(positions: range, size: int = BLOCK) -> Iterator[range]:
    return (positions[start : start + size] for start in range(0, len(positions), size))


def growing_blocks(positions: range) -> Iterator[range]:
    """Blocks of which the first is small, so that the first value comes soon."""
    return chain(blocks_of(positions[:_FIRST_BLOCK]), blocks_of(positions[_FIRST_BLOCK:]))


def _grids(sizes: Sequence[int]) -> Words:
    """Lays each range out as a nearly square grid: its size, its column's bits, and its rows."""
    bits = [size.bit_length() // 2 for size in sizes]
    rows = [-(-size >> shift) for size, shift in zip(sizes, bits, strict=True)]
    return np.array([sizes, bits, rows], np.uint64)


def _permute(values: Words, grids: Words, round_keys: Words) -> Words:
    """A Feistel network. `grids` and `round_keys` have a column for each value, or one for all."""
    size, bits, rows = grids
    mask = (_1 << bits) - _1
    row = values >> bits
    column: Words = values & mask
    for row_key, column_key in zip(round_keys[::2], round_keys[1::2], strict=True):
        row += ((_mix(column + row_key) >> _32) * rows) >> _32
        row = np.minimum(row, row - rows)  # modulo `rows`, without a division
        column ^= _mix(row + column_key) & mask
    column |= row << bits
    # A grid overhangs its range by less than a row. Values that land there go round again.
    if (outside := np.flatnonzero(column >= size)).size:
        own = outside if len(size) > 1 else slice(None)
        column[outside] = _permute(column[outside], grids[:, own], round_keys[:, own])
    return column


def _mix(words: Words) -> Words:
    """SplitMix64's finaliser. It overwrites its argument."""
    words ^= words >> _30
    words *= _FIRST
    words ^= words >> _27
    words *= _SECOND
    words ^= words >> _31
    return words
