"""Pillow's affine transform, which is behind every rotation, shear and translation."""

import torch
from torch import Tensor

from headrace._images.kernels.kernel import kernel, per_image


@kernel(slow=True)
def affine(images: Tensor, matrices: Tensor, fills: Tensor, mode: str) -> Tensor:
    """Each matrix takes a pixel's centre to the place that it is read from.

    Torch's `grid_sample` has another cubic filter, and blends the edge into the fill.
    """
    height, width = images.shape[-2:]
    across, down, offset = matrices.view(-1, 2, 3, 1, 1).unbind(2)
    origin = offset + (across + down) / 2
    if mode == "nearest":  # Pillow steps through the image in 16.16 fixed point.
        across, down, origin = (
            (part * 65536 + 0.5).floor() / 65536 for part in (across, down, origin)
        )
    columns, rows = (torch.arange(length, device=images.device) for length in (width, height))
    x, y = (origin + across * columns + down * rows[:, None]).unbind(1)
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    planes = images.flatten(2)

    def read(row: Tensor, column: Tensor) -> Tensor:
        places = (row * width + column).flatten(1)[:, None].expand_as(planes)
        return planes.gather(2, places).view(images.shape)

    if mode == "nearest":
        warped = read(y.long().clamp_(0, height - 1), x.long().clamp_(0, width - 1))
    else:
        # The start keeps a whole number from being rounded down to the one below it.
        total = torch.full(images.shape, 1e-3, dtype=torch.float32, device=images.device)
        column_taps = _taps(x, width, mode)
        for row, row_weight in _taps(y, height, mode):
            for column, column_weight in column_taps:
                total.addcmul_(read(row, column), row_weight * column_weight)
        warped = total.clamp_(0, 255).to(torch.uint8)
    return torch.where(inside[:, None], warped, per_image(fills, images.dtype))


def _taps(places: Tensor, length: int, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The neighbours of each place along one axis, with their weights."""
    first = (places - 0.5).floor()
    t = (places - 0.5 - first).float()[:, None]
    u = 1 - t
    weights = {0: u, 1: t}
    if mode == "bicubic":
        weights = {-1: -t * u * u, 0: u + t * u * u, 1: t + t * t * u, 2: -t * t * u}
    return [((first.long() + step).clamp_(0, length - 1), each) for step, each in weights.items()]
