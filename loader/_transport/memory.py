"""Shared buffers, as both sides see them."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Without these, bytes travel inside the messages.
CAN_SHARE = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")

# Anything shorter is copied to the receiver's heap, so that a kept label holds no buffer.
SMALL_BYTES = 32 * 1024

# A buffer's first byte says who has it. The trainer gives it back by writing there: that takes no
# message, and the worker sees it at once, so it needs fewer buffers.
LENT, FREE, RETIRED = 0, 1, 2

# Some bytes: themselves, or their (buffer id, offset, length).
Block = bytes | tuple[int, int, int]

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
}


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


def lease_of(buffer: Bytes) -> Bytes:
    """A new array over `buffer`, which lives as long as any tensor that is made over it."""
    # A slice would not do: NumPy makes a view of a view refer straight to the first array.
    return np.frombuffer(buffer.data, np.uint8)


def tensor_over(
    lease: Bytes, offset: int, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Its storage has exactly its own bytes, or `torch.save` would write the whole buffer."""
    if (twin := _NUMPY_TYPES.get(dtype)) is not None:  # which is twice as fast
        return torch.from_numpy(np.ndarray(shape, twin, lease, offset))
    count = math.prod(shape)
    return torch.frombuffer(lease, dtype=dtype, count=count, offset=offset).resize_(shape)


def no_memory(size: int, cause: Exception) -> MemoryError:
    return MemoryError(
        f"could not get {size / 2**20:.1f} MiB of shared memory for a batch ({cause}). "
        "Lower batch_size, num_workers or the prefetch depth, or raise the job's memory limit."
    )
