"""A tensor with a shape and a type, whose values are made with its batch or when they are used."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torchvision import tv_tensors

from headrace._core import torch_private
from headrace._images.program import Program
from headrace._images.record import recording
from headrace._images.record.hooks import Alike
from headrace._images.record.recording import Cell, Recording
from headrace.collate._walk import find, replace

F = TypeVar("F", bound=Callable[..., Any])


def _never_compiled(function: F) -> F:
    """A dataset's compiled transform must not trace the recording."""
    return cast(F, torch.compiler.disable(function))


def _functions(properties: str, methods: str) -> set[object]:
    getters = {getattr(Tensor, name).__get__ for name in properties.split()}
    return getters | {getattr(Tensor, name) for name in methods.split()}


_OF_THE_SHAPE = _functions("shape dtype ndim", "size dim numel is_floating_point __len__ __hash__")
_OF_THE_SHAPE |= {Tensor.ndimension, torch.is_floating_point, torch.numel}
_OF_ANY_CPU_TENSOR = _functions(
    "device layout is_cpu is_cuda is_nested is_sparse is_quantized requires_grad", ""
)
_ANY_CPU_TENSOR = torch.empty(0, device="cpu")
_OURS = "_cell", "_can_swap", "_value"

# Each is asked in turn to record a call, with its recording, function, arguments and keywords.
# It returns the call's result, or `NotImplemented`.
recorders: list[Callable[[Recording, Any, Sequence[Any], dict[str, Any]], Any]] = []


class _AlikeTensor(Alike, type(Tensor)):  # type: ignore[misc]
    pass


class DeferredTensor(Tensor, metaclass=_AlikeTensor):  # type: ignore[metaclass]
    """Any use of the values makes them, and turns this very object into an ordinary tensor.

    Where torch or another thread may be using the object, it forwards to the ordinary tensor.
    """

    _plain: type[Tensor] = Tensor
    _cell: Cell
    _can_swap: bool

    @_never_compiled
    def as_subclass(self, cls: type[Any]) -> Any:  # Torch offers no hook for this one.
        kind = _STAND_INS.get(cls)
        if kind and (current := recording.deferring()) and self._cell.is_deferred:
            return with_cell(current, self._cell, self.shape, self.dtype, kind)
        return real(self).as_subclass(getattr(cls, "_plain", cls))

    @classmethod
    @_never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], DeferredTensor) and "_value" not in vars(args[0]):
            if function in _OF_THE_SHAPE:
                with torch_private.plain_tensor_functions():
                    return function(*args, **kwargs)
            if function in _OF_ANY_CPU_TENSOR:
                return function(_ANY_CPU_TENSOR)
        if (current := recording.deferring()) is not None:
            for record in recorders:
                if (result := record(current, function, args, kwargs)) is not NotImplemented:
                    return result
        args, kwargs = made((args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Compiled code, such as `to_dlpack`, gets here as soon as it asks for the device."""
        args, kwargs = made((args, kwargs or {}), swap=False)
        return function(*args, **kwargs)


class DeferredTVImage(DeferredTensor, tv_tensors.Image):  # type: ignore[misc]
    """The same, where torchvision would be holding a `tv_tensors.Image`."""

    _plain = tv_tensors.Image

    @classmethod
    def wrap(cls, tensor: Tensor, like: Tensor, **_: object) -> Tensor:
        image: Tensor = tensor.as_subclass(tv_tensors.Image)
        return image


class DeferredTVVideo(DeferredTensor, tv_tensors.Video):  # type: ignore[misc]
    _plain = tv_tensors.Video

    @classmethod
    def wrap(cls, tensor: Tensor, like: Tensor, **_: object) -> Tensor:
        video: Tensor = tensor.as_subclass(tv_tensors.Video)
        return video


_STAND_INS: dict[type, type[DeferredTensor]] = {
    Tensor: DeferredTensor,
    tv_tensors.Image: DeferredTVImage,
    tv_tensors.Video: DeferredTVVideo,
}


@_never_compiled
def with_cell(
    current: Recording,
    cell: Cell,
    shape: Sequence[int],
    dtype: torch.dtype,
    kind: type[DeferredTensor] = DeferredTensor,
) -> DeferredTensor:
    tensor = torch_private.tensor_without_storage(kind, shape, dtype)
    tensor._cell, tensor._can_swap = cell, not current.threaded
    return tensor


def deferred_tensor(current: Recording, program: Program) -> DeferredTensor:
    assert program.dtype is not None
    return with_cell(current, current.new_cell(program), program.shape, program.dtype)


def program_of(value: object) -> Program | None:
    return value._cell.program if isinstance(value, DeferredTensor) else None


def made(data: Any, swap: bool = True) -> Any:
    """`data` with an ordinary tensor for each deferred one. They are decoded together."""
    recording.look([tensor._cell for tensor in find(data, DeferredTensor)])
    return replace(data, DeferredTensor, lambda tensor: real(tensor, swap))


def real(tensor: DeferredTensor, swap: bool = True) -> Tensor:
    """The tensor itself, once it is an ordinary one, or the one that it forwards to."""
    own = vars(tensor)
    if (value := own.get("_value")) is None:
        pixels: Any = tensor._cell.made()
        # Other tensors may share the cell, so each gets an object of its own.
        value = pixels.detach() if tensor._plain is Tensor else pixels.as_subclass(tensor._plain)
        if own.setdefault("_value", value) is value and not (swap and _swapped(tensor, value)):
            torch_private.lend_storage(value, tensor)
        return real(tensor) if isinstance(tensor, DeferredTensor) else tensor
    vars(value).update({name: each for name, each in own.items() if name not in _OURS})
    return value  # type: ignore[no-any-return]


def _swapped(tensor: DeferredTensor, value: Tensor) -> bool:
    if tensor._can_swap:
        with suppress(RuntimeError):  # Something refers to it weakly, or from compiled code.
            torch.utils.swap_tensors(tensor, real(tensor))
            vars(value).clear()
            return True
    return False
