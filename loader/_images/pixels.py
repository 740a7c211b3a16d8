"""The forms in which an image's pixels are held, and the ways between them."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

Size = tuple[int, int]  # height, width
Shape = tuple[int, int, int]  # channels, height, width
Box = tuple[int, int, int, int]  # top, left, height, width
# An (H, W, C) array of bytes stands for a PIL image, and is converted only if Pillow needs it.
Array = NDArray[np.uint8]
Pixels = Array | Image.Image | Tensor


def as_array(pixels: Pixels) -> Array:
    if isinstance(pixels, Image.Image):
        shape = pixels.height, pixels.width, len(pixels.mode)
        return np.ndarray(shape, np.uint8, bytearray(pixels.tobytes()))
    return pixels.numpy().transpose(1, 2, 0) if isinstance(pixels, Tensor) else pixels


def as_image(pixels: Pixels) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels
    array = as_array(pixels)
    height, width, channels = array.shape
    mode = "RGB" if channels == 3 else "L"
    return Image.frombytes(mode, (width, height), np.ascontiguousarray(array).data)


def as_batch(pixels: Pixels) -> Tensor:
    """A (1, C, H, W) view. Torch picks its fastest kernels by these very strides."""
    if isinstance(pixels, Tensor):
        return pixels[None]
    array = as_array(pixels)
    return torch.from_numpy(array.reshape(1, *array.shape).transpose(0, 3, 1, 2))


def cropped(pixels: Pixels, box: Box) -> Pixels:
    """A view, except of a PIL image."""
    top, left, height, width = box
    if isinstance(pixels, Image.Image):
        return pixels.crop((left, top, left + width, top + height))
    rows, columns = slice(top, top + height), slice(left, left + width)
    return pixels[:, rows, columns] if isinstance(pixels, Tensor) else pixels[rows, columns]


def copied(pixels: Pixels) -> Pixels:
    return pixels.clone() if isinstance(pixels, Tensor) else pixels.copy()


def size_in_bytes(pixels: Pixels) -> int:
    return 4 * pixels.height * pixels.width if isinstance(pixels, Image.Image) else pixels.nbytes
