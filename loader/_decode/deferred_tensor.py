"""A tensor with a shape and a type, whose values are made with its batch or when they are used."""

from __future__ import annotations

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors

from headrace._core import torch_private
from headrace._decode import recording
from headrace._decode.pixels import Box
from headrace._decode.program import Program, program_of
from headrace.collate._walk import replace

_PROPERTIES = (
    "shape dtype device ndim layout is_cpu is_cuda is_nested is_sparse is_quantized requires_grad"
)
_METHODS = "size dim ndimension numel is_floating_point __len__ __hash__"
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.numel,
}

_OURS = "_program", "_waiting", "_can_swap", "_value"


class DeferredTensor(Tensor):
    """Any use of the values makes them, and turns this very object into an ordinary tensor.

    Where torch or another thread may be using the object, it forwards to the ordinary tensor.
    """

    # The type that torchvision would be holding.
    _plain: type[Tensor] = Tensor

    def __new__(cls, program: Program) -> DeferredTensor:
        kind = DeferredImage if program.form == "tv_image" else DeferredTensor
        tensor = torch_private.tensor_without_storage(kind, program.shape, program.dtype)
        current = recording.current()
        waiting = current.waiting if current else {}
        waiting[id(tensor)] = weakref.ref(tensor)
        can_swap = not (current and current.threaded)
        vars(tensor).update(_program=program, _waiting=waiting, _can_swap=can_swap)
        return tensor

    def as_subclass(self, cls: type[Any]) -> Any:  # Torch offers no hook for this one.
        return made(self).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        program = program_of(args[0]) if args else None
        if program is not None and function in _NEEDS_NO_VALUES:
            with torch_private.plain_tensor_functions():
                return function(*args, **(kwargs or {}))
        if program is not None and function is Tensor.__setitem__ and _erase(program, *args[1:]):
            return None
        args, kwargs = made((args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the few functions, such as `torch.tensor`, that do not ask `__torch_function__`."""
        args, kwargs = made((args, kwargs or {}), swap=False)
        return function(*args, **kwargs)


class DeferredImage(DeferredTensor, tv_tensors.Image):  # type: ignore[misc]
    """The same, where torchvision would be holding a `tv_tensors.Image`."""

    _plain = tv_tensors.Image

    @classmethod
    def wrap(cls, tensor: Tensor, like: Tensor, **_: object) -> Tensor:
        image: Tensor = tensor.as_subclass(tv_tensors.Image)
        return image


def fill(tensor: Tensor, pixels: Tensor, swap: bool = True) -> None:
    """Give a tensor its values, unless it has some by now."""
    own = vars(tensor)
    if not isinstance(tensor, DeferredTensor) or "_value" in own:
        return
    value = pixels.as_subclass(tensor._plain) if type(tensor) is DeferredImage else pixels
    vars(value).update({name: each for name, each in own.items() if name not in _OURS})
    own["_waiting"].pop(id(tensor), None)  # A weak reference would forbid the swap.
    if swap and own["_can_swap"]:
        with suppress(RuntimeError):
            torch.utils.swap_tensors(tensor, value)
            return
    own.setdefault("_value", value)
    own.pop("_program", None)


def made(data: Any, swap: bool = True) -> Any:
    """`data` with an ordinary tensor for each deferred one. They are decoded together."""
    found: dict[int, DeferredTensor] = {}
    replace(data, DeferredTensor, lambda tensor: found.setdefault(id(tensor), tensor))
    waiting = [(tensor, program) for tensor in found.values() if (program := program_of(tensor))]
    values = recording.render_now([program for _, program in waiting]) if waiting else ()
    for (tensor, _), pixels in zip(waiting, values, strict=True):
        fill(tensor, pixels, swap)
    return unwrapped(data)


def unwrapped(data: Any) -> Any:
    """`data` with each deferred tensor that has its values replaced by them."""
    return replace(data, DeferredTensor, lambda each: vars(each).get("_value", each), objects=True)


def _erase(program: Program, index: object, value: object) -> bool:
    """Record `image[:, top:bottom, left:right] = value`, which is how random erasing is written."""
    box = _box(program, index)
    if box is None or type(value) is not Tensor:
        return False
    if not (value.is_cpu and value.dtype is program.dtype) or value.requires_grad:
        return False
    if value.shape not in ((), (program.channels, 1, 1), (program.channels, *box[2:])):
        return False
    program.erase(box, value)
    return True


def _box(program: Program, index: object) -> Box | None:
    if not (isinstance(index, tuple) and len(index) == 3):
        return None
    if not (index[0] is ... or (type(index[0]) is slice and index[0] == slice(None))):
        return None
    if not all(type(part) is slice and part.step is None for part in index[1:]):
        return None
    rows, columns = (range(*index[axis].indices(program.shape[axis])) for axis in (1, 2))
    return (rows.start, columns.start, len(rows), len(columns)) if rows and columns else None
