"""Puts a plan into the form in which it crosses to the stage: two buffers, and little else."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace._images.codecs.files import File
from headrace._images.plan import Call, Cut, Group, Plan, Read
from headrace._images.run.cpu import Renderer, Report
from headrace._images.run.graph import Geometry, Numbers, edge_gains
from headrace._images.run.tape import Step
from headrace.collate._memory import empty
from headrace.collate._walk import replace

_ALIGNMENT = 64


class Span(NamedTuple):
    """Where a tensor lies in the buffer of parameters."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def within(self, buffer: Tensor) -> Tensor:
        end = self.offset + math.prod(self.shape) * self.dtype.itemsize
        return buffer[self.offset : end].view(self.dtype).view(self.shape)


class FromGraph(NamedTuple):
    """A group's pixels, when they are the next images of the graph's output."""

    edge_gains: Span | None


class Encoded(NamedTuple):
    """The graph's input. Its images are in the order of the columns and their groups."""

    files: Tensor  # one after another
    offsets: NDArray[np.int64]
    file_of: Numbers
    geometry: Geometry
    names: list[str]  # for errors


class Packed(NamedTuple):
    """A batch on its way to the stage."""

    # The batch, with a `Slot` wherever images belong.
    rest: Any
    # Each array in these two is a `Span`, and a group's pixels are a `Span` or `FromGraph`.
    plan: Plan
    steps: list[Step]
    # The number of the first step. The worker has run those before it.
    first_step: int
    # All that the device needs beside the files, so that one copy takes it there.
    parameters: Tensor
    encoded: Encoded | None


def pack(
    rest: Any, plan: Plan, steps: list[Step], first_step: int, renderer: Renderer, report: Report
) -> Packed:
    """Makes the cuts, which are for images that the graph cannot take."""
    parts: list[tuple[Span, Tensor]] = []
    end = 0

    def span(values: Any) -> Span:
        nonlocal end
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.asarray(values))
        parts.append((Span(end, tensor.dtype, tuple(tensor.shape)), tensor))
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        return parts[-1][0]

    ours = [group for each in plan for group in each.groups if isinstance(group.pixels[0], Cut)]
    made = {
        id(ours[n]): span(each.permute(0, 2, 3, 1)) for n, each in renderer.groups(ours, report)
    }
    reads: list[Read] = []

    def packed(group: Group) -> Group:
        if (pixels := made.get(id(group))) is None:
            reads.extend(group.pixels)
            gains = np.array([edge_gains(read) for read in group.pixels], np.float32)
        calls = [
            Call(kernel, [*map(span, own)], shared, None if rows is None else span(rows))
            for kernel, own, shared, rows in group.calls
        ]
        source = pixels or FromGraph(span(gains) if (gains != 1).any() else None)
        return Group(span(group.rows), group.shape, source, calls)

    plan = [column._replace(groups=[*map(packed, column.groups)]) for column in plan]
    steps = replace(steps, Tensor, span)
    parameters = empty((end,), torch.uint8)
    for place, tensor in parts:
        place.within(parameters).copy_(tensor)
    return Packed(rest, plan, steps, first_step, parameters, _encoded(reads) if reads else None)


def _encoded(reads: Sequence[Read]) -> Encoded:
    numbers: dict[File, int] = {}
    file_of = np.array([numbers.setdefault(read.file, len(numbers)) for read in reads], np.int32)
    offsets = np.cumsum([0, *(len(file.data) for file in numbers)])
    buffer = empty((int(offsets[-1]),), torch.uint8)
    np.concatenate([np.frombuffer(file.data, np.uint8) for file in numbers], out=buffer.numpy())
    for file in numbers:
        file.was_used = True
    names = [str(file.name) for file in numbers]
    return Encoded(buffer, offsets, file_of, Geometry.of(reads), names)
