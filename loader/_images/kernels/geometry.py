"""Kernels that move pixels without changing their values."""

import torch
from torch import Tensor

from headrace._images.kernels.kernel import Kernel, kernel, per_image
from headrace._images.pixels import Box

# These two have no batch form. In the stage, DALI's graph does `resize`.
resize = Kernel("resize", reshapes=True)
other_resize = Kernel("resize", reshapes=True)


@kernel(reshapes=True)
def crop(images: Tensor, tops: Tensor, lefts: Tensor, height: int, width: int) -> Tensor:
    # A window starts at each element. Selecting whole ones is ten times as fast as indexing.
    image, channel, row, column = images.stride()
    count, channels, whole_height, whole_width = images.shape
    last = (count - 1) * image + (whole_height - height) * row + (whole_width - width) * column
    windows = images.as_strided((last + 1, channels, height, width), (1, channel, row, column))
    starts = torch.arange(count, device=images.device) * image + tops * row + lefts * column
    return windows.index_select(0, starts)


@kernel(reshapes=True)
def pad(images: Tensor, fills: Tensor, sides: Box, mode: str) -> Tensor:
    left, top, right, bottom = sides
    count, channels, height, width = images.shape
    if mode != "constant":
        rows = images.index_select(2, _extended(height, top, bottom, mode, images.device))
        return rows.index_select(3, _extended(width, left, right, mode, images.device))
    padded = images.new_empty(count, channels, top + height + bottom, left + width + right)
    padded[:] = per_image(fills, images.dtype)
    padded[..., top : top + height, left : left + width] = images
    return padded


@kernel()
def flip(images: Tensor, dim: int) -> Tensor:
    return images.flip(dim)


@kernel(reshapes=True, slow=True)
def transpose(images: Tensor) -> Tensor:
    return images.mT.contiguous(memory_format=torch.channels_last)


def _extended(length: int, before: int, after: int, mode: str, device: torch.device) -> Tensor:
    """The position in the image of each row or column of the padded image."""
    positions = torch.arange(-before, length + after, device=device)
    if mode == "edge" or length == 1:
        return positions.clamp_(0, length - 1)
    repeats_the_edge = mode == "symmetric"
    period = 2 * length if repeats_the_edge else 2 * length - 2
    positions = positions.remainder_(period)
    return torch.minimum(positions, period - repeats_the_edge - positions)
