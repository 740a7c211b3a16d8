"""Kernels for the end of a transform, where an image becomes a model's input."""

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import to_dtype

from headrace._decode.kernels.kernel import kernel, per_image


@kernel(converts=True)
def cast(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.to(dtype, memory_format=torch.contiguous_format)


@kernel(converts=True)
def rescale(images: Tensor, dtype: torch.dtype) -> Tensor:
    rescaled: Tensor = to_dtype(images, dtype, scale=True)
    return rescaled


@kernel(in_place=True)
def to_unit(images: Tensor) -> Tensor:
    return images.div_(255)


@kernel(in_place=True)
def normalize(images: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
    return images.sub_(per_image(means, images)).div_(per_image(deviations, images))


@kernel(in_place=True)
def erase(images: Tensor, boxes: Tensor, values: Tensor, per_pixel: bool) -> Tensor:
    """`values` has a value for each channel of each image, or all of the boxes' pixels in a row."""
    if images.is_cpu and len(images) == 1:
        top, left, height, width = boxes[0].tolist()
        box = images[..., top : top + height, left : left + width]
        box[:] = values.view(box.shape) if per_pixel else per_image(values, images)
        return images
    top, left, height, width = boxes.view(-1, 4, 1, 1, 1).unbind(1)
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    columns = torch.arange(images.shape[3], device=images.device)
    inside = ((rows >= top) & (rows < top + height)) & (
        (columns >= left) & (columns < left + width)
    )
    if per_pixel:
        return images.contiguous().masked_scatter_(inside, values.to(images.dtype))
    return torch.where(inside, per_image(values, images), images)
