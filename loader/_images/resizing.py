"""Pillow's resize, by torch's vectorised kernel where that is several times as fast."""

from collections.abc import Callable

import PIL
from PIL import Image
from torch.nn.functional import interpolate

from headrace._images.pixels import Pixels, Size, as_array, as_batch, as_image

_PILLOW = tuple(int(part) for part in PIL.__version__.split(".")[:2])


def resize(pixels: Pixels, real: Callable[..., Image.Image], size: Size, mode: str) -> Pixels:
    """`real` is Pillow's method."""
    height, width = pixels.size[::-1] if isinstance(pixels, Image.Image) else pixels.shape[:2]
    if not is_quick((height, width), size, mode):
        return real(as_image(pixels), size[::-1], Image.Resampling[mode.upper()])
    images = as_batch(pixels)
    if is_height_first((height, width), size):
        images = interpolate(images, (size[0], width), mode=mode, antialias=True)
    return as_array(interpolate(images, size, mode=mode, antialias=True)[0])


def is_quick(old: Size, new: Size, mode: str) -> bool:
    # With a side of one pixel the layout is ambiguous, and torch's kernel mixes up the channels.
    return mode in ("bilinear", "bicubic") and 1 not in (*old, *new)


def is_height_first(old: Size, new: Size) -> bool:
    """Pillow rounds and clips between its two passes, so their order shows."""
    if _PILLOW >= (13, 0):
        return old[0] - new[0] > max(0, 2 * (old[1] - new[1]))
    return _PILLOW >= (12, 2) and old[0] > max(new[0], 100 * old[1])
