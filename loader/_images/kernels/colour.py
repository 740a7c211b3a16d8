"""Colour kernels. DALI's hue is an approximation, so these use torch on any device.

With `pil` they round as Pillow does, and otherwise as torchvision does for tensors.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace._images.kernels.kernel import kernel, on_device, per_image
from headrace._images.pixels import as_array, as_image

_PILLOW_LUMA = (19595 / 65536, 38470 / 65536, 7471 / 65536)
_TENSOR_LUMA = (0.2989, 0.587, 0.114)


@kernel()
def brightness(images: Tensor, factors: Tensor, pil: bool) -> Tensor:
    pixels = _floats(images)
    return _restored(pixels.mul_(per_image(factors, pixels.dtype)), images)


@kernel()
def contrast(images: Tensor, factors: Tensor, pil: bool) -> Tensor:
    pixels = _floats(images)
    mean = _luma(pixels, images, pil).mean((1, 2, 3), keepdim=True)
    return blend(pixels, mean.add_(0.5).floor_() if pil else mean, factors, images)


@kernel()
def saturation(images: Tensor, factors: Tensor, pil: bool) -> Tensor:
    pixels = _floats(images)
    return blend(pixels, _luma(pixels, images, pil), factors, images)


@kernel(reshapes=True, pointwise=True)
def grey(images: Tensor, channels: int, pil: bool) -> Tensor:
    """To another number of channels."""
    return _luma(_floats(images), images, pil).to(images.dtype).repeat(1, channels, 1, 1)


@kernel(pointwise=True)
def desaturate(images: Tensor, pil: bool) -> Tensor:
    return _luma(_floats(images), images, pil).to(images.dtype).repeat(1, images.shape[1], 1, 1)


@kernel(quick=True)
def hue(images: Tensor, shifts: Tensor, pil: bool) -> Tensor:
    """Floats must lie in 0..1."""
    pixels = _floats(images)
    red, green, blue = pixels.split(1, dim=1)
    value = torch.maximum(red, green).clamp_(min=blue)
    least = torch.minimum(red, green).clamp_(max=blue)
    if pil:  # Pillow keeps hue and saturation in a byte each, and its own tables round as it does.
        steps = _look_up(_pillows_hues, (red - green).mul_(511).add_(green - blue).add_(255 * 512))
        steps += per_image((shifts * 255).trunc() % 256, pixels.dtype)
        turns = steps.div_(256).frac_().mul_(256 / 255)
        chroma = _look_up(_pillows_chromas, least.add_(value, alpha=256))
    else:
        chroma = value - least
        # The angle in sixths of a turn. Masks multiply faster than `where` selects.
        not_red = (value - red).sign_()
        only_blue = (value - green).sign_().mul_(not_red)
        rise = (green - blue).lerp_(blue - red, not_red).lerp_(red - green, only_blue)
        angle = rise.div_(chroma.clamp(min=1e-12)).add_(not_red.add_(only_blue), alpha=2)
        turns = angle.div_(6).add_(per_image(shifts, pixels.dtype) + 2)
    # A channel falls below `value` with the angle's distance from its own: red's is at 0.
    opposite = (torch.arange(0, -3, -1, device=images.device) % 3).to(pixels.dtype).div_(3)
    nearness = torch.add(turns, opposite.view(3, 1, 1), out=pixels).frac_().sub_(0.5).abs_()
    result = nearness.mul_(6).sub_(2).clamp_(-1, 0).mul_(chroma).add_(value)
    if not images.is_floating_point():
        result = result.add_(0.5) if pil else result.mul_(255.999 / 255)
    return _restored(result, images)


def _look_up(table: Callable[[], Tensor], places: Tensor) -> Tensor:
    found = on_device(table, places.device).index_select(0, places.int().flatten())
    return found.view(places.shape)


def _pillows_hues() -> Tensor:
    """By red minus green, and green minus blue. A hue depends on nothing else."""
    above, below = np.mgrid[-255:256, -255:256]
    colours = np.stack([above, 0 * above, -below], axis=2)
    return _hsv(colours - colours.min(axis=2, keepdims=True))[:, 0].contiguous()


def _pillows_chromas() -> Tensor:
    """By the greatest channel and the least."""
    most, least = np.mgrid[:256, :256]
    return _hsv(np.stack([most, least, least], axis=2))[:, 1:].prod(1).div_(255)


def _hsv(colours: NDArray[np.int64]) -> Tensor:
    converted = as_array(as_image(colours.astype(np.uint8)).convert("HSV"))
    return torch.from_numpy(converted).flatten(0, 1).float()


def _floats(images: Tensor) -> Tensor:
    dtype = torch.promote_types(images.dtype, torch.float32)
    return images.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _restored(pixels: Tensor, like: Tensor) -> Tensor:
    if like.is_floating_point():
        return pixels.clamp_(0, 1).to(like.dtype)
    pixels.clamp_(0, 255)
    if pixels.is_cpu:  # NumPy converts six times as fast.
        return torch.from_numpy(pixels.numpy().astype("uint8"))
    return pixels.to(like.dtype)


def blend(pixels: Tensor, base: Tensor, factors: Tensor, like: Tensor) -> Tensor:
    return _restored(pixels.sub_(base).mul_(per_image(factors, pixels.dtype)).add_(base), like)


def _luma(pixels: Tensor, like: Tensor, pil: bool) -> Tensor:
    if pixels.shape[1] == 1:
        return pixels.clone()
    red, green, blue = pixels.split(1, dim=1)
    weights = _PILLOW_LUMA if pil else _TENSOR_LUMA
    luma: Tensor = red.mul(weights[0]).add_(green, alpha=weights[1]).add_(blue, alpha=weights[2])
    if like.is_floating_point():
        return luma
    return luma.add_(0.5).floor_() if pil else luma.floor_()
