"""Batches of a fixed number of samples, which are of similar length."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ._batching import Batches, LengthBatchSampler, Order, as_lengths
from ._checks import checksum, integer, word
from ._permutation import Indices, Permutation
from ._ranks import Claim
from ._resumable import Share


class LengthGroupedBatchSampler(LengthBatchSampler):
    """Shuffled batches that need little padding, for a loader's `batch_sampler`.

    The shuffled dataset is cut into windows. Each is sorted by length and cut into batches,
    which are shuffled in turn.

    Args:
        lengths: each sample's length.
        batch_size: samples in a batch, on each rank.
        window: batches sorted together. More saves padding; fewer keeps batches more random.
        seed: with the epoch, the only source of the order.
        drop_last: leave out the short batch, and last batches that do not go round all ranks.
        num_replicas, rank, even: deal whole batches to ranks, as `ShardedSampler` deals samples.
            Nothing is sharded unless `num_replicas` is given; `None` is the job's.
    """

    _SIZE_KEY = "batch_size"

    def __init__(
        self,
        lengths: ArrayLike,
        batch_size: int,
        *,
        window: int = 50,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = 1,
        rank: int | None = None,
        even: bool = True,
    ) -> None:
        self._lengths = as_lengths(lengths)
        settings = {
            "size": len(self._lengths),
            "lengths_crc32": checksum(self._lengths),
            "batch_size": integer("batch_size", batch_size, 1),
            "window": integer("window", window, 1),
            "seed": word("seed", seed),
            "drop_last": 1 if drop_last else 0,
        }
        count = _count(len(self._lengths), settings["batch_size"], drop_last)
        share = Share(Claim.checked(rank, num_replicas), drop_last, even)
        super().__init__(count, share, settings)

    @property
    def batch_size(self) -> int:
        """Frameworks look for this, since torch's `BatchSampler` has it."""
        return self._settings["batch_size"]

    def _cut(self, order: Order, size: int, epoch: int) -> Batches:
        key = self._settings["seed"], epoch
        return _Windows(self._lengths, order, size, self._settings["window"], self.drop_last, key)


@dataclass
class _Windows:
    """An epoch's batches. Only the window that is being read is sorted."""

    lengths: Indices
    order: Order
    batch_size: int
    window: int
    drop_last: bool
    key: tuple[int, int]
    _sorted: tuple[int, Indices] | None = None  # a window's first position, and its batches

    def __len__(self) -> int:
        return _count(len(self.order), self.batch_size, self.drop_last)

    def __getitem__(self, position: int) -> Indices:
        full = len(self.order) // self.batch_size
        if position == full:
            # The short batch is never sorted, or drop_last would always drop long samples.
            return self.order[full * self.batch_size :]
        first = position - position % self.window
        if self._sorted is None or self._sorted[0] != first:
            self._sorted = first, self._sort(first, min(self.window, full - first))
        return self._sorted[1][position - first, :]

    def _sort(self, first: int, count: int) -> Indices:
        """The `count` batches from position `first` on, one to a row."""
        samples = self.order[first * self.batch_size : (first + count) * self.batch_size]
        # Only a stable sort orders ties in the same way on every NumPy version and CPU.
        samples = samples[np.argsort(self.lengths[samples], kind="stable")]
        return samples.reshape(count, self.batch_size)[Permutation(count, *self.key, first)[:]]


def _count(samples: int, batch_size: int, drop_last: bool) -> int:
    return samples // batch_size if drop_last else -(-samples // batch_size)
