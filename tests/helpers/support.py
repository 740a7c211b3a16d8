"""Helpers that tests of every kind share."""

import os
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

ROOT = Path(__file__).parents[2]
# Other people's images, which are never committed. Tests that need them skip where they are absent.
SHARED_IMAGES = ROOT.parent / "shared" / "images"

# These tests run on the machine's GPUs, or on simulated ones where it has none.
needs_cuda = pytest.mark.cuda(devices=1)
needs_two_gpus = pytest.mark.cuda(devices=2)
# These read the simulation's records, through the `gpu` fixture.
needs_simulated_cuda = pytest.mark.cuda(devices=None)
needs_shared_images = pytest.mark.skipif(not SHARED_IMAGES.is_dir(), reason="needs shared/images")


def assert_same(ours, theirs):
    """Equal values, types and structure, bit for bit."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(theirs, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_same(mine, other)
    else:
        assert ours == theirs


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def running():
    """The worker processes, loader threads and shared buffers that this process has now."""
    # These stay until exit. Short names would also match a pytest command, and so forked workers.
    helpers = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
    processes = []
    for child in psutil.Process().children():
        try:
            if not any(helper in " ".join(child.cmdline()) for helper in helpers):
                processes.append(f"process {child.pid}")
        except psutil.ZombieProcess:
            processes.append(f"zombie {child.pid}")
        except psutil.NoSuchProcess:
            pass
    threads = [t.name for t in threading.enumerate() if t.name.startswith("headrace")]
    maps = Path("/proc/self/maps").read_text().splitlines()
    buffers = [f"buffer {line.split()[4]}" for line in maps if "memfd:headrace" in line]
    return sorted(processes + threads + buffers)


def run_python(script, *arguments, timeout=100, check=True, **options):
    """Run a script's file or its text in a new interpreter."""
    source = [str(script)] if isinstance(script, os.PathLike) else ["-c", textwrap.dedent(script)]
    command = [sys.executable, *source, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
