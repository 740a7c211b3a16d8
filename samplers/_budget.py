"""Batches of as many samples as fit a budget of tokens."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from . import _bin_packing
from ._batching import Batches, LengthBatchSampler, Order, as_lengths
from ._checks import checksum, integer, word
from ._permutation import Indices, Permutation
from ._ranks import Claim
from ._resumable import Cursor, Share

_MAX_TOKENS = 2**32  # which keeps the sum of all lengths inside an int64


class TokenBudgetBatchSampler(LengthBatchSampler):
    """Shuffled batches of at most `max_tokens` each, for a loader's `batch_sampler`.

    Every epoch has the same number of batches, and holds each sample once.

    Args:
        lengths: each sample's length, in tokens or frames. An empty sample counts as 1.
        max_tokens: the budget of a batch, on each rank.
        padded: a batch costs its number of samples times its longest, and holds samples of similar
            length. Otherwise it costs the sum of its lengths, and mixes long and short.
        seed: with the epoch, the only source of the order.
        num_replicas, rank: deal whole batches to ranks. Nothing is sharded unless `num_replicas`
            is given; `None` is the job's.
        drop_last: leave out the last batches if they do not go round all ranks.
        even: otherwise split those batches until they do, so that ranks stay in step.
    """

    _SIZE_KEY = "max_tokens"

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int,
        *,
        padded: bool = True,
        seed: int = 0,
        num_replicas: int | None = 1,
        rank: int | None = None,
        drop_last: bool = False,
        even: bool = True,
    ) -> None:
        self._lengths = as_lengths(lengths)
        share = Share(Claim.checked(rank, num_replicas), drop_last, even)
        self._settings = {
            "size": len(self._lengths),
            "lengths_crc32": checksum(self._lengths),
            "max_tokens": integer("max_tokens", max_tokens, 1, _MAX_TOKENS),
            "padded": 1 if padded else 0,
            "seed": word("seed", seed),
        }
        super().__init__(len(self._batches(Cursor(0))), share, self._settings)

    def _cut(self, order: Order, size: int, epoch: int) -> Batches:
        if (over := np.flatnonzero(self._lengths > size)).size:
            raise ValueError(
                f"sample {over[0]} has length {self._lengths[over[0]]}, which is over max_tokens="
                f"{size} ({over.size} in all): shorten or remove such samples, or raise it"
            )
        key = self._settings["seed"], epoch
        return _Filled(self._lengths, order, size, bool(self._settings["padded"]), key)

    def _items(self, cursor: Cursor, positions: range) -> Iterator[list[int]]:
        batches, ranks = self._batches(cursor), positions.step
        rank = positions.start - cursor.position
        for position in positions:
            first = position - rank  # of this round
            if first + ranks <= len(batches) or not self._share.even:
                yield batches[position].tolist()
            else:
                last_round = [batches[at].tolist() for at in range(first, len(batches))]
                yield _spread(last_round, ranks)[rank]


class _Filled:
    """An epoch's batches.

    Samples of nearly one length form a bucket. How many samples of each bucket a batch takes
    follows from the lengths alone, and which ones they are from the epoch's order.
    """

    def __init__(
        self, lengths: Indices, order: Order, budget: int, padded: bool, key: tuple[int, int]
    ) -> None:
        self._order, self._key = order, key
        self._buckets, costs = _bin_packing.buckets(lengths, budget, padded)
        members = self._buckets if len(order) == len(lengths) else self._buckets[order[:]]
        fill = _bin_packing.fill_padded if padded else _bin_packing.fill_unpadded
        slots, sizes = fill(costs, np.bincount(members, minlength=len(costs)), budget)
        self._slots = slots.astype(self._buckets.dtype)  # the bucket of each place in each batch
        self._bounds = np.concatenate([[0], np.cumsum(sizes)])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, position: int) -> Indices:
        batch = self._shuffled[position]
        return self._samples[self._bounds[batch] : self._bounds[batch + 1]]

    @cached_property
    def _shuffled(self) -> Indices:
        return Permutation(len(self), *self._key, 0)[:]

    @cached_property
    def _samples(self) -> Indices:
        """The samples of one batch after another."""
        order = self._order[:]
        by_bucket = order[np.argsort(self._buckets[order], kind="stable")]
        samples = np.empty_like(by_bucket)
        samples[np.argsort(self._slots, kind="stable")] = by_bucket
        return samples


def _spread(batches: list[list[int]], ranks: int) -> list[list[int]]:
    """Halve the largest batch until each rank has one. Batches repeat if samples are too few."""
    while len(batches) < ranks and len(largest := max(batches, key=len)) > 1:
        batches.remove(largest)
        batches += largest[::2], largest[1::2]
    return [batches[rank % len(batches)] for rank in range(ranks)]
