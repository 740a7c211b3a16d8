"""Plans torchvision's geometric steps.

A planner adds operations to the canvas and returns True. It returns False, before drawing or
changing anything, to leave an image to torchvision itself, which most often means an error.
"""

import math
from typing import Any

import torch
from torchvision.transforms import v2

from headrace._decode import ops
from headrace._decode.canvas import Canvas
from headrace._decode.draws import Draws
from headrace._decode.ops import Box, Size

_MODES: dict[Any, str] = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers
_MODES |= {mode: mode for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")}


def interpolation(step: Any) -> str | None:
    return _MODES.get(getattr(step.interpolation, "value", step.interpolation))


def has_plain_padding(step: Any) -> bool:
    return not isinstance(step.fill, dict | str) and min(_sides(step.padding)) >= 0


def resize(step: Any, canvas: Canvas, draws: Draws) -> bool:
    wanted = [step.size] if isinstance(step.size, int) else step.size
    if wanted is not None and len(wanted) == 2:
        return step.max_size is None and _resize(step, canvas, (wanted[0], wanted[1]))
    short, long = sorted((canvas.height, canvas.width))
    if wanted is None:
        short, long = int(step.max_size * short / long), step.max_size
    elif step.max_size is not None and step.max_size <= wanted[0]:
        return False
    else:
        short, long = wanted[0], int(wanted[0] * long / short)
        if step.max_size is not None and long > step.max_size:
            short, long = int(step.max_size * short / long), step.max_size
    return _resize(step, canvas, (long, short) if canvas.width <= canvas.height else (short, long))


def center_crop(step: Any, canvas: Canvas, draws: Draws) -> bool:
    height, width = step.size
    down, across = max(0, height - canvas.height), max(0, width - canvas.width)
    _pad(canvas, (across // 2, down // 2, (across + 1) // 2, (down + 1) // 2), "constant", (0,))
    top, left = round((canvas.height - height) / 2), round((canvas.width - width) / 2)
    _crop(canvas, (top, left, height, width))
    return True


def random_crop(step: Any, canvas: Canvas, draws: Draws) -> bool:
    is_v2 = isinstance(step, v2.Transform)
    height, width = step.size
    left, top, right, bottom = _sides(step.padding)
    if is_v2:  # which stores them as left, right, top, bottom
        top, right = right, top
    down = max(0, height - (top + canvas.height + bottom))
    across = max(0, width - (left + canvas.width + right))
    if (fill := _fill(step, canvas)) is None or ((down or across) and not step.pad_if_needed):
        return False
    # The two versions differ where padding reflects, and in which draws they skip.
    if is_v2:
        paddings = [(left + across, top + down, right + across, bottom + down)]
    else:
        paddings = [(left, top, right, bottom), (across, 0, across, 0), (0, down, 0, down)]
    for sides in paddings:
        _pad(canvas, sides, step.padding_mode, fill)
    slack = canvas.height - height, canvas.width - width
    top, left = (draws.up_to(most) if (most if is_v2 else any(slack)) else 0 for most in slack)
    _crop(canvas, (top, left, height, width))
    return True


def random_resized_crop(step: Any, canvas: Canvas, draws: Draws) -> bool:
    box = _random_box(step, canvas, draws)
    if min(*box[2:], *step.size) < 1:
        raise ValueError(
            f"{step} has no pixels to take from a {canvas.width}x{canvas.height} image"
        )
    _crop(canvas, box)
    return _resize(step, canvas, (step.size[0], step.size[1]))


def pad(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if (fill := _fill(step, canvas)) is None:
        return False
    _pad(canvas, _sides(step.padding), step.padding_mode, fill)
    return True


def horizontal_flip(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if draws.chance(step.p):
        canvas.add(ops.flip, -1)
    return True


def vertical_flip(step: Any, canvas: Canvas, draws: Draws) -> bool:
    if draws.chance(step.p):
        canvas.add(ops.flip, -2)
    return True


def _random_box(step: Any, canvas: Canvas, draws: Draws) -> Box:
    for _ in range(10):
        area = canvas.height * canvas.width * draws.uniform(*step.scale)
        aspect = draws.aspect(step.ratio)
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= canvas.height and 0 < width <= canvas.width:
            top = draws.up_to(canvas.height - height)
            return top, draws.up_to(canvas.width - width), height, width
    height, width = canvas.height, canvas.width
    if width / height < min(step.ratio):
        height = round(width / min(step.ratio))
    elif width / height > max(step.ratio):
        width = round(height * max(step.ratio))
    return (canvas.height - height) // 2, (canvas.width - width) // 2, height, width


def _crop(canvas: Canvas, box: Box) -> None:
    if box[2:] != (canvas.height, canvas.width):
        canvas.add(ops.crop, *box)
        canvas.height, canvas.width = box[2:]


def _resize(step: Any, canvas: Canvas, size: Size) -> bool:
    if min(size) < 1:
        return False
    if size == (canvas.height, canvas.width):
        return True
    mode, is_v2 = interpolation(step), isinstance(step, v2.Transform)
    smooth = mode in ("bilinear", "bicubic")
    if smooth and canvas.pil:
        canvas.add(ops.resize, size, mode)
    elif canvas.pil:
        canvas.add(ops.resize_nearest, size)
    elif smooth and is_v2 and step.antialias and canvas.dtype is torch.uint8:
        canvas.add(ops.resize_bytes, size, mode)
    else:
        canvas.add(ops.resize_tensor, size, mode, bool(step.antialias), is_v2)
    canvas.height, canvas.width = size
    return True


def _pad(canvas: Canvas, sides: Box, mode: str, fill: tuple[float, ...]) -> None:
    if any(sides):
        canvas.add(ops.pad, sides, mode, fill)
        canvas.width += sides[0] + sides[2]
        canvas.height += sides[1] + sides[3]


def _sides(padding: Any) -> Box:
    """Left, top, right and bottom, from one, two or four numbers."""
    given = [padding or 0] if isinstance(padding, int | None) else list(padding)
    left, top, right, bottom = (given * 4)[:4]
    return left, top, right, bottom


def _fill(step: Any, canvas: Canvas) -> tuple[float, ...] | None:
    fill = tuple(step.fill) if isinstance(step.fill, list | tuple) else (step.fill or 0,)
    fits = canvas.dtype is not torch.uint8 or all(0 <= value <= 255 for value in fill)
    return fill if fits and len(fill) in (1, canvas.channels) else None
