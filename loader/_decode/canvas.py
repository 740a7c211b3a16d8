"""An image while its transform is being planned: its shape is known, its pixels are not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from PIL import Image
from torchvision import tv_tensors

from headrace._decode.files import Jpeg
from headrace._decode.ops import Op
from headrace.collate._memory import is_dense

# What torchvision would be holding at this point. Its steps treat each of them differently.
Form = Literal["pil", "tensor", "tv_image"]


class Canvas:
    def __init__(
        self, source: Any, shape: tuple[int, ...], form: Form, dtype: torch.dtype = torch.uint8
    ) -> None:
        self.source: Jpeg | Image.Image | torch.Tensor = source
        self.channels, self.height, self.width = shape
        self.form = form
        self.dtype = dtype
        self.program: list[Op] = []
        self.normalized = False

    @classmethod
    def of(cls, value: Any) -> Canvas | None:
        """None for a value that only torchvision's own steps can take."""
        if isinstance(value, Canvas):
            return value
        canvas = None
        if isinstance(value, Image.Image) and value.mode in ("RGB", "L"):
            canvas = cls(value, (len(value.mode), value.height, value.width), "pil")
        elif type(value) in (torch.Tensor, tv_tensors.Image) and _is_plain_image(value):
            form: Form = "tensor" if type(value) is torch.Tensor else "tv_image"
            canvas = cls(value.as_subclass(torch.Tensor), value.shape, form, value.dtype)
            canvas.normalized = value.is_floating_point()  # for all that we know
        return canvas if canvas and canvas.height and canvas.width else None

    @property
    def pil(self) -> bool:
        return self.form == "pil"

    def add(self, kernel: Callable[..., torch.Tensor], *shared: Any, own: Any = None) -> None:
        self.program.append(Op(kernel, shared, own))


def _is_plain_image(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and is_dense(tensor)
        and tensor.ndim == 3
        and tensor.shape[0] in (1, 3)
        and (tensor.dtype is torch.uint8 or tensor.is_floating_point())
        and not tensor.requires_grad
    )
