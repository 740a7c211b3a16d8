"""CPU time and memory of a whole process tree, on Linux."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# Workers may exit, and descriptors close, between being listed and being read.
GONE = (psutil.Error, OSError)


class Memory(NamedTuple):
    """In bytes."""

    pss: int
    with_unmapped: int
    """PSS misses shared memory that is open but not mapped, as torch's batches in flight are."""


def tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


def cpu_seconds() -> float:
    """The CPU time of this process and its descendants, living or not."""
    total = 0.0
    for process in tree(psutil.Process()):
        with suppress(*GONE):
            times = process.cpu_times()
            # This is the clock that clock_getcpuclockid(3) names. /proc counts in 10 ms ticks.
            own = time.clock_gettime(~process.pid << 3 | 2)
            total += own + times.children_user + times.children_system
    return total


def memory(trial: psutil.Process) -> Memory:
    """The memory of a trial's process and its descendants."""
    # The server that forked the trial bears part of the cost of the pages that they share.
    server = _rollup(trial.ppid())
    pss = server["Pss"] - server["Private_Clean"] - server["Private_Dirty"]
    mapped = 0
    opened: dict[tuple[int, int], int] = {}
    for process in tree(trial):
        with suppress(*GONE):
            sizes = _rollup(process.pid)
            pss += sizes.get("Pss", 0)
            mapped += sizes.get("Pss_Shmem", 0)
            opened |= _open_shared_memory(process.pid)
    return Memory(pss, pss + max(0, sum(opened.values()) - mapped))


def _rollup(pid: int) -> dict[str, int]:
    rows = map(str.split, Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return {name.rstrip(":"): int(kibibytes) * 1024 for name, kibibytes, _ in rows}


def _open_shared_memory(pid: int) -> dict[tuple[int, int], int]:
    sizes = {}
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        path = f"/proc/{pid}/fd/{descriptor}"
        with suppress(*GONE):
            if os.readlink(path).startswith(("/dev/shm/", "/memfd:")):
                stat = os.stat(path)
                sizes[stat.st_dev, stat.st_ino] = stat.st_blocks * 512
    return sizes
