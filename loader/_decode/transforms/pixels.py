"""Planners for torchvision's steps that keep the size. geometry.py says what a planner does."""

import math
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from headrace._decode.kernels import colour, filters, tensors
from headrace._decode.program import Program
from headrace._decode.transforms.draws import Draws

_NUMBERS = {int, float, np.float32, np.float64}


def color_jitter(step: Any, image: Program, draws: Draws) -> bool:
    if image.normalized and step.hue is not None:  # Hue has no meaning outside 0..1.
        return False
    order = draws.permutation(4)
    ranges = step.brightness, step.contrast, step.saturation, step.hue
    factors = [None if limits is None else draws.uniform(*limits) for limits in ranges]
    kernels = colour.brightness, colour.contrast, colour.saturation, colour.hue
    for number in order:
        if (factor := factors[number]) is not None and (image.channels == 3 or number < 2):
            image.add(kernels[number], factor, shared=(image.pil,))
    return True


def grayscale(step: Any, image: Program, draws: Draws) -> bool:
    # The two versions disagree on a tensor that is grey already.
    if step.num_output_channels not in (1, 3) or (image.channels == 1 and not image.pil):
        return False
    image.add(colour.grey, shared=(step.num_output_channels, image.pil))
    image.channels = step.num_output_channels
    return True


def random_grayscale(step: Any, image: Program, draws: Draws) -> bool:
    if draws.chance(step.p):
        image.add(colour.desaturate, shared=(image.pil,))
    return True


def gaussian_blur(step: Any, image: Program, draws: Draws) -> bool:
    width, height = step.kernel_size
    if width // 2 >= image.width or height // 2 >= image.height:
        return False
    image.add(filters.gaussian_blur, draws.uniform(*step.sigma), shared=(width, height))
    return True


def random_erasing(step: Any, image: Program, draws: Draws) -> bool:
    fill = None if step.value in (None, "random") else _numbers(step.value)
    if image.pil and not isinstance(step, v2.Transform):
        return False
    if fill is not None and len(fill) not in (1, image.channels):
        return False
    if not draws.chance(step.p):
        return True
    for _ in range(10):
        area = image.height * image.width * draws.uniform(*step.scale)
        aspect = draws.aspect(step.ratio)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if height < image.height and width < image.width:
            if fill is None:
                value = draws.noise(image.channels, height, width)
            else:
                value = torch.tensor(fill, device="cpu")
            top, left = draws.up_to(image.height - height), draws.up_to(image.width - width)
            image.erase((top, left, height, width), value)
            break
    return True


def to_tensor(step: Any, image: Program, draws: Draws) -> bool:
    if not image.pil:
        return False
    image.form = "tensor"
    image.convert(torch.get_default_dtype(), scale=True)
    return True


def pil_to_tensor(step: Any, image: Program, draws: Draws) -> bool:
    if not image.pil:
        return False
    image.form = "tensor"
    return True


def to_image(step: Any, image: Program, draws: Draws) -> bool:
    image.form = "tv_image"
    return True


def to_pure_tensor(step: Any, image: Program, draws: Draws) -> bool:
    if image.form == "tv_image":
        image.form = "tensor"
    return True


def to_dtype(step: Any, image: Program, draws: Draws) -> bool:
    dtype = step.dtype
    if isinstance(dtype, dict):
        dtype = dtype.get(tv_tensors.Image if image.form == "tv_image" else torch.Tensor)
    if image.pil or dtype is None or not (dtype is torch.uint8 or dtype.is_floating_point):
        return False
    image.convert(dtype, getattr(step, "scale", True))
    return True


def normalize(step: Any, image: Program, draws: Draws) -> bool:
    mean, std = _numbers(step.mean), _numbers(step.std)
    fits = {len(mean), len(std)} <= {1, image.channels}
    if not (image.dtype.is_floating_point and fits and all(std)):
        return False
    image.add(tensors.normalize, image.per_channel(mean), image.per_channel(std))
    image.normalized = True
    return True


def _numbers(values: Any) -> tuple[float, ...]:
    """One number, or one for each channel. Nothing for any other shape."""
    if not isinstance(values, (list, tuple)):
        values = values.tolist() if hasattr(values, "tolist") else values
    numbers = tuple(values) if isinstance(values, (list, tuple)) else (values,)
    return numbers if set(map(type, numbers)) <= _NUMBERS else ()
