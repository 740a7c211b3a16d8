"""Turns a batch's programs into the few buffers and arrays that a worker sends to the stage."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace._decode.codecs.files import File
from headrace._decode.codecs.stage_graph import FILTERS, STEEPEST, Geometry, Numbers
from headrace._decode.kernels import geometry, resize
from headrace._decode.kernels.kernel import Op
from headrace._decode.kernels.schedule import Call, reshaping, schedule
from headrace._decode.pixels import Box, Size
from headrace._decode.program import Program
from headrace._decode.recording import Recording
from headrace._decode.render import Partial, end_of_lone_ops
from headrace._decode.routes import route
from headrace.collate._memory import empty


@dataclass(frozen=True)
class Slot:
    """Stands in a batch for a column of images, or for one row of it."""

    column: int
    row: int | None = None
    tv_image: bool = False


class Group(NamedTuple):
    """Images of one column that run as a batch: first those from the graph, then `pixels`."""

    shape: tuple[int, int, int]
    from_graph: int
    pixels: Tensor | None  # (N, H, W, C), for the images that the worker has decoded
    calls: list[Call]


class Column(NamedTuple):
    """Images that end in one shape and type."""

    groups: list[Group]
    # Where each image lies once the groups are joined. None if they are in order.
    order: NDArray[np.int64] | None


class Encoded(NamedTuple):
    """The graph's input. Its images are in the order of the columns and their groups."""

    files: Tensor  # one after another
    offsets: NDArray[np.int64]
    file_of: Numbers
    geometry: Geometry
    names: list[str]  # for errors


class Packed(NamedTuple):
    """A batch on its way to the stage."""

    # The collated batch, or an `Uncollated`, with a `Slot` wherever images belong.
    rest: Any
    columns: list[Column]
    encoded: Encoded | None


class _GraphJob(NamedTuple):
    """An image that the graph takes to its size, and the operations that then remain."""

    jpeg: File
    shape: tuple[int, int, int]
    windows: list[Box]
    resizes: list[tuple[Size, str, bool]]
    ops: list[Op]

    @property
    def kind(self) -> Hashable:
        return self.shape, torch.uint8, reshaping(self.ops)


def pack(
    rest: Any, columns: Sequence[Sequence[Program]], recording: Recording, place: str, graph: bool
) -> Packed:
    """Decodes what the graph cannot take, or all without `graph`. `place` names the stage."""
    programs = list(itertools.chain(*columns))
    jobs = [_graph_job(program) if graph else None for program in programs]
    ours = [program for program, job in zip(programs, jobs, strict=True) if job is None]
    ends = [program.end_of_step(end_of_lone_ops(program, on_cpu=False)) for program in ours]
    partials = iter(recording.recorder.renderer.start(ours, ends, recording.notices.append))
    for program, end in zip(ours, ends, strict=True):
        recording.count(program, end, place)
    for program, job in zip(programs, jobs, strict=True):
        if job is not None:
            recording.routes[route(f"{place}, with DALI", program.marks, 0, place)] += 1

    images = (next(partials) if job is None else job for job in jobs)
    in_graph: list[_GraphJob] = []
    packed = [_column(list(itertools.islice(images, len(each))), in_graph) for each in columns]
    return Packed(rest, packed, _encoded(in_graph) if in_graph else None)


def _column(images: list[_GraphJob | Partial], in_graph: list[_GraphJob]) -> Column:
    kinds: dict[Hashable, list[int]] = {}
    for row, image in enumerate(images):
        kinds.setdefault(image.kind, []).append(row)
    groups, rows_in_order = [], []
    for rows in kinds.values():
        rows.sort(key=lambda row: isinstance(images[row], Partial))
        members = [images[row] for row in rows]
        jobs = [image for image in members if isinstance(image, _GraphJob)]
        decoded = [image.pixels.permute(1, 2, 0) for image in members if isinstance(image, Partial)]
        pixels = None
        if decoded:
            pixels = torch.stack(
                decoded, out=empty((len(decoded), *decoded[0].shape), decoded[0].dtype)
            )
        height, width, channels = (
            decoded[0].shape if decoded else (*jobs[0].shape[1:], jobs[0].shape[0])
        )
        calls = schedule([image.ops for image in members])
        groups.append(Group((channels, height, width), len(jobs), pixels, calls))
        in_graph += jobs
        rows_in_order += rows
    is_in_order = rows_in_order == list(range(len(images)))
    return Column(groups, None if is_in_order else np.argsort(rows_in_order))


def _encoded(jobs: list[_GraphJob]) -> Encoded:
    numbers: dict[File, int] = {}
    file_of = np.array([numbers.setdefault(job.jpeg, len(numbers)) for job in jobs], np.int32)
    offsets = np.cumsum([0, *(len(jpeg.data) for jpeg in numbers)])
    buffer = empty((int(offsets[-1]),), torch.uint8)
    np.concatenate([np.frombuffer(jpeg.data, np.uint8) for jpeg in numbers], out=buffer.numpy())

    count = max(len(job.resizes) for job in jobs)
    windows, resizes = [], []
    for job in jobs:
        # An image with fewer resizes than the others is resized to the size that it has.
        spare, size = count - len(job.resizes), job.shape[1:]
        windows.append(job.windows + [(0, 0, *size)] * spare)
        each = job.resizes + [(size, "bilinear", False)] * spare
        resizes.append([(*new, _FILTER_NUMBERS[mode], first) for new, mode, first in each])
    table = np.array(resizes, np.int32).reshape(len(jobs), count, 4)
    shapes = Geometry(np.array(windows, np.int32), table[..., :2], table[..., 2], table[..., 3])
    return Encoded(buffer, offsets, file_of, shapes, [str(jpeg.name) for jpeg in numbers])


_FILTER_NUMBERS = {mode: number for number, mode in enumerate(FILTERS)}


def _graph_job(program: Program) -> _GraphJob | None:
    """None unless the image's size is settled by crops, flips and resizes that the graph has."""
    if not (isinstance(program.source, File) and program.source.is_plain_jpeg):
        return None
    top, left, height, width = 0, 0, *program.source_size
    windows: list[Box] = []
    resizes: list[tuple[Size, str, bool]] = []
    flipped: set[Any] = set()  # The flips wait until the end, so a crop behind one is mirrored.
    done = 0
    for kernel, own, shared in program.ops:
        arguments: Any = (*own, *shared)
        if kernel is geometry.flip:
            flipped ^= set(shared)
        elif kernel is geometry.crop:
            down, across, new_height, new_width = arguments
            top += height - new_height - down if -2 in flipped else down
            left += width - new_width - across if -1 in flipped else across
            height, width = new_height, new_width
        elif kernel is resize.resize and _is_for_graph((height, width), arguments[0], arguments[1]):
            windows.append((top, left, height, width))
            resizes.append(arguments)
            top, left, (height, width) = 0, 0, arguments[0]
        else:
            break
        done += 1
    if any(op.kernel.alone for op in program.ops[done:]):
        return None
    ops = [Op(geometry.flip, (), (dim,)) for dim in sorted(flipped)] + program.ops[done:]
    shape = program.source_channels, height, width
    return _GraphJob(program.source, shape, [*windows, (top, left, height, width)], resizes, ops)


def _is_for_graph(old: Size, new: Size, mode: str) -> bool:
    return mode in FILTERS and max(old[0] / new[0], old[1] / new[1]) <= STEEPEST
