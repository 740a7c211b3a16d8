"""torch's samplers, and three that resume from a small state."""

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ._grouped import LengthGroupedBatchSampler
from ._sharded import ShardedSampler
from ._shuffle import ShuffleSampler

__all__ = [
    "BatchSampler",
    "DistributedSampler",
    "LengthGroupedBatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "ShardedSampler",
    "ShuffleSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]
