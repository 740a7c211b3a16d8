"""A distributed sampler that resumes on another number of ranks."""

from collections.abc import Iterator, Sized
from typing import Any, cast

from torch.utils.data import DistributedSampler

from ._checks import MAX_WORD, integer, size_of
from ._permutation import Permutation
from ._resumable import ResumableSampler
from ._share import share_of


# Frameworks shard any sampler that is not a DistributedSampler, which here would be a second time.
class ShardedSampler(ResumableSampler[int], DistributedSampler[int]):
    """One rank's share of each epoch. Its state loads on any rank of any world size.

    Args:
        dataset: a dataset, or its length.
        num_replicas, rank: by default the process group's, or a single rank without one.
        shuffle: deal `ShuffleSampler`'s order instead of the dataset's.
        seed: the same on every rank.
        drop_last: leave out the last samples if they do not go round all ranks.
        even: otherwise fill that last round with repeats, so that ranks stay in step.
            Turn it off for evaluation, where each sample must count once.
    """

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
    ) -> None:
        size = size_of(dataset)
        seed = integer("seed", seed, 0, MAX_WORD)
        share = share_of(num_replicas, rank, drop_last, even)
        settings = {"size": size, "seed": seed, "shuffle": 1 if shuffle else 0}
        ResumableSampler.__init__(self, size, share, settings)
        sized = cast(Any, dataset if isinstance(dataset, Sized) else range(size))
        DistributedSampler.__init__(
            self, sized, share.num_replicas, share.rank, shuffle, seed, drop_last
        )
        self.num_samples = len(self)
        if not (even or drop_last):
            self.total_size = size

    def _items(self, epoch: int, positions: range) -> Iterator[int]:
        size = self._count
        if self._settings["shuffle"]:
            return Permutation(size, self._settings["seed"], epoch).stream(positions)
        return (position % size for position in positions)
