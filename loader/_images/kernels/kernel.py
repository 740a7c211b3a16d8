"""A function of a batch of images, with the traits that a plan goes by."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False, repr=False)
class Kernel:
    """A function `run(images, *own, *shared)` of an (N, C, H, W) batch, on any device.

    Each of `own` is a tensor on the batch's device, which joins one argument of all N images.
    `shared` are plain values that hold for them all. A kernel never waits for a GPU.
    """

    name: str
    # None for an operation that only its library's own call can do.
    run: Any = None
    # It changes the shape or the type.
    reshapes: bool = False
    # It treats each pixel alone and alike, so a crop may be moved in front of it.
    pointwise: bool = False
    in_place: bool = False
    # On the CPU it is slower than the library's call, or faster even for a single image.
    slow: bool = False
    quick: bool = False

    def __reduce__(self) -> str:
        return self.name  # A string makes pickle look it up in its module.


def kernel(**traits: bool) -> Callable[[Callable[..., Tensor]], Kernel]:
    def make(run: Callable[..., Tensor]) -> Kernel:
        made = Kernel(run.__name__, run, **traits)
        made.__module__ = run.__module__
        return made

    return make


def per_image(values: Tensor, dtype: torch.dtype) -> Tensor:
    """One value for each image, or one for each of its channels, shaped to broadcast."""
    return values.to(dtype).view(values.shape[0], -1, 1, 1)


@functools.cache
def on_device(table: Callable[[], Tensor], device: torch.device) -> Tensor:
    """A constant, which is made and copied once."""
    return table().to(device)
