"""Kernels for the end of a transform, where an image becomes a model's input."""

import torch
from torch import Tensor

from headrace._images.kernels.kernel import kernel, per_image


@kernel(pointwise=True)
def unchanged(images: Tensor) -> Tensor:
    """For a copy, or a change from a PIL image to a tensor or back. A plan leaves it out."""
    return images


@kernel(reshapes=True, pointwise=True)
def cast(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.to(dtype, memory_format=torch.contiguous_format)


@kernel(in_place=True, pointwise=True)
def arithmetic(images: Tensor, operands: Tensor, method: str) -> Tensor:
    # Torch computes on half-precision values in float32 too.
    getattr(images, method)(per_image(operands, torch.promote_types(images.dtype, torch.float32)))
    return images


@kernel(in_place=True, pointwise=True)
def normalize(images: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
    return images.sub_(per_image(means, images.dtype)).div_(per_image(deviations, images.dtype))


@kernel(in_place=True)
def erase(images: Tensor, boxes: Tensor, values: Tensor, per_pixel: bool) -> Tensor:
    """`values` has a value for each channel of each image, or all of the boxes' pixels in a row."""
    if images.is_cpu and len(images) == 1:
        top, left, height, width = boxes[0].tolist()
        box = images[..., top : top + height, left : left + width]
        box[:] = values.view(box.shape) if per_pixel else per_image(values, images.dtype)
        return images
    top, left, height, width = boxes.view(-1, 4, 1, 1, 1).unbind(1)
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    columns = torch.arange(images.shape[3], device=images.device)
    inside = ((rows >= top) & (rows < top + height)) & (
        (columns >= left) & (columns < left + width)
    )
    if per_pixel:
        return images.contiguous().masked_scatter_(inside, values.to(images.dtype))
    return torch.where(inside, per_image(values, images.dtype), images)
