"""Kernels that mix a pixel with its neighbours."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, pad

from headrace._images.kernels.colour import blend
from headrace._images.kernels.kernel import kernel, per_image


@kernel(quick=True)
def gaussian_blur(images: Tensor, sigmas: Tensor, width: int, height: int) -> Tensor:
    """Torchvision's blur."""
    count, channels = images.shape[:2]
    planes = images if images.is_floating_point() else images.float()
    planes = planes.reshape(1, count * channels, *images.shape[2:])
    planes = pad(planes, [width // 2] * 2 + [height // 2] * 2, "reflect")
    sigma = sigmas[:, None].expand(count, channels).reshape(-1, 1)
    for length, shape in ((width, (-1, 1, 1, width)), (height, (-1, 1, height, 1))):
        offsets = torch.arange(length, device=images.device) - length // 2
        weights = (offsets / sigma).square().mul(-0.5).softmax(1).to(planes.dtype)
        with torch.autocast(images.device.type, enabled=False):  # `next()` may be inside one.
            planes = conv2d(planes, weights.view(shape), groups=count * channels)
    blurred = planes.reshape(images.shape)
    return blurred if images.is_floating_point() else blurred.round_().to(images.dtype)


def box_reach(sigma: float) -> int:
    """How many whole pixels `box_blur` takes on each side."""
    return math.floor((math.sqrt(4 * sigma**2 + 1) - 1) / 2)


@kernel(slow=True)
def box_blur(images: Tensor, sigmas: Tensor, reach: int) -> Tensor:
    """Pillow's `GaussianBlur`: three box filters each way, whose ends take part of a pixel."""
    pixels = images.float()
    variance, whole = per_image(sigmas, pixels.dtype).square() / 3, 2 * reach + 1
    part = whole * (reach * (reach + 1) - 3 * variance) / (6 * (variance - (reach + 1) ** 2))
    for _ in range(2):
        for _ in range(3):
            windows = pad(pixels, [reach + 1] * 2 + [0, 0], "replicate").unfold(3, whole + 2, 1)
            total = windows[..., 1:-1].sum(-1) + part * (windows[..., 0] + windows[..., -1])
            pixels = total.div_(whole + 2 * part).add_(0.5).floor_()
        pixels = pixels.mT
    return pixels.to(torch.uint8)


@kernel(slow=True)
def sharpness(images: Tensor, factors: Tensor) -> Tensor:
    """Pillow's blend with a smoothed image, whose border stays as it is."""
    if min(images.shape[-2:]) < 3:
        return images
    pixels = images.float()
    smooth = pixels.clone()
    inner = smooth[..., 1:-1, 1:-1]
    inner.mul_(4).add_(avg_pool2d(pixels, 3, 1, divisor_override=1)).div_(13).add_(0.5).floor_()
    return blend(pixels, smooth, factors, images)
