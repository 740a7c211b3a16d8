"""Fits samples into as few batches as a budget allows.

The work is done on buckets of samples of nearly one length, longest first. `costs` is the longest
length in each bucket, and `counts` its number of samples. A `fill` function returns the bucket of
every sample of one batch after another, and the size of each batch.

Saved states rely on the results, so no step here may ever change.
"""

import numpy as np

from ._permutation import GOLDEN, Indices

# Without padding, lengths share a bucket if these many leading bits agree: under 1% apart.
_LEADING_BITS = 8
# One choice of buckets serves at most one in this many of the batches that remain to be filled.
_VARIETY = 256


def buckets(lengths: Indices, budget: int, padded: bool) -> tuple[Indices, Indices]:
    """Each sample's bucket, and each bucket's cost."""
    lengths = np.maximum(lengths, 1)
    if padded:
        keys = budget // lengths  # samples are interchangeable if as many of them fill a batch
    else:
        spare_bits = np.maximum(np.frexp(lengths)[1] - _LEADING_BITS, 0)
        keys = -(lengths >> spare_bits << spare_bits)
    distinct = np.unique(keys)
    bucket_of = np.searchsorted(distinct, keys)
    costs = np.zeros(len(distinct), np.int64)
    np.maximum.at(costs, bucket_of, lengths)
    # NumPy sorts integers of up to 16 bits in linear time.
    return bucket_of.astype(np.min_scalar_type(len(distinct))), costs


def fill_padded(costs: Indices, counts: Indices, budget: int) -> tuple[Indices, Indices]:
    """Each batch takes the longest samples that are left, which gives the fewest batches."""
    starts, start = [], 0
    for capacity, end in zip((budget // costs).tolist(), np.cumsum(counts).tolist(), strict=True):
        starts.append(np.arange(start, end, capacity))
        start += len(starts[-1]) * capacity
    return np.repeat(np.arange(len(counts)), counts), np.diff(np.hstack([*starts, counts.sum()]))


def fill_unpadded(costs: Indices, counts: Indices, budget: int) -> tuple[Indices, Indices]:
    """Chooses the buckets for one batch at a time, and repeats a choice where batches are many."""
    left = counts.copy()
    members, sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    while left.any():
        taken = _fill_one(costs, left, budget, phase=len(sizes) * GOLDEN % 2**64)
        used = np.flatnonzero(taken)
        wanted = max(1, int(left @ costs) // budget // _VARIETY)
        repeats = min(wanted, int((left[used] // taken[used]).min()))
        left -= taken * repeats
        members.append(np.tile(np.repeat(used, taken[used]), repeats))
        sizes.append(np.full(repeats, taken.sum()))
    return np.concatenate(members), np.concatenate(sizes)


def _fill_one(costs: Indices, counts: Indices, budget: int, phase: int) -> Indices:
    """How many samples of each bucket one batch takes.

    It takes the longest, which is the hardest to place; then a fair sample of the rest; and last
    the two that fill it best.
    """
    left, room = counts.copy(), budget
    chosen = np.flatnonzero(left)[:1]
    while True:
        np.subtract.at(left, chosen, 1)
        room -= int(costs[chosen].sum())
        fitting = np.flatnonzero((left > 0) & (costs <= room))
        if not len(fitting):
            return counts - left
        prices, stock = costs[fitting], left[fitting]
        number, total = int(stock.sum()), int(stock @ prices)
        # This leaves room for about two samples of the mean length.
        if (draws := min(number, (2 * room * number // total - 3) // 2)) > 0:
            spaced = (np.arange(draws) * number + (phase * number >> 64)) // draws
            picks = np.searchsorted(np.cumsum(stock), spaced, side="right")
            picks = picks[np.cumsum(prices[picks]) <= room]
        else:
            picks = _best_pair(prices, stock, room)
        chosen = fitting[picks]


def _best_pair(costs: Indices, counts: Indices, room: int) -> Indices:
    """The two buckets, or the one, whose samples leave the least room."""
    first = np.arange(len(costs))
    # Its partner is the longest that fits beside it, is no longer than it, and is another sample.
    second = np.maximum(np.searchsorted(-costs, costs - room), first + (counts == 1))
    waste = room - costs - np.append(costs, 0)[second]
    # Among the best, take from the buckets with the most to spare.
    best = np.flatnonzero(waste == waste.min())
    spare = np.minimum(counts[best], np.append(counts, counts.max())[second[best]])
    pair = np.array([first, second])[:, best[spare.argmax()]]
    return pair[pair < len(costs)]
