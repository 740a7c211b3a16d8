"""A batch's plan: where each image's pixels come from, and the kernel calls that follow.

An image is first brought to its group's shape alone, by a `Cut` on the CPU or by a `Read` in the
stage's graph. Its other operations become calls on the whole group.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from headrace._core.messages import Line
from headrace._images.codecs.files import File
from headrace._images.kernels import geometry, tensors, tone
from headrace._images.kernels.kernel import Kernel
from headrace._images.pixels import Box, Shape, Size
from headrace._images.program import Op, Origin, Program

# The filters that the stage's graph has. Past this ratio one grows too wide for a GPU.
GRAPH_FILTERS, _STEEPEST = ("bilinear", "bicubic", "lanczos"), 64
# Up to this many pixels, cropping a whole group costs less than a call for each image.
_SMALL_PIXELS = 64 * 64
# The graph's output may have this many times the final pixels. More would take too much memory.
_MOST_EXCESS = 4
# On the CPU a group has about this size, so that it stays in the cache from call to call.
_CPU_GROUP_BYTES = 2**20
_MAGNIFYING = tone.autocontrast, tone.equalize, tone.look_up
# The order of `explain()`'s lines.
DECODED, ALONE, BY_GROUP, EARLY = range(4)


class Cut(NamedTuple):
    """What the CPU does to one image: it takes a window of the source, and makes each op's call."""

    source: Origin
    window: Box
    ops: Sequence[Op]


class Resize(NamedTuple):
    size: Size
    mode: str
    height_first: bool
    # The part of the result that is needed.
    kept: Box


class Read(NamedTuple):
    """What the stage's graph does to one JPEG."""

    file: File
    window: Box
    resizes: Sequence[Resize]
    # Whether a later step would magnify a difference in rounding.
    is_delicate: bool = False


class Call(NamedTuple):
    """One kernel, for some images of a group."""

    kernel: Kernel
    own: list[Any]
    shared: tuple[Hashable, ...]
    rows: Any = None  # None stands for every image.


class Group(NamedTuple):
    """Images of a column that have one shape when the calls begin."""

    rows: Any
    shape: Shape
    # A `Cut` for each image, or a `Read` for each. `run/packing.py` has the forms for the stage.
    pixels: Any
    calls: list[Call]


class Column(NamedTuple):
    """Images that end as one tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    groups: list[Group]


Plan = list[Column]


def make_plan(columns: Sequence[Sequence[Program]], in_stage: bool, graph: bool = False) -> Plan:
    return [_column(programs, in_stage, graph) for programs in columns]


def _column(programs: Sequence[Program], in_stage: bool, graph: bool) -> Column:
    first = programs[0]
    most = len(programs) if in_stage else max(1, _CPU_GROUP_BYTES // first.nbytes)
    kinds: dict[tuple[Shape, object], list[tuple[int, Cut | Read, list[Op]]]] = {}
    for row, program in enumerate(programs):
        start: Cut | Read
        if read := graph and _read(program):
            (start, shape, ops), dtype = read, None
        else:
            head, ops = split(program, in_stage)
            start, shape, dtype = cut_of(head), head.shape, head.dtype
        reshaping = [(op.kernel, op.shared) for op in ops if op.kernel.reshapes]
        kind = row // most, type(start), dtype or torch.uint8, *reshaping
        kinds.setdefault((shape, kind), []).append((row, start, ops))
    groups = []
    for (shape, _), members in kinds.items():
        rows, starts, lists = zip(*members, strict=True)
        groups.append(Group(rows, shape, starts, _schedule(lists)))
    return Column((len(programs), *first.shape), first.dtype or torch.uint8, groups)


def split(program: Program, in_stage: bool) -> tuple[Program, list[Op]]:
    """The image as it joins its group, and the operations that then remain."""
    rest = []
    while (op := program.op) and (parent := program.parent):
        _, height, width = parent.shape
        if not op.kernel.run or (op.kernel.slow and not in_stage):
            break
        if height * width > _SMALL_PIXELS and (height, width) != program.shape[1:]:
            break
        if op.kernel is not tensors.unchanged:
            rest.append(op)
        program = parent
    return program, rest[::-1]


def cut_of(program: Program, exact: bool = False) -> Cut:
    """With `exact`, calls on tensors are made just as they were recorded, to keep their strides."""
    if program.op is None:
        return Cut(program.source, (0, 0, *program.shape[1:]), ())
    return Cut(program.source, *fold_crops(program.source.shape[1:], program.ops(), exact))


def fold_crops(size: Size, ops: Sequence[Op], exact: bool = False) -> tuple[Box, list[Op]]:
    """The window that the first crops leave of an image, and the operations on that window."""
    top, left, (height, width) = 0, 0, size
    passed: list[Op] = []
    flipped: set[Hashable] = set()
    for number, op in enumerate(ops):
        if op.kernel is geometry.crop:
            down, across, new_height, new_width = op.call[1]
            top += height - new_height - down if -2 in flipped else down
            left += width - new_width - across if -1 in flipped else across
            height, width = new_height, new_width
        elif op.kernel is geometry.flip:
            flipped ^= set(op.shared)
            passed.append(op)
        elif op.kernel.pointwise and not exact:
            passed.append(op)
        else:
            return (top, left, height, width), [*passed, *ops[number:]]
    return (top, left, height, width), passed


def _read(program: Program) -> tuple[Read, Shape, list[Op]] | None:
    """None unless the graph's crops and resizes settle the image's size, or nearly so."""
    file = program.source.content
    if not (isinstance(file, File) and file.is_plain_jpeg):
        return None
    ops = [op for op in program.ops() if op.kernel is not tensors.unchanged]
    window, ops = fold_crops((file.height, file.width), ops)
    kept, resizes = window, []
    while True:
        # A flip gives the same after a resize as before it.
        flips = list(itertools.takewhile(lambda op: op.kernel is geometry.flip, ops))
        if len(flips) == len(ops) or (op := ops[len(flips)]).kernel is not geometry.resize:
            break
        size, mode, height_first = cast("tuple[Size, str, bool]", op.shared)
        if mode not in GRAPH_FILTERS or max(kept[2] / size[0], kept[3] / size[1]) > _STEEPEST:
            return None
        kept, ops = fold_crops(size, flips + ops[len(flips) + 1 :])
        resizes.append(Resize(size, mode, height_first, kept))
    limit = max(_SMALL_PIXELS, _MOST_EXCESS * program.shape[1] * program.shape[2])
    if kept[2] * kept[3] > limit or not all(op.kernel.run for op in ops):
        return None
    read = Read(file, window, resizes, any(op.kernel in _MAGNIFYING for op in ops))
    return read, (program.source.shape[0], kept[2], kept[3]), ops


def _schedule(lists: Sequence[Sequence[Op]]) -> list[Call]:
    """One call for all the images that are due the same kernel, in each image's own order."""
    if len(lists) == 1:
        return [call_of([op]) for op in lists[0]]
    remaining = [iter(ops) for ops in lists]
    due: dict[tuple[Kernel, Hashable], dict[int, Op]] = {}
    calls: list[Call] = []
    rows: Sequence[int] = range(len(lists))
    while True:
        for row in rows:
            if op := next(remaining[row], None):
                due.setdefault((op.kernel, op.shared), {})[row] = op
        if not due:
            return calls
        # A kernel that reshapes waits until every image is due it.
        ops = due.pop(max(due, key=lambda key: (not key[0].reshapes, len(due[key]))))
        rows = sorted(ops)
        call = call_of([ops[row] for row in rows])
        calls.append(call if len(rows) == len(lists) else call._replace(rows=np.array(rows)))


def call_of(ops: Sequence[Op]) -> Call:
    columns = zip(*[op.own for op in ops], strict=True)
    return Call(ops[0].kernel, [*map(_joined, columns)], ops[0].shared)


def _joined(values: tuple[Any, ...]) -> Any:
    """Numbers and tuples become rows of an array, and arrays are joined."""
    if isinstance(values[0], np.ndarray):
        return np.concatenate(values)
    if len(values) > 1 and values.count(values[0]) == len(values):
        return np.array(values[:1]).repeat(len(values), 0)  # NumPy reads tuples slowly.
    return np.array(values)


def outline(plan: Plan, place: str) -> Counter[Line]:
    """What runs in `place`, for how many images. Whoever runs a `Cut` tells of that."""
    lines: Counter[Line] = Counter()
    for group in (group for column in plan for group in column.groups):
        for read in group.pixels if isinstance(group.pixels[0], Read) else ():
            lines[DECODED, f"decode: {place}, with DALI"] += 1
            lines[ALONE, f"crop: {place}"] += read.window[2:] != (read.file.height, read.file.width)
            lines[ALONE, f"resize: {place}"] += len(read.resizes)
        for call in group.calls:
            rows = group.rows if call.rows is None else call.rows
            lines[BY_GROUP, f"{call.kernel.name}: {place}"] += len(rows)
    return +lines


def describe(lines: Mapping[Line, int]) -> list[str]:
    in_order = sorted(lines, key=lambda line: line[0])
    return [f"{line[1]} ({lines[line]} image{'s' * (lines[line] != 1)})" for line in in_order]
