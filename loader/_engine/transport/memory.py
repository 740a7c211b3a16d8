"""What the worker and the trainer both know about a buffer of shared memory."""

import ctypes
import math
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Conda's builds of Python lack `os.memfd_create`, so the function comes from the C library.
_libc = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_MFD_CLOEXEC = 1

# Where memory cannot be shared in this way, every byte goes through the socket.
CAN_SHARE = hasattr(_libc, "memfd_create") and os.path.isdir("/proc/self/fd")

# A smaller tensor is copied out of its buffer, so that keeping a label does not keep the buffer.
SMALL_BYTES = 32 * 1024

# A buffer's first byte says who has it: the trainer, the worker, or the trainer for good. The
# trainer gives it back by writing there, which takes no message and is seen at once.
LENT, FREE, RETIRED = 0, 1, 2

# A block is some of a message's bytes: either the bytes, or their buffer's id, offset and length.
Block = bytes | tuple[int, int, int]

_NUMPY_TYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int32", "int64", "float16", "float32", "float64")
}


class Manifest(NamedTuple):
    """Comes with each message, and keeps the trainer's list of a worker's buffers up to date."""

    added: list[tuple[int, int]]  # The id and size of each buffer whose file comes with it.
    dropped: list[int]  # The buffers that the worker will not use again.
    lent: list[int]  # The buffers that hold this message.


def create_file() -> int:
    """Make an empty file in memory, and return its descriptor."""
    assert _libc is not None
    descriptor: int = _libc.memfd_create(b"headrace", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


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
    memory: Bytes, offset: int, shape: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """A tensor over part of `memory`, which it keeps alive for as long as anything can read it.

    Its storage has exactly its own bytes, or `torch.save` would write the whole buffer.
    """
    if (numpy_type := _NUMPY_TYPES.get(dtype)) is not None:  # This way is twice as fast.
        tensor = torch.from_numpy(np.ndarray(shape, numpy_type, memory, offset))
    else:
        count = math.prod(shape)
        tensor = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).resize_(shape)
    # `share_memory_()`, which `Queue.put` calls too, gives the storage new bytes and releases the
    # old ones, although a running operation or a NumPy array may still point there. Those readers
    # hold the storage itself, and torch keeps a storage's attributes for as long as it lives.
    vars(tensor.untyped_storage())["_headrace_memory"] = memory
    return tensor


def no_memory(size: int, cause: Exception) -> MemoryError:
    return MemoryError(
        f"could not get {size / 2**20:.1f} MiB of shared memory for a batch ({cause}). "
        "Lower batch_size, num_workers or the prefetch depth, or raise the job's memory limit."
    )
