"""Takes an image through a transform's steps, and puts off as much of the work as it can."""

import copy
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import RandomApply, v2
from torchvision.transforms.functional import pil_to_tensor

from headrace._core import context
from headrace._core.scoped import call_with
from headrace._decode.codecs.files import File
from headrace._decode.deferred_tensor import DeferredTensor, made
from headrace._decode.kernels.kernel import Op
from headrace._decode.lazy_image import LazyImage
from headrace._decode.program import Program, State, program_of
from headrace._decode.recording import Recording, latest_decoder, running_step
from headrace._decode.routes import BY_DATASET, LOOKED, Mark, route
from headrace._decode.transforms.compile import Step, compile_steps
from headrace._decode.transforms.draws import Draws
from headrace.collate._walk import replace

PENDING = LazyImage, DeferredTensor


def pending_in(data: object) -> list[Any]:
    """A sample's lazy images and deferred tensors, made or not, and its bare programs."""
    found: dict[int, Any] = {}
    kinds = *PENDING, Program
    replace(data, kinds, lambda value: found.setdefault(id(value), value), objects=True)
    return list(found.values())


def as_tensor(value: Any) -> Any:
    """A PIL image or an array of pixels as a (C, H, W) tensor. Anything else stays as it is."""
    if isinstance(value, np.ndarray):
        return v2.functional.to_image(value).as_subclass(torch.Tensor)
    if not isinstance(value, Image.Image):
        return value
    value.load()
    if (program := program_of(value)) is None:
        return pil_to_tensor(value)
    program = program.branch()
    program.form = "tensor"
    return DeferredTensor(program)


def takes_over(transform: object, inputs: tuple[Any, ...]) -> bool:
    """Whether a `Run` has anything to gain from this call of one of torchvision's transforms."""
    if running_step.get() is transform:
        return False
    if len(inputs) == 1 and isinstance(inputs[0], (Image.Image, DeferredTensor)):
        return True
    return isinstance(transform, v2.Transform) and bool(pending_in(inputs))


class NeedsPixels(ValueError):
    """A strict decoder's step has looked at an image."""


class Ending(NamedTuple):
    """A transform's last steps, which draw nothing, and what they have done to each kind of image.

    Keep it only while no code of the user's runs, since that may edit the steps.
    """

    steps: list[Step]
    known: dict[Hashable, tuple[State, list[Op], list[Mark]]]

    @classmethod
    def split(cls, steps: list[Step]) -> tuple[list[Step], "Ending"]:
        end = len(steps)
        while end and (planner := steps[end - 1].planner) and not planner.draws:
            end -= 1
        return steps[:end], cls(steps[end:], {})


class Run:
    """One call of a transform."""

    def __init__(self, recording: Recording, strict: bool = False) -> None:
        self._recording = recording
        self._strict = strict
        self._draws = Draws(self._generator)
        self._decoded_by = ""
        self._info: dict[Any, Any] = {}
        self._marks: list[Mark] = []

    def call(self, transform: Callable[..., Any] | None, inputs: tuple[Any, ...]) -> Any:
        """What the transform returns, with no pixels where none were needed."""
        if len(inputs) == 1 and isinstance(inputs[0], (Image.Image, torch.Tensor, np.ndarray)):
            return self._as_value(self.record(compile_steps(transform), inputs[0]))
        if transform is None:
            return inputs if len(inputs) > 1 else inputs[0]
        is_v2 = isinstance(transform, v2.Transform)
        return self._joint(compile_steps(transform) if is_v2 else [Step.of(transform)], inputs)

    def record(self, steps: Iterable[Step], value: Any, ending: Ending | None = None) -> Any:
        """One image after the steps. While it has no pixels, it is a bare program."""
        self._begin(program_of(value))
        value = self._through(steps, value)
        if ending is not None:
            value = self._through_ending(ending, value)
        self._end(program_of(value))
        return value

    def _through(self, steps: Iterable[Step], value: Any) -> Any:
        before = program_of(value)
        for step in steps:
            source, start = (before.source, len(before.ops)) if before else (None, 0)
            value = self._apply(step, value)
            self._mark(step, source, start, before := program_of(value))
        return value

    def _through_ending(self, ending: Ending, image: Any) -> Any:
        if type(image) is not Program:
            return self._through(ending.steps, image)
        _, ops, marks = key = image.state, len(image.ops), len(self._marks)
        if (known := ending.known.get(key)) is None:
            ended = self._through(ending.steps, image)
            if ended is image:  # Otherwise a planner has left it to its step's own code.
                ending.known[key] = image.state, image.ops[ops:], self._marks[marks:]
            return ended
        image.state, more_ops, more_marks = known
        image.ops += more_ops
        self._marks += more_marks
        return image

    def _joint(self, steps: Iterable[Step], inputs: tuple[Any, ...]) -> Any:
        """Each step runs by its own code, which draws once and moves boxes and masks itself."""
        value = inputs if len(inputs) > 1 else inputs[0]
        self._begin(before := _first_program(value))
        for step in steps:
            source, start = (before.source, len(before.ops)) if before else (None, 0)
            transform = step.transform
            if step.planner and not step.planner.draws and isinstance(transform, v2.Transform):
                transform = self._with_planner(step)
            value = _by_own_code(transform, *(value if len(inputs) > 1 else [value]))
            self._mark(step, source, start, before := _first_program(value))
        self._end(before)
        return value

    def _apply(self, step: Step, value: Any, by_chance: bool = False) -> Any:
        if step.inner is not None:
            if self._draws.chance(step.transform.p, inclusive=type(step.transform) is RandomApply):
                for inner in step.inner:
                    value = self._apply(inner, value, by_chance=True)
            return value
        if (program := self._planned(step, value, by_chance)) is not None:
            return program
        value = self._as_value(value)
        # Some of torchvision's steps look up the exact type.
        return _by_own_code(step.transform, made(value) if step.planner else value)

    def _planned(self, step: Step, value: Any, by_chance: bool = False) -> Program | None:
        """`value` with the step recorded on it, if that can be done."""
        if step.planner is None or (program := self._as_program(value)) is None:
            return None
        start = len(program.ops)
        if not step.planner.plan(step.transform, program, self._draws):
            return None
        program.end_step(start, step.planner.draws or by_chance)
        if isinstance(value, DeferredTensor) and getattr(step.transform, "inplace", False):
            vars(value)["_program"] = program.branch()
        return program

    def _with_planner(self, step: Step) -> Callable[..., Any]:
        """A copy of a v2 step that records its work on images, and does the rest as before."""

        def transform(value: Any, parameters: Any) -> Any:
            if isinstance(value, PENDING) and (program := self._planned(step, value)):
                return self._as_value(program)
            return step.transform.transform(made(value), parameters)

        clone: Any = copy.copy(step.transform)
        clone.transform = transform
        return clone  # type: ignore[no-any-return]

    def _as_program(self, value: Any) -> Program | None:
        """A program that this run may add to."""
        if isinstance(value, Program):
            return value
        if isinstance(value, Image.Image):
            value.load()
            self._info = value.info
        if (pending := program_of(value)) is not None:
            return pending.branch()
        return Program.of_pixels(value)

    def _as_value(self, value: Any) -> Any:
        if not isinstance(value, Program):
            return value
        value.stop_borrowing()
        return LazyImage(value, self._info) if value.pil else DeferredTensor(value)

    def _begin(self, program: Program | None) -> None:
        if program is not None:
            self._marks, self._decoded_by = list(program.marks), program.decoded_by

    def _mark(self, step: Step, source: object, start: int, after: Program | None) -> None:
        """Before the step, the image had `start` operations on `source`, or it had pixels."""
        if after is not None and (source is None or after.source is source):
            self._marks.append(Mark(step.name, start))
            return
        if self._strict and source is not None and not step.is_planned:
            raise NeedsPixels(
                f"strict=True, but {step.name} would run in the workers, and the decoding with it. "
                "Remove the step, or pass strict=False."
            )
        if isinstance(source, File):
            self._decoded_by = latest_decoder.get()
        self._marks = [mark._replace(start=-1) for mark in self._marks]
        self._marks.append(Mark(step.name, -1, LOOKED))

    def _end(self, program: Program | None) -> None:
        is_outermost = running_step.get() is None
        if program is not None:
            program.marks, program.decoded_by = tuple(self._marks), self._decoded_by
            if is_outermost:
                self._recording.shrink(program)
        elif is_outermost:
            decode = f"worker, {self._decoded_by or BY_DATASET}"
            self._recording.routes[route(decode, tuple(self._marks))] += 1

    def _generator(self) -> torch.Generator | None:
        sample = context.current.get()
        assert sample is not None
        if (generator := sample.torch_generator()) is not None:
            self._recording.note_generator("bypassed")
        return generator


def _by_own_code(transform: Callable[..., Any], *inputs: Any) -> Any:
    return call_with(running_step, transform, transform, *inputs)


def _first_program(data: object) -> Program | None:
    return next(filter(None, map(program_of, pending_in(data))), None)
