"""Distributed samplers that resume on another number of ranks."""

from collections.abc import Iterator, Sized
from typing import cast

from numpy.typing import ArrayLike
from torch.utils.data import Dataset, DistributedSampler

from ._checks import checksum, size_of, word
from ._permutation import Permutation
from ._resumable import Cursor, ResumableSampler
from ._share import Share, share_of
from ._weights import Weights, as_weights, stratified_draw


class DistributedIndexSampler(ResumableSampler[int], DistributedSampler[int]):
    """Shards itself, and is a `DistributedSampler` so that frameworks do not shard it again."""

    def __init__(self, dataset: Sized, share: Share, settings: dict[str, int], shuffle: bool):
        ResumableSampler.__init__(self, len(dataset), share, settings)
        DistributedSampler.__init__(
            self,
            cast("Dataset[object]", dataset),
            share.num_replicas,
            share.rank,
            shuffle,
            settings["seed"],
            share.drop_last,
        )
        self.num_samples = len(self)
        if not (share.even or share.drop_last):
            self.total_size = len(dataset)


class ShardedSampler(DistributedIndexSampler):
    """One rank's share of each epoch. Its state loads on any rank of any world size.

    Args:
        dataset: a dataset, or its length.
        num_replicas, rank: by default the process group's, or a single rank without one.
        shuffle: use `ShuffleSampler`'s order instead of the dataset's.
        seed: the same on every rank.
        drop_last: leave out the last samples if they do not go round all ranks.
        even: otherwise fill that last round with repeats, so that ranks stay in step.
            Turn it off for evaluation, where each sample must count once.
        weights: one number for each sample. An epoch is then as many draws as there are samples,
            with replacement and in proportion to the weights.
    """

    _weights: Weights | None = None

    def __init__(
        self,
        dataset: Sized | int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        even: bool = True,
        weights: ArrayLike | None = None,
    ) -> None:
        size = size_of(dataset)
        seed = word("seed", seed)
        settings = {"size": size, "seed": seed, "shuffle": 1 if shuffle else 0}
        if weights is not None:
            self._weights = as_weights(weights, size, "sample")
            settings["weights_crc32"] = checksum(self._weights)
        sized = dataset if isinstance(dataset, Sized) else range(size)
        super().__init__(sized, share_of(num_replicas, rank, drop_last, even), settings, shuffle)

    def _items(self, cursor: Cursor, positions: range) -> Iterator[int]:
        size, key = self._count, (self._settings["seed"], cursor.epoch)
        if self._settings["shuffle"]:
            order = Permutation(size, *key).stream(positions)
        else:
            order = (position % size for position in positions)
        if self._weights is None:
            return order
        drawn = stratified_draw(self._weights, *key)
        return map(drawn.item, order)
