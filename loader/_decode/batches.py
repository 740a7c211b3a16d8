"""Makes tensors of placeholders whose pixels have their final size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors

from headrace import _torch
from headrace._decode import execute
from headrace._decode.placeholder import Placeholder
from headrace.collate._memory import empty
from headrace.collate._walk import replace


def placeholders(samples: Any) -> list[Placeholder]:
    found: list[Placeholder] = []

    def note(image: Placeholder) -> Placeholder:
        found.append(image)
        return image

    replace(samples, Placeholder, note, objects=True)
    return found


def fill(samples: Any, values: Sequence[Any]) -> Any:
    """Put `values` in the places that `placeholders` found."""
    remaining = iter(values)
    return replace(samples, Placeholder, lambda _: next(remaining), objects=True)


class Renderer:
    """With a device, whole batches are made there. Without, image by image in the CPU's cache."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device

    def collate(self, samples: Sequence[Any]) -> Any:
        """`default_collate`, with each column of images made straight into its batch tensor."""
        stack = _torch.collate_rules[Tensor]

        def column(values: Sequence[Any], **rules: Any) -> Any:
            if any(type(value) is Placeholder for value in values):
                return self.stack(values)
            return stack(values, **rules)

        rules = {**_torch.collate_rules, Tensor: column, Placeholder: column}
        return _torch.collate_by_rules(samples, collate_fn_map=rules)

    def stack(self, values: Sequence[Placeholder | Tensor]) -> Tensor:
        images = [
            value if isinstance(value, Placeholder) else Placeholder(value) for value in values
        ]
        groups = _alike(images)
        return self._render(images) if len(groups) == 1 else torch.stack(self._rows(images, groups))

    def separately(self, images: Sequence[Placeholder]) -> list[Tensor]:
        rows = self._rows(images, _alike(images))
        return [
            tv_tensors.Image(row) if image.tv_image else row
            for image, row in zip(images, rows, strict=True)
        ]

    def _rows(self, images: Sequence[Placeholder], groups: list[list[int]]) -> list[Tensor]:
        rows: dict[int, Tensor] = {}
        for group in groups:
            rows.update(zip(group, self._render([images[row] for row in group]), strict=True))
        return [rows[row] for row in range(len(images))]

    def _render(self, images: Sequence[Placeholder]) -> Tensor:
        if self._device is not None:
            batch = _stacked([image.source for image in images]).to(self._device)
            return execute.run_together(batch, [image.program for image in images])
        first = execute.run_one(images[0].source, images[0].program)
        batch = empty((len(images), *first.shape), first.dtype)
        batch[0] = first
        for image, out in zip(images[1:], batch[1:], strict=True):
            execute.run_one(image.source, image.program, out)
        return batch


def _alike(images: Sequence[Placeholder]) -> list[list[int]]:
    """The positions of the images that will come out with one shape and type."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for row, image in enumerate(images):
        pixels = image.source
        key = pixels.shape, pixels.dtype, pixels.device, execute.conversions(image.program)
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def _stacked(pixels: list[Tensor]) -> Tensor:
    if not execute.is_interleaved(pixels[0]):
        return torch.stack(pixels)
    # A GPU stacks contiguous tensors with one kernel, and others with one each.
    return torch.stack([image.permute(1, 2, 0) for image in pixels]).permute(0, 3, 1, 2)
