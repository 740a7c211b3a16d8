"""Shared buffers, as both sides see them."""

import os
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Without these, bytes travel inside the messages.
CAN_SHARE = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")

# Anything shorter is copied to the receiver's heap, so that a kept label holds no buffer.
SMALL_BYTES = 32 * 1024

# Some bytes: themselves, or their (buffer id, offset, length).
Block = bytes | tuple[int, int, int]


class Manifest(NamedTuple):
    """What one message does to the set of buffers."""

    added: list[tuple[int, int]]  # the id and size for each descriptor that comes with it
    dropped: list[int]
    lent: list[int]


def map_file(descriptor: int, size: int) -> Bytes:
    """Map a file. Unlike the `mmap` module, torch keeps no descriptor open for the mapping."""
    path = f"/proc/self/fd/{descriptor}"
    try:
        return torch.from_file(
            path, shared=True, size=size, dtype=torch.uint8, device="cpu"
        ).numpy()
    except RuntimeError as error:
        raise no_memory(size, error) from None


def no_memory(size: int, cause: Exception) -> MemoryError:
    return MemoryError(
        f"could not get {size / 2**20:.1f} MiB of shared memory for a batch ({cause}). "
        "Lower batch_size, num_workers or the prefetch depth, or raise the job's memory limit."
    )
