"""Planners for torchvision's geometric steps.

A planner draws what its step would draw, records the step on a program and returns True. It returns
False, before drawing or changing anything, to leave the image to the step's own code.
"""

import math
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from headrace._decode.pixels import Box, Size
from headrace._decode.program import Program
from headrace._decode.transforms.draws import Draws

_MODES: dict[Any, str] = {
    0: "nearest",
    1: "lanczos",
    2: "bilinear",
    3: "bicubic",
}  # Pillow's numbers
_MODES |= {mode: mode for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "lanczos")}


def _interpolation(step: Any) -> str | None:
    return _MODES.get(getattr(step.interpolation, "value", step.interpolation))


def resize(step: Any, image: Program, draws: Draws | None = None) -> bool:
    wanted = [step.size] if isinstance(step.size, int) else step.size
    if wanted is not None and len(wanted) == 2:
        return step.max_size is None and _resize(step, image, (wanted[0], wanted[1]))
    short, long = sorted((image.height, image.width))
    if wanted is None:
        short, long = int(step.max_size * short / long), step.max_size
    elif step.max_size is not None and step.max_size <= wanted[0]:
        return False
    else:
        short, long = wanted[0], int(wanted[0] * long / short)
        if step.max_size is not None and long > step.max_size:
            short, long = int(step.max_size * short / long), step.max_size
    return _resize(step, image, (long, short) if image.width <= image.height else (short, long))


def center_crop(step: Any, image: Program, draws: Draws) -> bool:
    height, width = step.size
    down, across = max(0, height - image.height), max(0, width - image.width)
    image.pad((across // 2, down // 2, (across + 1) // 2, (down + 1) // 2), "constant", (0,))
    top, left = round((image.height - height) / 2), round((image.width - width) / 2)
    image.crop((top, left, height, width))
    return True


def random_crop(step: Any, image: Program, draws: Draws) -> bool:
    is_v2 = isinstance(step, v2.Transform)
    height, width = step.size
    left, top, right, bottom = given = _sides(step.padding)
    if min(given) < 0:
        return False
    if is_v2:  # It stores them as left, right, top, bottom.
        top, right = right, top
    down = max(0, height - (top + image.height + bottom))
    across = max(0, width - (left + image.width + right))
    if (fill := _fill(step, image)) is None or ((down or across) and not step.pad_if_needed):
        return False
    # The two versions differ where padding reflects, and in which draws they skip.
    if is_v2 or not (down or across):
        paddings = [(left + across, top + down, right + across, bottom + down)]
    else:
        paddings = [(left, top, right, bottom), (across, 0, across, 0), (0, down, 0, down)]
    for sides in paddings:
        image.pad(sides, step.padding_mode, fill)
    slack = image.height - height, image.width - width
    top, left = [draws.up_to(most) if (most if is_v2 else any(slack)) else 0 for most in slack]
    image.crop((top, left, height, width))
    return True


def random_resized_crop(step: Any, image: Program, draws: Draws) -> bool:
    if not _can_resize(step, image):
        return False
    box = _random_box(step, image, draws)
    if min(*box[2:], *step.size) < 1:
        raise ValueError(f"{step} has no pixels to take from a {image.width}x{image.height} image")
    image.crop(box)
    return _resize(step, image, (step.size[0], step.size[1]))


def pad(step: Any, image: Program, draws: Draws) -> bool:
    if (fill := _fill(step, image)) is None or min(sides := _sides(step.padding)) < 0:
        return False
    image.pad(sides, step.padding_mode, fill)
    return True


def horizontal_flip(step: Any, image: Program, draws: Draws) -> bool:
    if draws.chance(step.p):
        image.flip(-1)
    return True


def vertical_flip(step: Any, image: Program, draws: Draws) -> bool:
    if draws.chance(step.p):
        image.flip(-2)
    return True


def _random_box(step: Any, image: Program, draws: Draws) -> Box:
    for _ in range(10):
        area = image.height * image.width * draws.uniform(*step.scale)
        aspect = draws.aspect(step.ratio)
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= image.height and 0 < width <= image.width:
            top = draws.up_to(image.height - height)
            return top, draws.up_to(image.width - width), height, width
    height, width = image.height, image.width
    if width / height < min(step.ratio):
        height = round(width / min(step.ratio))
    elif width / height > max(step.ratio):
        width = round(height * max(step.ratio))
    return (image.height - height) // 2, (image.width - width) // 2, height, width


def _can_resize(step: Any, image: Program) -> bool:
    """Only v2 has a Lanczos filter for tensors."""
    mode = _interpolation(step)
    return mode is not None and (
        image.pil or mode != "lanczos" or (_is_v2(step) and step.antialias)
    )


def _resize(step: Any, image: Program, size: Size) -> bool:
    mode = _interpolation(step)
    if mode is None or min(size) < 1 or not _can_resize(step, image):
        return False
    mode = "nearest" if image.pil and mode == "nearest-exact" else mode
    image.resize(size, mode, bool(step.antialias), _is_v2(step))
    return True


def _is_v2(step: Any) -> bool:
    """The arguments of v2's function count as v2's step."""
    return type(step) not in (v1.Resize, v1.RandomResizedCrop)


def _sides(padding: Any) -> Box:
    """Left, top, right and bottom, from one, two or four numbers."""
    given = [padding or 0] if padding is None or isinstance(padding, int) else list(padding)
    left, top, right, bottom = (given * 4)[:4]
    return left, top, right, bottom


def _fill(step: Any, image: Program) -> tuple[float, ...] | None:
    if isinstance(step.fill, (dict, str)):
        return None
    fill = tuple(step.fill) if isinstance(step.fill, (list, tuple)) else (step.fill or 0,)
    fits = image.dtype is not torch.uint8 or 0 <= min(fill) <= max(fill) <= 255
    return fill if fits and len(fill) in (1, image.channels) else None
