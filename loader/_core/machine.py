"""Facts about the machine, and about the share of it that belongs to this rank.

A container or a job scheduler keeps its limits in Linux's control groups, which have two versions.
A limit on a group also binds the groups below it, so every group up to the root counts.
"""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from headrace.samplers._ranks import find_ranks


class Memory(NamedTuple):
    """Both are in bytes, and infinite where the system does not tell."""

    limit: float
    free: float


def usable_cores() -> int:
    """This rank's share of the cores that the container may use."""
    own = _allowed_cores(os.getpid())
    # A launcher may pin each rank to cores of its own, which are then not to be divided again.
    shared = min(len(own | _allowed_cores(os.getppid())), cpu_quota())
    return max(1, min(len(own), round(shared / local_ranks())))


def usable_memory() -> Memory:
    """This rank's share of the memory of the machine or, if that is less, of the container."""
    sizes = _sizes(Path("/proc/meminfo"))
    machine = sizes.get("MemTotal", math.inf), sizes.get("MemAvailable", math.inf)
    limits, free = zip(machine, *memory_limits(), strict=True)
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
    match read(Path("/proc/thread-self/schedstat")).split():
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
    rows = map(str.split, read(path).splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}


MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """How many cores' worth of time the process may use. Infinite without a limit."""
    least = math.inf
    for group in _groups("cpu"):
        match _words(group, "cpu.max") or _words(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                least = min(least, int(quota) / int(period))
    return least


def memory_limits() -> Iterator[tuple[int, int]]:
    """For each group that limits memory, the limit and how much of it is free, in bytes."""
    for group in _groups("memory"):
        version_2 = _words(group, "memory.max", "memory.current")
        match version_2 or _words(group, "memory.limit_in_bytes", "memory.usage_in_bytes"):
            case [limit, used] if limit.isdigit():
                # Cached files count as used, but give way. Reading a dataset soon fills the group.
                words, prefix = _words(group, "memory.stat"), "" if version_2 else "total_"
                stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                cached = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield int(limit), int(limit) - int(used) + cached


def _groups(controller: str) -> Iterator[Path]:
    """A container sees its own group as the root, so some of these folders may not exist."""
    for line in read(MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (MOUNT / controllers / folder for folder in (path, *path.parents))


def _words(group: Path, *names: str) -> list[str]:
    return [word for name in names for word in read(group / name).split()]


def read(path: Path) -> str:
    """The text of one of the kernel's files, or nothing on a system that lacks it."""
    try:
        return path.read_text()
    except OSError:
        return ""
