"""torch's samplers, and five that resume at once from a small state."""

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ._budget import TokenBudgetBatchSampler
from ._grouped import LengthGroupedBatchSampler
from ._mixture import MixtureSampler
from ._sharded import ShardedSampler
from ._shuffle import ShuffleSampler

__all__ = [
    "BatchSampler",
    "DistributedSampler",
    "LengthGroupedBatchSampler",
    "MixtureSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "ShardedSampler",
    "ShuffleSampler",
    "SubsetRandomSampler",
    "TokenBudgetBatchSampler",
    "WeightedRandomSampler",
]
