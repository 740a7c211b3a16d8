"""Batches of samples of similar length."""

import zlib
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._checks import MAX_WORD, integer
from ._permutation import Permutation, Words
from ._resumable import ResumableSampler
from ._share import share_of


class LengthGroupedBatchSampler(ResumableSampler[list[int]]):
    """Shuffled batches that need little padding, for a loader's `batch_sampler`.

    The shuffled dataset is cut into windows. Each is sorted by length and cut into batches,
    which are shuffled in turn.

    Args:
        lengths: each sample's length.
        batch_size: samples in a batch, on each rank.
        window: batches sorted together. More saves padding; fewer keeps batches more random.
        seed: with `set_epoch`, the only source of the order.
        drop_last: leave out the short batch, and last batches that do not go round all ranks.
        num_replicas, rank, even: deal whole batches to ranks, as `ShardedSampler` deals samples.
            Nothing is sharded unless `num_replicas` is given; `None` is the process group's.
    """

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
        self._lengths = _as_lengths(lengths)
        self._batch_size = integer("batch_size", batch_size, 1)
        self._window = integer("window", window, 1)
        self._seed = integer("seed", seed, 0, MAX_WORD)
        self._full, rest = divmod(len(self._lengths), self._batch_size)
        settings = {
            "size": len(self._lengths),
            "lengths_crc32": zlib.crc32(self._lengths.data),
            "batch_size": self._batch_size,
            "window": self._window,
            "seed": self._seed,
            "drop_last": 1 if drop_last else 0,
        }
        count = self._full + (1 if rest and not drop_last else 0)
        super().__init__(count, share_of(num_replicas, rank, drop_last, even), settings)

    @property
    def batch_size(self) -> int:
        """As on torch's `BatchSampler`, where frameworks look for it."""
        return self._batch_size

    @property
    def drop_last(self) -> bool:
        """As on torch's `BatchSampler`."""
        return self._share.drop_last

    def _items(self, epoch: int, positions: range) -> Iterator[list[int]]:
        order = Permutation(len(self._lengths), self._seed, epoch)
        wrapped = (position % self._count for position in positions)
        for number, run in groupby(wrapped, lambda position: position // self._window):
            first = number * self._window
            batches = self._batches(order, epoch, first)
            for position in run:
                if position < self._full:
                    yield batches[position - first].tolist()
                else:
                    # The short batch is never sorted, or drop_last would always drop long samples.
                    rest = range(self._full * self._batch_size, len(self._lengths))
                    yield order.take(rest).tolist()

    def _batches(self, order: Permutation, epoch: int, first: int) -> Words:
        """The full batches of the window that starts at batch `first`, one to a row."""
        count, size = min(self._window, self._full - first), self._batch_size
        samples = order.take(range(first * size, (first + count) * size))
        # Only a stable sort orders ties in the same way on every NumPy version and CPU.
        samples = samples[np.argsort(self._lengths[samples], kind="stable")]
        rows = Permutation(count, self._seed, epoch, first).take(range(count))
        return samples.reshape(count, size)[rows]


def _as_lengths(lengths: ArrayLike) -> NDArray[np.int64]:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"lengths must hold one integer for each sample, not {array.dtype} of shape "
            f"{array.shape}; give durations in frames or milliseconds"
        )
    array = array.astype("<i8")  # a private copy, with the same checksum on every machine
    if array.size and array.min() < 0:
        raise ValueError(f"lengths cannot be negative, but one is {array.min()}")
    return array
