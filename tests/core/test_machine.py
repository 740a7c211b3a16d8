"""This rank's share of the machine, under the files and variables that containers set."""

import os

import pytest
import torch

from headrace._core import machine

GIB = 2**30
LAUNCHERS = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"]


@pytest.fixture(autouse=True)
def container(tmp_path, monkeypatch):
    """Sixteen cores, and a function that writes the control groups."""
    monkeypatch.setattr(machine, "MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    for name in [*LAUNCHERS, "WORLD_SIZE"]:
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 16),
        ({"cgroup": "0::/", "cpu.max": "400000 100000"}, 4),
        ({"cgroup": "0::/", "cpu.max": "20000 100000"}, 1),
        ({"cgroup": "0::/a/b", "a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        *(
            (
                {
                    "cgroup": "4:cpuset:/\n3:cpu,cpuacct:/docker/f00",
                    "cpu,cpuacct/cpu.cfs_quota_us": quota,
                    "cpu,cpuacct/cpu.cfs_period_us": 50000,
                },
                cores,
            )
            for quota, cores in [(-1, 16), (100000, 2)]
        ),
    ],
)
def test_a_cpu_quota_bounds_the_cores(container, files, cores):
    container(files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize("name", LAUNCHERS)
def test_ranks_divide_the_cores_unless_each_is_pinned(monkeypatch, name):
    monkeypatch.setenv(name, "4")
    assert machine.usable_cores() == 4
    ours = os.getpid()
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(4 if pid == ours else 16)))
    assert machine.usable_cores() == 4


def test_without_a_launchers_word_each_gpu_has_a_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert machine.local_ranks() == 1
    monkeypatch.setenv("WORLD_SIZE", "32")
    assert machine.local_ranks() == 8


@pytest.mark.parametrize(
    "files",
    [
        {
            "cgroup": "0::/job/step",
            "job/step/memory.max": "max",
            "job/step/memory.current": 0,
            "job/memory.max": GIB,
            "job/memory.current": GIB,
            "job/memory.stat": f"anon 1\nactive_file {GIB // 8}\ninactive_file {GIB // 8}",
        },
        {
            "cgroup": "4:memory:/job",
            "memory/job/memory.limit_in_bytes": GIB,
            "memory/job/memory.usage_in_bytes": GIB,
            "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB // 4}",
        },
    ],
)
def test_cached_files_count_as_free_memory_and_ranks_divide_it(container, monkeypatch, files):
    container(files)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert machine.usable_memory() == (GIB / 2, GIB / 8)


def test_private_memory_grows_with_what_a_process_writes():
    before = machine.private_bytes(os.getpid())
    kept = b"x" * 2**26
    assert machine.private_bytes(os.getpid()) - before > len(kept) / 2
