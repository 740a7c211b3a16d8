"""Planners for the methods of a PIL image, with Pillow's own names and arguments.

Each records the call on a program and returns True, or returns False to leave it to Pillow. So an
augmentation that is written with Pillow runs and draws by its own code, and is still put off.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from headrace._decode.codecs.files import File
from headrace._decode.kernels import colour, filters, geometry, tone, warp
from headrace._decode.program import Program

_Turn = Image.Transpose
# Whether each of Pillow's turns swaps the axes, and which axes it then flips.
_TURNS: dict[int, tuple[bool, tuple[int, ...]]] = {
    _Turn.FLIP_LEFT_RIGHT: (False, (-1,)),
    _Turn.FLIP_TOP_BOTTOM: (False, (-2,)),
    _Turn.ROTATE_180: (False, (-1, -2)),
    _Turn.TRANSPOSE: (True, ()),
    _Turn.ROTATE_90: (True, (-2,)),
    _Turn.ROTATE_270: (True, (-1,)),
    _Turn.TRANSVERSE: (True, (-1, -2)),
}
_FILTERS = {int(member): member.name.lower() for member in Image.Resampling}


def copy(image: Program) -> bool:
    return True


def convert(image: Program, mode: str | None = None, *others: object, **named: object) -> bool:
    if others or named or mode not in ("RGB", "L"):
        return False
    if len(mode) == image.channels:
        return True
    if mode == "RGB" and isinstance(image.source, File) and not image.ops:
        image.source_channels = 3
    else:
        image.add(colour.grey, shared=(len(mode), True))
    image.channels = len(mode)
    return True


def crop(image: Program, box: Sequence[float] | None = None) -> bool:
    if box is None:
        return True
    left, top, right, bottom = (int(round(side)) for side in box)  # noqa: RUF046
    if not (0 <= left < right <= image.width and 0 <= top < bottom <= image.height):
        return False
    image.crop((top, left, bottom - top, right - left))
    return True


def resize(
    image: Program,
    size: Sequence[int],
    resample: int | None = None,
    *others: object,
    **named: object,
) -> bool:
    mode = _FILTERS.get(Image.Resampling.BICUBIC if resample is None else resample)
    if mode is None or any(option is not None for option in (*others, *named.values())):
        return False
    if len(size) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in size):
        return False
    image.resize((int(size[1]), int(size[0])), mode)
    return True


def transpose(image: Program, method: int) -> bool:
    if method not in _TURNS:
        return False
    swaps, flips = _TURNS[method]
    start = len(image.ops)
    if swaps:
        image.add(geometry.transpose)
        image.height, image.width = image.width, image.height
    for dim in flips:
        image.flip(dim)
    # A turn most often comes from the EXIF tag, and a mirror image from a draw.
    image.end_step(start, draws=not swaps and len(flips) == 1)
    return True


def transform(
    image: Program,
    size: Sequence[int],
    method: object,
    data: Sequence[float] | None = None,
    resample: int = Image.Resampling.NEAREST,
    fill: int = 1,
    fillcolor: Any = None,
) -> bool:
    mode = _FILTERS.get(resample)
    if method != Image.Transform.AFFINE or mode not in ("nearest", "bilinear", "bicubic"):
        return False
    if tuple(size) != (image.width, image.height) or data is None or len(data) < 6:
        return False
    # Pillow has several ways to write a colour, so it reads this one itself.
    pixel = Image.new(
        "RGB" if image.channels == 3 else "L", (1, 1), 0 if fillcolor is None else fillcolor
    )
    fills = np.array([list(pixel.tobytes())], np.uint8)
    image.add(warp.affine, np.array([data[:6]], np.float64), fills, shared=(mode,))
    return True


def point(image: Program, lut: Any, mode: str | None = None) -> bool:
    if mode is not None or not isinstance(lut, list) or len(lut) != 256 * image.channels:
        return False
    try:
        table = bytearray(lut)
    except (TypeError, ValueError):  # Pillow would round or clip these.
        return False
    image.add(tone.look_up, np.frombuffer(table, np.uint8).reshape(1, -1, 256))
    return True


def filter(image: Program, filter: object) -> bool:
    if type(filter) is not ImageFilter.GaussianBlur:
        return False
    if not isinstance(sigma := filter.radius, int | float) or sigma <= 0:
        return False
    image.add(filters.box_blur, float(sigma), shared=(filters.box_reach(sigma),))
    return True
