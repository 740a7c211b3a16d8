"""Makes a group's kernel calls. Both executors end with this."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace._images.kernels import tensors
from headrace._images.plan import Call


def run_calls(
    images: Tensor,
    calls: Sequence[Call],
    tensor: Callable[[Any], Tensor] = torch.from_numpy,
    out: Tensor | None = None,
) -> Tensor:
    """Never changes `images`. `tensor` turns a call's parameter into one on their device."""
    given = images.untyped_storage()
    for kernel, own, shared, rows in calls:
        is_last_cast = out is not None and (out.shape, (out.dtype,)) == (images.shape, shared)
        if out is not None and kernel is tensors.cast and is_last_cast:
            images = out.copy_(images)  # The rest can then work in place, in the CPU's cache.
            continue
        if (kernel.in_place or rows is not None) and images.untyped_storage() is given:
            images = images.clone()
        if rows is None:
            images = kernel.run(images, *map(tensor, own), *shared)
        elif images.is_cpu and images.dtype is torch.uint8:
            # With the channels last, NumPy moves rows nine times as fast, and keeps their layout.
            array, numbers = images.numpy(), tensor(rows).numpy()
            changed = kernel.run(torch.from_numpy(array[numbers]), *map(tensor, own), *shared)
            array[numbers] = changed.numpy()
        else:
            index = tensor(rows)
            changed = kernel.run(images.index_select(0, index), *map(tensor, own), *shared)
            images.index_copy_(0, index, changed)
    return images if out is None or images is out else out.copy_(images)
