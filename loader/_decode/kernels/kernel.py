"""A kernel with its traits, and one image's use of it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import Image
from torch import Tensor


class Kernel:
    """A function `run(images, *own, *shared)` of an (N, C, H, W) batch.

    Each of `own` is a tensor on the batch's device, which joins one argument of all N images.
    `shared` are plain values that hold for them all. A kernel never waits for a GPU.

    Args:
        resizes: It changes the height or the width.
        converts: It changes the type or the number of channels.
        in_place: It writes into `images`.
        alone: It runs on the CPU, on one image at a time.
        pillow: The same operation on one PIL image, where that is faster on the CPU. It takes
            the image's own arguments as they were recorded.
    """

    def __init__(
        self,
        run: Callable[..., Tensor],
        *,
        resizes: bool = False,
        converts: bool = False,
        in_place: bool = False,
        alone: bool = False,
        pillow: Callable[..., Image.Image] | None = None,
    ) -> None:
        self.run = run
        self.resizes = resizes
        self.reshapes = resizes or converts
        self.in_place = in_place
        self.alone = alone
        self.pillow = pillow
        self.__module__ = run.__module__

    def __reduce__(self) -> str:
        return self.run.__name__  # A string makes pickle look it up in its module.

    def __repr__(self) -> str:
        return self.run.__name__


def kernel(**traits: Any) -> Callable[[Callable[..., Tensor]], Kernel]:
    return functools.partial(Kernel, **traits)


class Op(NamedTuple):
    """One operation on one image, with its random parameters drawn."""

    kernel: Kernel
    # For a batch, numbers become a vector, and arrays are joined along their first axis.
    own: tuple[float | NDArray[Any], ...] = ()
    shared: tuple[Hashable, ...] = ()


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value for each image, or one for each of its channels, shaped to broadcast."""
    return values.to(like.dtype).view(len(values), -1, 1, 1)
