"""Resizing on the CPU. In the stage, the DALI graph does `resize` instead."""

import PIL
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms import InterpolationMode, functional
from torchvision.transforms.v2 import functional as functional_v2

from headrace._decode.kernels.kernel import kernel
from headrace._decode.pixels import Size, image_of, pixels_of

_PILLOW = tuple(int(part) for part in PIL.__version__.split(".")[:2])


@kernel(resizes=True, alone=True)
def resize(images: Tensor, size: Size, mode: str, height_first: bool) -> Tensor:
    """Pillow's resize of bytes. It rounds and clips between its passes, so their order shows."""
    height, width = images.shape[-2:]
    between = (size[0], width) if height_first else (height, size[1])
    # With a side of one pixel the layout is ambiguous, and torch's kernel mixes up the channels.
    if mode in ("bilinear", "bicubic") and 1 not in (height, width, *size):
        if height_first:
            images = interpolate(images, between, mode=mode, antialias=True)
        return interpolate(images, size, mode=mode, antialias=True)
    image = image_of(images[0])
    for each in (between, size):
        image = image.resize(each[::-1], Image.Resampling[mode.upper()])
    return pixels_of(image)[None]


@kernel(resizes=True, alone=True)
def resize_tensor(images: Tensor, size: Size, mode: str, antialias: bool, v2: bool) -> Tensor:
    """Torchvision's resize of tensors, where it differs from Pillow's."""
    as_floats = not (v2 and images.dtype is torch.uint8)
    if antialias and as_floats and size[1] == 1 < size[0] and not mode.startswith("nearest"):
        # For a result one pixel wide, torch's kernel repeats the first row.
        return resize_tensor.run(images.mT, (1, size[0]), mode, antialias, v2).mT
    if 1 in images.shape[-2:]:  # Give it the strides that torchvision's own tensor would have.
        images = images.clone(memory_format=torch.contiguous_format)
    function = functional_v2.resize if v2 else functional.resize
    resized: Tensor = function(images, list(size), InterpolationMode(mode), antialias=antialias)
    return resized


def pillow_resizes_height_first(old: Size, new: Size) -> bool:
    if _PILLOW >= (13, 0):
        return old[0] - new[0] > max(0, 2 * (old[1] - new[1]))
    return _PILLOW >= (12, 2) and old[0] > max(new[0], 100 * old[1])
