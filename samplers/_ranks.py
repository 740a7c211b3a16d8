"""The one answer to "which rank am I?". It is never kept, since ranks may start at any time."""

import os
from typing import NamedTuple

import torch.distributed as dist

from ._checks import integer

# `SLURM_NTASKS` is left out: it is also set for a single process that `srun` did not start.
_TASK_COUNTS = "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"


class Ranks(NamedTuple):
    """A data-parallel rank and their number. Processes that share a batch are one such rank."""

    rank: int
    num_replicas: int


class Claim(NamedTuple):
    """What a caller, a framework or a sampler says of the ranks. None leaves a part open."""

    rank: int | None = None
    num_replicas: int | None = None

    @classmethod
    def checked(cls, rank: int | None, num_replicas: int | None) -> "Claim":
        count = None if num_replicas is None else integer("num_replicas", num_replicas, 1)
        if rank is not None:
            rank = integer("rank", rank, 0, count - 1) if count else integer("rank", rank, 0)
        return cls(rank, count)

    def before(self, other: "Claim") -> "Claim":
        """With whatever it leaves open taken from `other`."""
        if self.num_replicas == 1:
            return Claim(self.rank or 0, 1)
        rank = other.rank if self.rank is None else self.rank
        return Claim(rank, self.num_replicas or other.num_replicas)


def find_ranks(*claims: Claim, must_split: bool = False) -> Ranks:
    """Ask `claims` in order, then the process group, and then torchrun's variables.

    With `must_split` it raises where a guess could give several processes the same samples.
    """
    claim = Claim()
    for other in claims:
        claim = claim.before(other)
    rank, count = claim.before(_of_this_process())
    if must_split and count is None:
        for name in _TASK_COUNTS:
            if int(os.environ.get(name, 1)) > 1:
                raise ValueError(
                    f"{name} is {os.environ[name]}, and these tasks may be ranks or separate jobs: "
                    "call init_process_group first, or pass num_replicas and rank"
                )
    if must_split and rank is None and count not in (None, 1):
        raise ValueError(
            f"there are {count} ranks, and nothing says which one this is: "
            "call init_process_group first, or pass num_replicas and rank"
        )
    return Ranks(integer("rank", rank or 0, 0, (count or 1) - 1), count or 1)


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _of_this_process() -> Claim:
    if has_process_group():
        return Claim(dist.get_rank(), dist.get_world_size())
    if "WORLD_SIZE" not in os.environ:
        return Claim()
    rank = os.environ.get("RANK")
    return Claim(None if rank is None else int(rank), int(os.environ["WORLD_SIZE"]))
