"""Deals an epoch's positions to ranks."""

import os
from dataclasses import dataclass

import torch.distributed as dist

from ._checks import integer


@dataclass(frozen=True)
class Share:
    """One rank's part of an order that all ranks know.

    Ranks take positions in turn, and a round is one position for each. So after any number of
    rounds, the ranks together have used the start of the order and nothing else.
    """

    num_replicas: int = 1
    rank: int = 0
    drop_last: bool = False
    even: bool = True

    def positions(self, start: int, count: int) -> range:
        """This rank's positions from `start` on. Any past `count` fill the last round."""
        if self.drop_last:
            count -= (count - start) % self.num_replicas
        elif self.even:
            count += (start - count) % self.num_replicas
        return range(start + self.rank, count, self.num_replicas)


def share_of(num_replicas: int | None, rank: int | None, drop_last: bool, even: bool) -> Share:
    """Check the arguments, and take those that are `None` from the default process group."""
    grouped = dist.is_available() and dist.is_initialized()
    if num_replicas is None:
        # Guessing one rank here would silently give every process the whole dataset.
        if not grouped and os.environ.get("WORLD_SIZE", "1") != "1":
            raise ValueError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']} but there is no process group: "
                "call init_process_group first, or pass num_replicas and rank"
            )
        num_replicas = dist.get_world_size() if grouped else 1
    num_replicas = integer("num_replicas", num_replicas, 1)
    if rank is None:
        if num_replicas > 1 and not grouped:
            raise ValueError(f"num_replicas={num_replicas} needs a rank or a process group")
        rank = dist.get_rank() if num_replicas > 1 else 0
    return Share(num_replicas, integer("rank", rank, 0, num_replicas - 1), drop_last, even)
