"""Draws from the parts of a `ConcatDataset` by weight."""

from collections.abc import Iterable, Iterator, Sized
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import ConcatDataset

from ._checks import MAX_WORD, checksum, integer, size_of, word
from ._permutation import BLOCK, Indices, Reshuffled, blocks_of
from ._ranks import Claim
from ._resumable import Cursor, Share
from ._sharded import DistributedIndexSampler
from ._weights import Interleaving, as_weights


class MixtureSampler(DistributedIndexSampler):
    """Indices into a `ConcatDataset`, whose parts come in fixed proportions.

    Each part is shuffled, used up, and shuffled again. An epoch goes on where the one before it
    ended, so a large part with a small weight is covered over several epochs without a repeat.

    Args:
        sizes: the `ConcatDataset`, its parts, or their lengths.
        weights: each part's share of the samples, in any scale. A part of weight 0 is left out.
        num_samples: the length of an epoch over all ranks. By default, the sum of the sizes.
        seed, num_replicas, rank, drop_last, even: as for `ShardedSampler`.
    """

    def __init__(
        self,
        sizes: ConcatDataset[object] | Iterable[Sized | int],
        weights: ArrayLike,
        *,
        num_samples: int | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
        even: bool = True,
    ) -> None:
        self._sizes = _as_sizes(sizes.datasets if isinstance(sizes, ConcatDataset) else sizes)
        shares = as_weights(weights, len(self._sizes), "part")
        for part, size in enumerate(self._sizes):
            if shares[part] and not size:
                raise ValueError(f"part {part} is empty, so its weight must be 0")
        total = integer("the sum of the sizes", sum(self._sizes), 0)
        count = total if num_samples is None else integer("num_samples", num_samples, 0)
        seed = word("seed", seed)
        self._interleaving = Interleaving(shares, seed)
        self._orders = Reshuffled(self._sizes, seed)
        settings = {
            "size": count,
            "sizes_crc32": checksum(np.array(self._sizes, np.int64)),
            "weights_crc32": checksum(shares),
            "seed": seed,
        }
        share = Share(Claim.checked(rank, num_replicas), drop_last, even)
        super().__init__(range(count), share, settings, shuffle=True)

    def _items(self, cursor: Cursor, positions: range) -> Iterator[int]:
        step = positions.step
        starts = np.array([0, *accumulate(self._sizes)], np.int64)
        sizes = np.maximum(np.diff(starts), 1).astype(np.uint64)
        # Draws are numbered across epochs. Each part is `used` samples into pass number `passes`.
        draw = cursor.epoch * self._count + positions.start
        had = list(map(divmod, self._interleaving.counts(draw), sizes.tolist()))
        passes = np.array([number & MAX_WORD for number, _ in had], np.uint64)
        used = np.array([rest for _, rest in had], np.uint64)

        # The other ranks' draws use up the parts too, so they are counted but not looked up.
        for block in blocks_of(positions, max(1, min(BLOCK, 16 * BLOCK // step))):
            drawn = self._interleaving.sources(draw, len(block) * step)
            counts = np.bincount(drawn, minlength=len(sizes))
            parts, earlier = drawn[::step], _occurrences(drawn, counts)[::step]
            more, at = np.divmod(used[parts] + earlier.astype(np.uint64), sizes[parts])
            yield from (starts[parts] + self._orders.take(parts, passes[parts] + more, at)).tolist()
            more, used = np.divmod(used + counts.astype(np.uint64), sizes)
            passes += more
            draw += len(drawn)


def _as_sizes(parts: object) -> list[int]:
    if hasattr(parts, "tolist"):  # an element of a tensor has a `__len__`, which raises
        parts = parts.tolist()
    if not isinstance(parts, Iterable):
        raise ValueError(f"sizes must be a ConcatDataset or a length for each part, not {parts!r}")
    return [
        size_of(part) if isinstance(part, Sized) else integer(f"sizes[{number}]", part, 0)
        for number, part in enumerate(parts)
    ]


def _occurrences(values: Indices, counts: Indices) -> Indices:
    """For each value, how often it has come before. `counts` is their `bincount`."""
    narrow = values.astype(np.min_scalar_type(len(counts)))  # which NumPy sorts in linear time
    within_runs = np.arange(len(values)) - np.repeat(np.cumsum(counts) - counts, counts)
    occurrences = np.empty_like(values)
    occurrences[np.argsort(narrow, kind="stable")] = within_runs
    return occurrences
