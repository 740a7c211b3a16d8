"""Reads the limits that a container or a job scheduler has put on this process.

Linux keeps them in control groups, which have two versions. A limit on a group also binds the
groups below it, so every group up to the root counts.
"""

import math
from collections.abc import Iterator
from pathlib import Path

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
