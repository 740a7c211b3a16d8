"""Kernels that send bytes through a look-up table, as Pillow's `ImageOps` does."""

import torch
from torch import Tensor

from headrace._images.kernels.kernel import kernel


@kernel(slow=True)
def look_up(images: Tensor, tables: Tensor) -> Tensor:
    """`tables` has 256 levels for each channel of each image."""
    return tables.gather(2, images.flatten(2).long()).view(images.shape)


@kernel(slow=True)
def autocontrast(images: Tensor) -> Tensor:
    low, high = (end.double() for end in images.flatten(2).aminmax(dim=2, keepdim=True))
    levels = torch.arange(256, device=images.device)
    scale = torch.full_like(low, 255) / (high - low)
    stretched = (levels * scale - low * scale).clamp_(0, 255)
    tables = torch.where(high > low, stretched, levels).to(torch.uint8)
    return tables.gather(2, images.flatten(2).long()).view(images.shape)


@kernel(slow=True)
def equalize(images: Tensor) -> Tensor:
    pixels = images.flatten(2).long()
    counts = pixels.new_zeros(*pixels.shape[:2], 256, dtype=torch.int32)
    counts.scatter_add_(2, pixels, counts.new_ones(()).expand_as(pixels))
    step = (pixels.shape[2] - counts.gather(2, pixels.amax(2, keepdim=True))) // 255
    spread = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp_(max=255)
    tables = torch.where(step > 0, spread, torch.arange(256, device=images.device))
    return tables.to(torch.uint8).gather(2, pixels).view(images.shape)
