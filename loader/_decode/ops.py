"""Operations on pixels, other than those on colour.

Each kernel takes an (N, C, H, W) batch on any device, the N images' own arguments, and then the
arguments that they share.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import PIL
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import conv2d, interpolate
from torch.nn.functional import pad as pad_tensor
from torchvision.transforms import InterpolationMode, functional
from torchvision.transforms.v2 import functional as functional_v2

Size = tuple[int, int]
Box = tuple[int, int, int, int]  # top, left, height, width

_PILLOW = tuple(int(part) for part in PIL.__version__.split(".")[:2])


class Op(NamedTuple):
    """One step for one image, with its random parameters drawn."""

    kernel: Callable[..., Tensor]
    shared: tuple[Any, ...] = ()
    own: Any = None


def crop(images: Tensor, _: Any, top: int, left: int, height: int, width: int) -> Tensor:
    return images[..., top : top + height, left : left + width]


def resize(images: Tensor, _: Any, size: Size, mode: str) -> Tensor:
    """Pillow's bilinear or bicubic resize of bytes."""
    height, width = images.shape[-2:]
    # Pillow rounds and clips between its two passes, so their order shows.
    if size[1] != width and _pillow_resizes_height_first(height, width, size):
        images = resize_bytes(images, None, (size[0], width), mode)
    return resize_bytes(images, None, size, mode)


def resize_bytes(images: Tensor, _: Any, size: Size, mode: str) -> Tensor:
    """The same with the width always first, which is how v2 resizes a tensor of bytes."""
    if _is_too_steep_for_gpu(images, size):
        return resize_bytes(images.cpu(), None, size, mode).to(images.device)
    # With a side of one pixel the layout is ambiguous, and torch's kernel mixes up the channels.
    if images.is_cpu and 1 not in size and 1 not in images.shape[-2:]:
        return interpolate(images, size, mode=mode, antialias=True)
    return resize_as_floats(images, size, mode)


def resize_as_floats(images: Tensor, size: Size, mode: str) -> Tensor:
    """The width and then the height, rounded after each. CUDA has no kernel for bytes."""
    pixels = images.float()
    for length in reversed(size):
        if length != pixels.shape[-1]:
            rows = pixels.reshape(1, -1, 1, pixels.shape[-1])
            rows = interpolate(rows, (1, length), mode=mode, antialias=True)
            pixels = rows.reshape(*pixels.shape[:-1], length).add_(0.5).floor_().clamp_(0, 255)
        pixels = pixels.mT
    return pixels.to(torch.uint8, memory_format=torch.contiguous_format)


def resize_nearest(images: Tensor, _: Any, size: Size) -> Tensor:
    """Pillow's own choice of rows and columns: no other library breaks ties as it does."""

    def chosen(old: int, new: int) -> Any:
        ramp = Image.fromarray(np.arange(old, dtype=np.int32)[None])
        return np.array(ramp.resize((new, 1), Image.Resampling.NEAREST))[0]

    return _select(images, chosen(images.shape[-2], size[0]), chosen(images.shape[-1], size[1]))


def resize_tensor(
    images: Tensor, _: Any, size: Size, mode: str, antialias: bool, v2: bool
) -> Tensor:
    """Torchvision's resize of tensors, which differs from Pillow's."""
    # Only on the CPU does v2 filter bytes as bytes, rounding and clipping between its passes.
    as_bytes = v2 and images.dtype is torch.uint8 and not mode.startswith("nearest")
    if (images.is_cuda and as_bytes) or _is_too_steep_for_gpu(images, size):
        return resize_tensor(images.cpu(), None, size, mode, antialias, v2).to(images.device)
    if antialias and size[1] == 1 < size[0] and not mode.startswith("nearest") and not as_bytes:
        # For a result one pixel wide, torch's kernel repeats the first row.
        return resize_tensor(images.mT, None, (1, size[0]), mode, antialias, v2).mT
    if 1 in images.shape[-2:]:  # give it the strides that torchvision's own tensor would have
        images = images.clone(memory_format=torch.contiguous_format)
    function = functional_v2.resize if v2 else functional.resize
    resized: Tensor = function(images, list(size), InterpolationMode(mode), antialias=antialias)
    return resized


def pad(images: Tensor, _: Any, sides: Box, mode: str, fill: tuple[float, ...]) -> Tensor:
    left, top, right, bottom = sides
    count, channels, height, width = images.shape
    if mode != "constant":
        rows = np.pad(np.arange(height), (top, bottom), mode)  # type: ignore[call-overload]
        columns = np.pad(np.arange(width), (left, right), mode)  # type: ignore[call-overload]
        return _select(images, rows, columns)
    padded = images.new_empty(count, channels, top + height + bottom, left + width + right)
    padded[:] = _per_channel(fill, images.dtype, images.device)
    padded[..., top : top + height, left : left + width] = images
    return padded


def flip(images: Tensor, _: Any, dim: int) -> Tensor:
    return images.flip(dim)


def blur(images: Tensor, sigmas: Sequence[float], width: int, height: int) -> Tensor:
    count, channels = images.shape[:2]
    planes = images if images.is_floating_point() else images.float()
    planes = planes.reshape(1, count * channels, *images.shape[2:])
    planes = pad_tensor(planes, [width // 2] * 2 + [height // 2] * 2, "reflect")
    sigma = torch.tensor(sigmas, device=images.device).repeat_interleave(channels)[:, None]
    for length, shape in ((width, (-1, 1, 1, width)), (height, (-1, 1, height, 1))):
        offsets = torch.arange(length, device=images.device) - length // 2
        weights = (offsets / sigma).square().mul(-0.5).softmax(1).to(planes.dtype)
        with torch.autocast(images.device.type, enabled=False):  # `next()` may be inside one
            planes = conv2d(planes, weights.view(shape), groups=count * channels)
    blurred = planes.reshape(images.shape)
    return blurred if images.is_floating_point() else blurred.round_().to(images.dtype)


def erase(images: Tensor, patches: Sequence[tuple[Box, Tensor]]) -> Tensor:
    for image, (box, value) in zip(images, patches, strict=True):
        crop(image, None, *box)[:] = value.to(image.device, image.dtype)
    return images


def cast(images: Tensor, _: Any, dtype: torch.dtype) -> Tensor:
    return images.to(dtype, memory_format=torch.contiguous_format)


def rescale(images: Tensor, _: Any, dtype: torch.dtype) -> Tensor:
    rescaled: Tensor = functional_v2.to_dtype(images, dtype, scale=True)
    return rescaled


def to_unit(images: Tensor, _: Any) -> Tensor:
    return images.div_(255)


def normalize(images: Tensor, _: Any, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    where = images.dtype, images.device
    return images.sub_(_per_channel(mean, *where)).div_(_per_channel(std, *where))


def _pillow_resizes_height_first(height: int, width: int, size: Size) -> bool:
    if _PILLOW >= (13, 0):
        return height - size[0] > max(0, 2 * (width - size[1]))
    return _PILLOW >= (12, 2) and height > max(size[0], 100 * width)


def _is_too_steep_for_gpu(images: Tensor, size: Size) -> bool:
    """CUDA's antialiased resize refuses a filter that does not fit a block's shared memory."""
    return images.is_cuda and max(images.shape[-2] / size[0], images.shape[-1] / size[1]) > 32


def _select(images: Tensor, rows: Any, columns: Any) -> Tensor:
    for dim, chosen in ((-2, rows), (-1, columns)):
        images = images.index_select(dim, torch.as_tensor(chosen, device=images.device))
    return images


@lru_cache(maxsize=64)
def _per_channel(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return (
        torch.tensor(values, dtype=torch.float64, device="cpu").to(dtype).to(device)[:, None, None]
    )
