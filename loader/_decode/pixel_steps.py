"""Plans torchvision's steps that keep the size. See geometry_steps.py for what a planner does."""

import math
from typing import Any

import numpy as np
import torch
from torchvision.transforms import v2

from headrace._decode import colour, ops
from headrace._decode.canvas import Canvas
from headrace._decode.draws import Draws


def color_jitter(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if canvas.normalized and step.hue is not None:  # hue has no meaning outside 0..1
        return False
    order = draws.permutation(4)
    ranges = step.brightness, step.contrast, step.saturation, step.hue
    factors = [None if limits is None else draws.uniform(*limits) for limits in ranges]
    kernels = colour.brightness, colour.contrast, colour.saturation, colour.hue
    for number in order:
        if factors[number] is not None and (canvas.channels == 3 or number < 2):
            canvas.add(kernels[number], canvas.pil, own=factors[number])
    return True


def grayscale(step: Any, canvas: Canvas, draws: Draws) -> bool:
    # The two versions disagree on a tensor that is grey already.
    if step.num_output_channels not in (1, 3) or (canvas.channels == 1 and not canvas.pil):
        return False
    canvas.add(colour.grey, step.num_output_channels, canvas.pil)
    canvas.channels = step.num_output_channels
    return True


def random_grayscale(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if draws.chance(step.p):
        canvas.add(colour.desaturate, canvas.pil)
    return True


def gaussian_blur(step: Any, canvas: Canvas, draws: Draws) -> bool:
    width, height = step.kernel_size
    if width // 2 >= canvas.width or height // 2 >= canvas.height:
        return False
    canvas.add(ops.blur, width, height, own=draws.uniform(*step.sigma))
    return True


def random_erasing(step: Any, canvas: Canvas, draws: Draws) -> bool:
    fill = None if step.value in (None, "random") else _numbers(step.value)
    if canvas.pil and not isinstance(step, v2.Transform):
        return False
    if fill is not None and len(fill) not in (1, canvas.channels):
        return False
    if not draws.chance(step.p):
        return True
    for _ in range(10):
        area = canvas.height * canvas.width * draws.uniform(*step.scale)
        aspect = draws.aspect(step.ratio)
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if height < canvas.height and width < canvas.width:
            if fill is None:
                value = draws.noise(canvas.channels, height, width)
            else:
                value = torch.tensor(fill, device="cpu")[:, None, None]
            top, left = draws.up_to(canvas.height - height), draws.up_to(canvas.width - width)
            canvas.add(ops.erase, own=((top, left, height, width), value))
            break
    return True


def to_tensor(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if not canvas.pil:
        return False
    canvas.form = "tensor"
    return _convert(canvas, torch.get_default_dtype(), scale=True)


def pil_to_tensor(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if not canvas.pil:
        return False
    canvas.form = "tensor"
    return True


def to_image(step: Any, canvas: Canvas, draws: Draws) -> bool:
    canvas.form = "tv_image"
    return True


def to_pure_tensor(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if canvas.form == "tv_image":
        canvas.form = "tensor"
    return True


def to_dtype(step: Any, canvas: Canvas, draws: Draws) -> bool:
    return not canvas.pil and _convert(canvas, step.dtype, getattr(step, "scale", True))


def has_plain_dtype(step: Any) -> bool:
    dtype = step.dtype
    return isinstance(dtype, torch.dtype) and (dtype is torch.uint8 or dtype.is_floating_point)


def normalize(step: Any, canvas: Canvas, draws: Draws) -> bool:
    mean, std = _numbers(step.mean), _numbers(step.std)
    fits = {len(mean), len(std)} <= {1, canvas.channels}
    if not (canvas.dtype.is_floating_point and fits and all(std)):
        return False
    canvas.add(ops.normalize, mean, std)
    canvas.normalized = True
    return True


def has_one_mean_a_channel(step: Any) -> bool:
    return max(np.asarray(step.mean).ndim, np.asarray(step.std).ndim) <= 1


def _convert(canvas: Canvas, dtype: torch.dtype, scale: bool) -> bool:
    if dtype is canvas.dtype:
        return True
    if scale and dtype is torch.uint8:
        canvas.add(ops.rescale, dtype)
    else:
        canvas.add(ops.cast, dtype)
        if canvas.dtype is torch.uint8 and scale:
            canvas.add(ops.to_unit)
    # Unscaled bytes lie outside 0..1 too.
    canvas.normalized = dtype.is_floating_point and (canvas.normalized or not scale)
    canvas.dtype = dtype
    return True


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(np.asarray(values).ravel().tolist())
