"""Two simulated CUDA devices, for the tests that are marked `needs_cuda` where there is no GPU.

Everything is computed at once, on the CPU. The simulation keeps track of where each tensor would
be and of what CUDA would promise about the order of the work, and reports work whose result would
depend on timing. It shows nothing of CUDA's kernels, of nvJPEG or of speed.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pytest
import torch

from simulated_cuda import dali, streams, tensors
from simulated_cuda.streams import Machine, machine

__all__ = ["Machine", "simulate"]

_patches = pytest.MonkeyPatch()


@contextmanager
def simulate() -> Iterator[Machine]:
    """Give every thread started inside it two GPUs. On leaving, fail if `races` holds any."""
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_devices(thread):
        with tensors.Placement():  # torch keeps a mode for one thread only
            bootstrap(thread)

    machine.start()
    try:
        _patches.setattr(threading.Thread, "_bootstrap_inner", bootstrap_with_devices)
        # Torch would refuse the simulated stream before any mode saw the call.
        _patches.setattr(torch.Tensor, "record_stream", tensors.record_stream)
        streams.install(_patches)
        dali.install(_patches)
        with tensors.Placement():
            yield machine
        gc.collect(1)
    finally:
        _stop()
    assert not machine.races, "\n".join(dict.fromkeys(machine.races))


def _stop():
    machine.running = False
    _patches.undo()


os.register_at_fork(after_in_child=_stop)  # a forked worker cannot use its parent's GPU
