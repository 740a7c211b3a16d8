"""An image whose shape is known, and whose pixels have yet to be made."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors

from headrace._decode.codecs.files import File
from headrace._decode.kernels import geometry, resize, tensors
from headrace._decode.kernels.kernel import Kernel, Op
from headrace._decode.pixels import Box, Size
from headrace._decode.routes import Mark
from headrace.collate._memory import is_dense

# What torchvision would be holding. Its steps treat each of these differently.
Form = Literal["pil", "tensor", "tv_image"]
# All that a planner may ask of an image.
State = tuple[int, int, int, Form, torch.dtype, bool]


class Head(NamedTuple):
    """The leading operations that are the same in every epoch, and the shape that they give."""

    length: int
    shape: tuple[int, int, int]


@dataclass(slots=True, eq=False)
class Program:
    """A source, and the operations that have been recorded on it.

    The shape, the type and the form are those after the last operation.
    """

    source: File | Image.Image | torch.Tensor
    # How many of the source's channels count. A grey JPEG is decoded as three equal ones.
    source_channels: int
    channels: int
    height: int
    width: int
    form: Form = "pil"
    dtype: torch.dtype = torch.uint8
    # Whether the values may lie outside 0..1.
    normalized: bool = False
    ops: list[Op] = field(default_factory=list)
    # For `explain()`: the steps so far, and how the pixels were had if not by decoding a `File`.
    marks: tuple[Mark, ...] = ()
    decoded_by: str = ""
    # How many operations come from steps that draw nothing. -1 once any other step has run.
    _fixed: int = 0
    _head: Head | None = None
    # Whether `source` is still the caller's own object.
    borrows: bool = False
    # Whether one of Pillow's methods has made another image from this one.
    has_branched: bool = False

    @classmethod
    def of_file(cls, file: File, mode: str) -> Program:
        return cls(file, len(mode), len(mode), file.height, file.width)

    @classmethod
    def of_pixels(cls, value: object) -> Program | None:
        """A program that borrows the pixels. None for what is no image."""
        if isinstance(value, Image.Image):
            if value.mode not in ("RGB", "L") or not (value.height and value.width):
                return None
            channels = len(value.mode)
            return cls(value, channels, channels, value.height, value.width, borrows=True)
        if type(value) not in (torch.Tensor, tv_tensors.Image):
            return None
        assert isinstance(value, torch.Tensor)
        if not _is_plain_image(value):
            return None
        channels, height, width = value.shape
        form: Form = "tensor" if type(value) is torch.Tensor else "tv_image"
        pixels, is_real = value.as_subclass(torch.Tensor), value.is_floating_point()
        return cls(
            pixels, channels, channels, height, width, form, value.dtype, is_real, borrows=True
        )

    def stop_borrowing(self) -> None:
        """Call it before the owner of the pixels runs again, since they may change them."""
        if self.borrows and not isinstance(source := self.source, File):
            self.source = source.clone() if isinstance(source, torch.Tensor) else source.copy()
        self.borrows = False

    @property
    def pil(self) -> bool:
        return self.form == "pil"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def state(self) -> State:
        return self.channels, self.height, self.width, self.form, self.dtype, self.normalized

    @state.setter
    def state(self, state: State) -> None:
        self.channels, self.height, self.width, self.form, self.dtype, self.normalized = state

    @property
    def source_size(self) -> Size:
        source = self.source
        if isinstance(source, torch.Tensor):
            return source.shape[1], source.shape[2]
        return source.height, source.width

    def branch(self) -> Program:
        """A copy that can take further operations."""
        return Program(
            self.source,
            self.source_channels,
            *self.state,
            self.ops.copy(),
            self.marks,
            self.decoded_by,
            self._fixed,
            self._head,
        )

    @property
    def head(self) -> Head:
        """What a cache stores. It ends with a change of size, as what follows is cheap."""
        return self._head or Head(0, (self.source_channels, *self.source_size))

    def end_step(self, start: int, draws: bool) -> None:
        """A step has added the operations from `start` on."""
        self._fixed = len(self.ops) if start == self._fixed and not draws else -1
        if self._fixed > start and self.dtype is torch.uint8 and self.ops[-1].kernel.resizes:
            self._head = Head(self._fixed, self.shape)

    def end_of_step(self, end: int) -> int:
        """Where the step that has operation `end` ends, so that no step is split between places."""
        if not (end and self.marks):
            return end
        return next((mark.start for mark in self.marks if mark.start >= end), len(self.ops))

    def advance(self, pixels: torch.Tensor, done: int) -> None:
        """Start from `pixels`, which are what the first `done` operations have made."""
        self.source, self.source_channels, self.ops = pixels, len(pixels), self.ops[done:]
        self.marks = tuple(mark._replace(start=mark.start - done) for mark in self.marks)
        self._fixed, self._head, self.borrows = -1, None, False

    def add(
        self, kernel: Kernel, *own: float | NDArray[Any], shared: tuple[Hashable, ...] = ()
    ) -> None:
        self.ops.append(Op(kernel, own, shared))

    def per_channel(self, values: tuple[float, ...]) -> NDArray[np.float64]:
        """One value for every channel, or one for each, as a kernel's own argument."""
        return _row(values * (self.channels // len(values)))

    def crop(self, box: Box) -> None:
        if box[2:] != (self.height, self.width):
            self.add(geometry.crop, *box[:2], shared=box[2:])
            self.height, self.width = box[2:]

    def pad(self, sides: Box, mode: str, fill: tuple[float, ...]) -> None:
        """`sides` are left, top, right and bottom."""
        if any(sides):
            self.add(geometry.pad, self.per_channel(fill), shared=(sides, mode))
            self.width += sides[0] + sides[2]
            self.height += sides[1] + sides[3]

    def resize(self, size: Size, mode: str, antialias: bool = True, v2: bool = True) -> None:
        old = self.height, self.width
        if size == old:
            return
        if self.pil:
            self.add(
                resize.resize, shared=(size, mode, resize.pillow_resizes_height_first(old, size))
            )
        elif v2 and antialias and self.dtype is torch.uint8 and not mode.startswith("nearest"):
            self.add(resize.resize, shared=(size, mode, False))
        else:
            self.add(resize.resize_tensor, shared=(size, mode, antialias, v2))
        self.height, self.width = size

    def flip(self, dim: int) -> None:
        self.add(geometry.flip, shared=(dim,))

    def erase(self, box: Box, value: torch.Tensor) -> None:
        """`value` has one number, one for each channel, or one for each of the box's values."""
        values = (value if value.dtype is torch.float32 else value.double()).numpy().flatten()
        per_pixel = len(values) > self.channels
        own = values if per_pixel else self.per_channel(tuple(values.tolist()))
        self.add(tensors.erase, np.array([box]), own, shared=(per_pixel,))

    def convert(self, dtype: torch.dtype, scale: bool) -> None:
        if dtype is self.dtype:
            return
        if scale and dtype is torch.uint8:
            self.add(tensors.rescale, shared=(dtype,))
        else:
            self.add(tensors.cast, shared=(dtype,))
            if self.dtype is torch.uint8 and scale:
                self.add(tensors.to_unit)
        # Unscaled bytes lie outside 0..1 too.
        self.normalized = dtype.is_floating_point and (self.normalized or not scale)
        self.dtype = dtype


def program_of(value: object) -> Program | None:
    """What is recorded for a value that has no pixels yet. Another thread may be making them."""
    found = value if type(value) is Program else getattr(value, "__dict__", {}).get("_program")
    return found if type(found) is Program else None


@lru_cache(maxsize=64)
def _row(values: tuple[float, ...]) -> NDArray[np.float64]:
    return np.array([values], np.float64)


def _is_plain_image(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and is_dense(tensor)
        and tensor.ndim == 3
        and tensor.shape[0] in (1, 3)
        and tensor.numel() > 0
        and (tensor.dtype is torch.uint8 or tensor.is_floating_point())
        and not tensor.requires_grad
    )
