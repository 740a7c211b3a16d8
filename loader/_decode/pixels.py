"""Sizes and boxes, and an image's bytes as a tensor and back."""

import numpy as np
import torch
from PIL import Image

Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # top, left, height, width


def pixels_of(image: Image.Image) -> torch.Tensor:
    """A (C, H, W) view of an RGB or grey image's bytes, which stay interleaved."""
    shape = image.height, image.width, len(image.mode)
    return torch.from_numpy(
        np.ndarray(shape, np.uint8, bytearray(image.tobytes())).transpose(2, 0, 1)
    )


def image_of(pixels: torch.Tensor) -> Image.Image:
    """Either layout converts quickly as it lies, and slowly into the other."""
    if len(pixels) == 3 and pixels.stride(0) == 1:
        return Image.fromarray(pixels.permute(1, 2, 0).numpy())
    planes = [Image.fromarray(plane) for plane in pixels.numpy()]
    return Image.merge("RGB" if len(planes) == 3 else "L", planes)
