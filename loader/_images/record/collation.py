"""Records what a `collate_fn` does: it stacks images into columns, and may then mix those.

So it runs in the worker and draws as under torch, even where the stage makes the pixels.
"""

import functools
from collections.abc import Sequence
from contextvars import Context
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from headrace._core import torch_private
from headrace._images.pixels import Pixels
from headrace._images.plan import BY_GROUP, make_plan, outline
from headrace._images.program import Origin, Program
from headrace._images.record import recording
from headrace._images.record.clip import programs_of
from headrace._images.record.hooks import Function, hook
from headrace._images.record.recording import Cell, Recording
from headrace._images.record.tensor import DeferredTensor, program_of, real, with_cell
from headrace._images.run.tape import Slot, Step, replay
from headrace.collate._memory import allocator, is_dense
from headrace.collate._walk import replace

_PURE = "add sub mul div lerp roll flip clone contiguous float half __getitem__ __rsub__"
_IN_PLACE = "add_ sub_ mul_ div_ lerp_ __setitem__"
_METHODS = {getattr(Tensor, name): name for name in f"{_PURE} {_IN_PLACE}".split()}
_METHODS |= {getattr(torch, name): name for name in ("lerp", "roll", "flip")}


class Mixed(Cell):
    """The result of one step of a tape."""

    __slots__ = "number", "tape"

    def __init__(self, tape: "Tape", number: int) -> None:
        super().__init__(None)
        self.tape, self.number = tape, number

    def made(self) -> Pixels:
        if self.number >= len(self.tape.results):
            self.tape.run_here()
        return self.tape.results[self.number]  # type: ignore[no-any-return]


class Tape:
    """The columns and steps that have yet to be run, and the results of those that have been."""

    def __init__(self, current: Recording) -> None:
        self._setup, self._report = current.setup, current.report
        self.columns: list[list[Program]] = []
        self.steps: list[Step] = []
        self.results: list[Any] = []
        # Tensors with no memory, on which torch works out each result's shape and type.
        self._shapes: list[Tensor] = []

    def add_column(self, programs: list[Program]) -> int:
        """Returns the number of its result."""
        self.steps.append(Step(None, (len(self.columns),), {}))
        self.columns.append(programs)
        shape, dtype = (len(programs), *programs[0].shape), programs[0].dtype
        self._shapes.append(torch.empty(shape, dtype=dtype, device="meta"))
        return len(self._shapes) - 1

    def slot_of(self, value: object) -> Slot | None:
        """None unless the value is a result of this tape that has yet to be made."""
        cell = value._cell if isinstance(value, DeferredTensor) else None
        if isinstance(cell, Mixed) and cell.tape is self and cell.number >= len(self.results):
            return Slot(cell.number)
        return None

    def stack(self, current: Recording, tensors: Sequence[Any]) -> Tensor | None:
        if not tensors or (isinstance(tensors[0], tv_tensors.TVTensor) and _stacks_to_subclass()):
            return None
        clips = [programs_of(each) or [] for each in tensors]
        if (frames := len(clips[0])) and {*map(len, clips)} == {frames}:
            programs = [program for clip in clips for program in clip]
        else:
            frames = 0
            programs = [found for each in tensors if (found := program_of(each) or in_memory(each))]
        if len(programs) < len(tensors) or len({(one.shape, one.dtype) for one in programs}) > 1:
            return None  # Torch converts these, or says what is wrong.
        number = self.add_column(programs)
        if frames:  # The frames of all clips are one column of images.
            self.steps.append(Step("unflatten", (Slot(number), 0, (len(clips), frames)), {}))
            self._shapes.append(self._shapes[number].unflatten(0, (len(clips), frames)))
        return self._result(current, len(self._shapes) - 1)

    def mix(self, current: Recording, method: str, args: Sequence[Any], kwargs: Any) -> Any:
        in_place = method in _IN_PLACE.split()
        if not (self._setup.in_stage and (self.slot_of(args[0]) or not in_place)):
            return NotImplemented
        arguments, keywords = replace((args, kwargs), Tensor, self._argument)
        if not all(map(_is_plain, (*arguments, *keywords.values()))) or "out" in keywords:
            return NotImplemented
        shapes, named = replace((arguments, keywords), (Slot, Tensor), self._shape_of)
        try:
            result = getattr(Tensor, method)(*shapes, **named)
        except (RuntimeError, TypeError, IndexError):  # The values decide, or torch will say why.
            return NotImplemented
        self.steps.append(Step(method, _copied(tuple(arguments)), _copied(keywords)))
        self._shapes.append(result)
        self._report.lines[BY_GROUP, f"{method} in collate_fn: stage"] += len(self.columns[-1])
        if in_place:
            return None if result is None else args[0]
        return self._result(current, len(self._shapes) - 1)

    def run_here(self) -> None:
        plan = make_plan(self.columns, in_stage=False)
        self._report.lines.update(outline(plan, "worker"))
        # The libraries' calls must not be recorded again, but the batch's memory is still wanted.
        (own := Context()).run(allocator.set, allocator.get())
        replay(self.steps, own.run(self._setup.renderer.run, plan, self._report), self.results)
        self.columns, self.steps = [], []

    def _result(self, current: Recording, number: int) -> Tensor:
        shape = self._shapes[number]
        return with_cell(current, Mixed(self, number), shape.shape, shape.dtype)

    def _argument(self, tensor: Tensor) -> object:
        """An ordinary tensor is copied, since it may change before the step is run."""
        return self.slot_of(tensor) or (tensor.clone() if _is_ordinary(tensor) else tensor)

    def _shape_of(self, value: Slot | Tensor) -> Tensor:
        return self._shapes[value.number] if isinstance(value, Slot) else value.to("meta")


def in_memory(tensor: Any) -> Program | None:
    """An image that the dataset has looked at joins the others as a copy."""
    if isinstance(tensor, DeferredTensor) and not isinstance(tensor._cell, Mixed):
        tensor = real(tensor)
    if type(tensor) is tv_tensors.Image:
        tensor = tensor.as_subclass(Tensor)
    if not _is_ordinary(tensor) or tensor.ndim != 3:
        return None
    shape = tensor.shape[0], tensor.shape[1], tensor.shape[2]
    return Program(Origin(tensor.clone(), shape, is_cut=True), shape, tensor.dtype)


def _is_ordinary(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and is_dense(value) and not value.requires_grad


def _copied(value: Any) -> Any:
    """A list of indices may be shuffled again before the step is run."""
    if type(value) is dict:
        return {name: _copied(each) for name, each in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _is_plain(value: object) -> bool:
    if isinstance(value, slice):
        return not any(isinstance(each, Tensor) for each in (value.start, value.stop, value.step))
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    kinds = Slot, int, float, np.number, type(None), type(...)
    return isinstance(value, kinds) or _is_ordinary(value)


def _stacks_to_subclass() -> bool:
    """Whether the user has set torchvision's return type."""
    return type(torch.stack([tv_tensors.Image(torch.empty(1, 1, 1, device="cpu"))])) is not Tensor


def record(current: Recording, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tape: Tape | None = current.tape
    if tape is None or recording.collating.get() is not current:
        return NotImplemented
    if function is torch.stack and args[1:] in ((), (0,)) and kwargs in ({}, {"dim": 0}):
        stacked = tape.stack(current, args[0])
        return NotImplemented if stacked is None else stacked
    if function in _METHODS and any(map(tape.slot_of, args)):
        return tape.mix(current, _METHODS[function], args, kwargs)
    return NotImplemented


def _collate_tensors(real: Function, batch: Sequence[Any], collate_fn_map: Any) -> Tensor | None:
    """In a worker, torch would first ask a tensor for its storage."""
    current = recording.collating.get()
    if current and any(isinstance(each, DeferredTensor) for each in batch):
        return current.tape.stack(current, batch)  # type: ignore[no-any-return]
    return None


@functools.cache
def install() -> None:
    hook(torch_private.collation, "collate_tensor_fn", (list, tuple), _collate_tensors)
