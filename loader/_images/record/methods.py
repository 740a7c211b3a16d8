"""Records the methods of a tensor that steps are written with: crops, flips, casts and arithmetic.

A recorder gets the image's program and the call's arguments, as in `pillow.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from headrace._images.kernels import geometry, tensors
from headrace._images.pixels import Box
from headrace._images.program import Op, Program
from headrace._images.record.pillow import are_real, are_whole
from headrace._images.record.recording import Recording, View
from headrace._images.record.tensor import DeferredTensor, deferred_tensor, with_cell

Recorder = Callable[..., Program | None]


def record(current: Recording, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A `tv_tensors.Image` has its own rules for a result's type. v2's kernels never get one."""
    if not args or type(tensor := args[0]) is not DeferredTensor:
        return NotImplemented
    if (image := tensor._cell.program) is None:
        return NotImplemented
    if function is Tensor.__getitem__ and (box := _box(image, args[1])):
        shape = image.shape[0], *box[2:]
        return with_cell(current, View(tensor._cell, box), shape, tensor.dtype)
    recorder, in_place = _RECORDERS.get(function, (None, False))
    if recorder is None or (in_place and not tensor._cell.own):
        return NotImplemented
    try:
        result = recorder(image, *args[1:], **kwargs)
    except TypeError:  # It has arguments that the recorder does not know.
        return NotImplemented
    if result is None or (in_place and result.dtype is not image.dtype):
        return NotImplemented
    if in_place:
        tensor._cell.own = result
        return None if function is Tensor.__setitem__ else tensor
    return tensor if result is image else deferred_tensor(current, result)


def per_channel(channels: int, values: Any) -> tuple[float, ...] | None:
    """One number for each channel, from a number or from a sequence of one or of that many."""
    if not isinstance(values, (list, tuple)):
        return (float(values),) * channels if are_real(values) else None
    if len(values) not in (1, channels) or not are_real(*values):
        return None
    return tuple(map(float, values)) * (channels // len(values))


def padded(
    image: Program, sides: Box, fill: Any, mode: str, call: tuple[Any, ...]
) -> Program | None:
    """`sides` are left, top, right and bottom."""
    channels, height, width = image.shape
    fills = per_channel(channels, 0 if fill is None else fill)
    if fills is None or min(sides) < 0 or mode not in ("constant", "edge", "reflect", "symmetric"):
        return None
    if image.dtype in (None, torch.uint8) and not 0 <= min(fills) <= max(fills) <= 255:
        return None
    shape = channels, height + sides[1] + sides[3], width + sides[0] + sides[2]
    return image.then(Op(geometry.pad, (fills,), (sides, mode), call), shape)


def _pad(image: Program, sides: Any, mode: str = "constant", value: Any = None) -> Program | None:
    if mode != "constant" or len(sides) != 4 or not are_whole(*sides):
        return None
    left, right, top, bottom = sides = tuple(map(int, sides))
    return padded(image, (left, top, right, bottom), value, mode, (pad, sides, mode, value))


def _clone(image: Program) -> Program:
    return image.then(Op(tensors.unchanged, (), (), (Tensor.clone,)))


def _flip(image: Program, dims: Any) -> Program | None:
    if type(dims) is not int or dims not in (-2, -1, 1, 2):
        return None
    return image.then(Op(geometry.flip, (), (dims % 3 - 3,), (Tensor.flip, dims)))


def _to(image: Program, dtype: Any) -> Program | None:
    if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
        return None
    op = Op(tensors.cast, (), (dtype,), (Tensor.to, dtype))
    return image if dtype is image.dtype else image.converted(op, dtype)


def _arithmetic(name: str) -> Recorder:
    def recorder(image: Program, other: Any) -> Program | None:
        numbers = other
        if _is_plain(other, image) and other.shape in ((image.shape[0], 1, 1), ()):
            numbers, other = other.flatten().tolist(), other.clone()
        elif not are_real(other):
            return None
        if name == "div" and image.dtype is torch.uint8:
            image = _to(image, torch.get_default_dtype()) or image
        if image.dtype is torch.uint8 or (operands := per_channel(image.shape[0], numbers)) is None:
            return None
        call = getattr(Tensor, name), other
        return image.then(Op(tensors.arithmetic, (operands,), (f"{name}_",), call))

    return recorder


def _erase(image: Program, index: Any, value: Any) -> Program | None:
    """`image[:, top:bottom, left:right] = value`, which is how random erasing is written."""
    if (box := _box(image, index)) is None or not _is_plain(value, None):
        return None
    channels = image.shape[0]
    if value.shape not in ((), (1, 1, 1), (channels, 1, 1), (channels, *box[2:])):
        return None
    value = value.to(image.dtype, copy=True, memory_format=torch.contiguous_format)
    values = value.to(torch.promote_types(value.dtype, torch.float32)).numpy().ravel()
    per_pixel = len(values) > channels
    own = values if per_pixel else per_channel(image.shape[0], values.tolist())
    return image.then(Op(tensors.erase, (box, own), (per_pixel,), (_erased, box, value)))


def _erased(image: Tensor, box: Box, value: Tensor) -> Tensor:
    top, left, height, width = box
    image = image.clone()
    image[:, top : top + height, left : left + width] = value
    return image


def _is_plain(value: object, like: Program | None) -> bool:
    if type(value) is not Tensor or not value.is_cpu or value.requires_grad or value.is_sparse:
        return False
    return like is None or value.dtype is like.dtype


def _box(image: Program, index: Any) -> Box | None:
    if type(index) is not tuple or len(index) != 3:
        return None
    if not (index[0] is ... or (type(index[0]) is slice and index[0] == slice(None))):
        return None
    if not all(type(part) is slice and part.step is None for part in index[1:]):
        return None
    rows, columns = (range(*index[axis].indices(image.shape[axis])) for axis in (1, 2))
    return (rows.start, columns.start, len(rows), len(columns)) if rows and columns else None


_DTYPES = torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64
# For each function: its recorder, and whether it works in place.
_RECORDERS: dict[object, tuple[Recorder, bool]] = {
    pad: (_pad, False),
    Tensor.clone: (_clone, False),
    Tensor.flip: (_flip, False),
    Tensor.to: (_to, False),
    Tensor.float: (lambda image: _to(image, torch.float32), False),
    Tensor.half: (lambda image: _to(image, torch.float16), False),
    Tensor.__setitem__: (_erase, True),
    **{
        getattr(Tensor, name + ending): (_arithmetic(name), bool(ending))
        for name in ("add", "sub", "mul", "div")
        for ending in ("", "_")
    },
}
