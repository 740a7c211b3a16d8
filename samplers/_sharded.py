"""Distributed samplers that resume on another number of ranks."""

from collections.abc import Iterator, Mapping, Sized
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any, cast

from numpy.typing import ArrayLike
from torch.utils.data import Dataset, DistributedSampler

from ._blocks import Blocks
from ._checks import checksum, integer, read_state, size_of, word
from ._permutation import Permutation
from ._ranks import Claim
from ._resumable import Cursor, ResumableSampler, Share
from ._weights import Weights, as_weights, stratified_draw


class DistributedIndexSampler(ResumableSampler[int], DistributedSampler[int]):
    """Shards itself, and is a `DistributedSampler` so that frameworks do not shard it again.

    torch's constructor is left out, since it needs the ranks at once.
    """

    def __init__(self, dataset: Sized, share: Share, settings: dict[str, int], shuffle: bool):
        ResumableSampler.__init__(self, len(dataset), share, settings)
        self.dataset = cast("Dataset[object]", dataset)
        self.shuffle, self.seed, self.drop_last = shuffle, settings["seed"], share.drop_last

    if not TYPE_CHECKING:  # In torch's class these are plain attributes.
        rank = property(lambda self: self._share.ranks.rank)
        num_replicas = property(lambda self: self._share.ranks.num_replicas)
        num_samples = property(len)

        @property
        def total_size(self):
            is_even = self._share.even or self.drop_last
            return len(self) * self.num_replicas if is_even else self._count


class ShardedSampler(DistributedIndexSampler):
    """One rank's share of each epoch. Its state loads on any rank of any world size.

    Args:
        dataset: a dataset, or its length.
        num_replicas, rank: by default the job's, as they are when the sampler is read.
        shuffle: use `ShuffleSampler`'s order instead of the dataset's.
        seed: the same on every rank.
        drop_last: leave out the last samples if they do not go round all ranks.
        even: otherwise fill that last round with repeats, so that ranks stay in step.
            Turn it off for evaluation, where each sample must count once.
        weights: one number for each sample. An epoch is then as many draws as there are samples,
            with replacement and in proportion to the weights.
        block: keep runs of this many neighbours together, and give each run to one rank.
        window: how many of a rank's runs are shuffled into each other.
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
        block: int | None = None,
        window: int = 1,
    ) -> None:
        size = size_of(dataset)
        seed = word("seed", seed)
        settings = {"size": size, "seed": seed, "shuffle": 1 if shuffle else 0}
        if weights is not None:
            self._weights = as_weights(weights, size, "sample")
            settings["weights_crc32"] = checksum(self._weights)
        if block is not None:
            if weights is not None:
                raise ValueError("weights draw single samples: leave block or weights out")
            settings |= {
                "block": integer("block", block, 1),
                "window": integer("window", window, 1),
            }
        elif window != 1:
            raise ValueError("window counts blocks: pass block too")
        sized = dataset if isinstance(dataset, Sized) else range(size)
        share = Share(Claim.checked(rank, num_replicas), drop_last, even)
        super().__init__(sized, share, settings, shuffle)

    def state_dict(self) -> dict[str, Any]:
        worlds = {"worlds": self._cursor.worlds} if "block" in self._settings else {}
        return super().state_dict() | worlds

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "block" not in self._settings or not isinstance(state_dict, Mapping):
            super().load_state_dict(state_dict)
            return
        rest = {key: value for key, value in state_dict.items() if key != "worlds"}
        epoch, position = read_state(rest, self._settings, self._count)
        try:
            worlds = tuple(
                (integer("a number of ranks", ranks, 1), integer("a position", start, 0, position))
                for ranks, start in state_dict["worlds"]
            )
        except (KeyError, TypeError):
            raise ValueError("the state's worlds must be pairs of integers") from None
        self._start_at(Cursor(epoch, position, worlds=worlds))

    def _in_blocks(self, cursor: Cursor, positions: range) -> Iterator[int]:
        settings, ranks, start = self._settings, positions.step, cursor.position
        if not cursor.worlds or cursor.worlds[-1][0] != ranks:
            cursor.worlds += ((ranks, start),)
        key = (settings["seed"], cursor.epoch) if settings["shuffle"] else None
        blocks = Blocks(self._count, settings["block"], settings["window"], key)
        for (earlier, began), (_, ended) in pairwise(cursor.worlds):
            blocks.remove(earlier, (ended - began) // earlier)
        own = blocks.stream(positions.start - start, ranks, (start - cursor.worlds[-1][1]) // ranks)
        return islice(chain(own, [positions[-1] % self._count]), len(positions))

    def _items(self, cursor: Cursor, positions: range) -> Iterator[int]:
        if "block" in self._settings:
            return self._in_blocks(cursor, positions)
        size, key = self._count, (self._settings["seed"], cursor.epoch)
        if self._settings["shuffle"]:
            order = Permutation(size, *key).stream(positions)
        else:
            order = (position % size for position in positions)
        if self._weights is None:
            return order
        drawn = stratified_draw(self._weights, *key)
        return map(drawn.item, order)
