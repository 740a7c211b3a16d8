"""Allocates a batch's tensors."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch

Allocator = Callable[[Sequence[int], torch.dtype], torch.Tensor]

# A worker process sets this while it collates, so that a batch is made in shared memory.
allocator: ContextVar[Allocator | None] = ContextVar("allocator", default=None)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor in the memory that will carry the current batch."""
    allocate = allocator.get()
    if allocate is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return allocate(shape, dtype)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor is an ordinary one: not sparse, nested or quantized."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
