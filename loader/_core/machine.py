"""Facts about the machine, and about the share of it that belongs to this rank."""

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from headrace._core import cgroups
from headrace.samplers._ranks import find_ranks


class Memory(NamedTuple):
    """Both are in bytes, and infinite where the system does not tell."""

    limit: float
    free: float


def usable_cores() -> int:
    """This rank's share of the cores that the container may use."""
    own = _allowed_cores(os.getpid())
    # A launcher may pin each rank to cores of its own, which are then not to be divided again.
    shared = min(len(own | _allowed_cores(os.getppid())), cgroups.cpu_quota())
    return max(1, min(len(own), round(shared / local_ranks())))


def usable_memory() -> Memory:
    """This rank's share of the memory of the machine or, if that is less, of the container."""
    sizes = _sizes(Path("/proc/meminfo"))
    machine = sizes.get("MemTotal", math.inf), sizes.get("MemAvailable", math.inf)
    limits, free = zip(machine, *cgroups.memory_limits(), strict=True)
    return Memory(min(limits) / local_ranks(), min(free) / local_ranks())


def local_ranks() -> int:
    """How many ranks share the machine. If the launcher does not say, each GPU has one."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if (value := os.environ.get(name, "")).isdigit():
            return max(1, int(value))
    _, world_size = find_ranks()
    return min(world_size, torch.cuda.device_count() or world_size) if world_size > 1 else 1


def private_bytes(pid: int) -> int:
    """The memory that ending a worker would free. That leaves out what a fork still shares."""
    sizes = _sizes(Path(f"/proc/{pid}/smaps_rollup"))
    return sizes.get("Private_Dirty", 0) + sizes.get("Pss_Shmem", 0)


def queued_seconds() -> float:
    """How long the calling thread has waited for a core since it started."""
    match cgroups.read(Path("/proc/thread-self/schedstat")).split():
        case [_, nanoseconds, _]:
            return int(nanoseconds) / 1e9
    return 0.0


def cuda_setter() -> Callable[[], None]:
    """A function that gives the thread that calls it this thread's CUDA device and stream.

    A new thread starts on GPU 0, where any use of CUDA would cost a context, on every rank.
    """
    if not torch.cuda.is_initialized():
        return lambda: None
    return partial(torch.cuda.set_stream, torch.cuda.current_stream())


def _allowed_cores(pid: int) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def _sizes(path: Path) -> dict[str, int]:
    """Reads lines such as `MemTotal: 1024 kB`."""
    rows = map(str.split, cgroups.read(path).splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}
