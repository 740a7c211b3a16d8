"""Runs a plan where its samples were loaded. Each source is decoded, cut and released in turn."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from headrace._core.messages import Line
from headrace._images.codecs import jpeg
from headrace._images.codecs.files import File, Name
from headrace._images.codecs.windows import WindowDecoder
from headrace._images.kernels import geometry, tensors
from headrace._images.pixels import Box, Pixels, as_array, as_batch, as_image, copied, cropped
from headrace._images.plan import ALONE, DECODED, Cut, Group, Plan, call_of
from headrace._images.program import Op
from headrace._images.run.calls import run_calls
from headrace.collate._memory import empty

_IN_MEMORY = "read: worker, from an image that the dataset has made"


@dataclass
class Report:
    """What goes to the trainer with a batch: lines for `explain()`, and warnings."""

    lines: Counter[Line] = field(default_factory=Counter)
    notices: list[str] = field(default_factory=list)


class Renderer:
    """Call it with no recording under way, or the libraries' calls would be recorded again."""

    def __init__(self, uses_dali: bool, threads: int) -> None:
        self.windows = WindowDecoder(uses_dali, threads)

    def run(self, plan: Plan, report: Report) -> list[Tensor]:
        """Each column, in the memory that will carry the batch."""
        columns = [empty(column.shape, column.dtype) for column in plan]
        groups = [(out, g) for out, each in zip(columns, plan, strict=True) for g in each.groups]
        for number, images in self.groups([group for _, group in groups], report):
            out, (rows, _, _, calls) = groups[number]
            if rows[-1] - rows[0] + 1 == len(rows):
                run_calls(images, calls, out=out[rows[0] : rows[-1] + 1])
            else:
                out[list(rows)] = run_calls(images, calls)
        return columns

    def groups(self, groups: Sequence[Group], report: Report) -> Iterator[tuple[int, Tensor]]:
        """Each group's number and its images, as soon as all of its cuts have been made."""
        places = [(n, row) for n, group in enumerate(groups) for row in range(len(group.pixels))]
        made: dict[int, dict[int, Pixels]] = {}
        for index, pixels in self.cut([cut for group in groups for cut in group.pixels], report):
            number, row = places[index]
            (images := made.setdefault(number, {}))[row] = pixels
            if len(images) == len(groups[number].pixels):
                yield number, _stacked([each for _, each in sorted(made.pop(number).items())])

    def cut(
        self, cuts: Sequence[Cut], report: Report, exact: bool = False
    ) -> Iterator[tuple[int, Pixels]]:
        """Each cut's position and result. With `exact`, that is the caller's to keep and change."""
        last = {cut.source: index for index, cut in enumerate(cuts)}
        for index, pixels, ops, origin in self._windows(cuts, report):
            source = cuts[index].source
            if not source.is_cut:
                report.lines[DECODED, origin] += 1
            if is_window := cuts[index].window[2:] != source.shape[1:]:
                report.lines[ALONE, "crop: worker"] += 1
            for op in ops:
                if op.kernel is not tensors.unchanged:
                    report.lines[ALONE, f"{op.kernel.name}: worker"] += 1
            if ops:
                pixels = _follow_trail(pixels, cuts[index], ops, exact)
            # A view would keep the whole photograph.
            is_view = ops[-1].kernel is geometry.crop if ops else is_window
            if (exact and not ops) or (is_view and not isinstance(pixels, Image.Image)):
                pixels = copied(pixels)
            if last[source] == index and not source.was_looked_at:
                source.trail = None, ()
            yield index, pixels

    def admit(self, image: Any, name: Name, report: Report) -> File | None:
        """The opened image's file, or None if it must be decoded at once."""
        file = read_file(image, name)
        return file if file.is_plain_jpeg else None  # Without a cache, only DALI gains by waiting.

    def close(self) -> None:
        self.windows.close()

    def _windows(
        self, cuts: Sequence[Cut], report: Report
    ) -> Iterator[tuple[int, Pixels, Sequence[Op], str]]:
        """Each cut's position, pixels, the ops that they still need, and where they came from."""
        views: dict[File, list[int]] = {}
        for index, (source, window, ops) in enumerate(cuts):
            if isinstance(content := source.content, File):
                content.was_used = True
                views.setdefault(content, []).append(index)
            else:
                is_whole = window[2:] == source.shape[1:]
                yield index, content if is_whole else cropped(content, window), ops, _IN_MEMORY
        unions = {file: _union([cuts[n].window for n in each]) for file, each in views.items()}
        for file, decoded, origin in self.windows.decode([*unions.items()], report.notices.append):
            for index in views[file]:
                source, (top, left, height, width), ops = cuts[index]
                box = top - unions[file][0], left - unions[file][1], height, width
                pixels = decoded if box[2:] == unions[file][2:] else cropped(decoded, box)
                pixels = _with_channels(pixels, source.shape[0])
                yield index, pixels, ops, f"decode: worker, {origin}"


def read_file(image: Any, name: Name) -> File:
    image.fp.seek(0)
    data = image.fp.read()
    return File(data, image.height, image.width, name, jpeg.is_plain(image, data))


def apply(op: Op, pixels: Pixels, exact: bool = False) -> Pixels:
    is_tensor = isinstance(pixels, Tensor)
    if not op.kernel.quick or (exact and is_tensor):
        result: Pixels = op.call[0](pixels, *op.call[1:])
        return result
    image = run_calls(as_batch(pixels), [call_of([op])])[0]
    return image if is_tensor else as_array(image)


def _follow_trail(pixels: Pixels, cut: Cut, ops: Sequence[Op], exact: bool) -> Pixels:
    """Goes on from the last result that this cut has in common with its source's latest."""
    key, known = cut.source.trail
    trail = []
    for op, (earlier, result) in zip(ops[:-1], known if key == cut.window else (), strict=False):
        if op is not earlier:
            break
        trail.append((op, pixels := result))
    for op in ops[len(trail) : -1]:
        trail.append((op, pixels := apply(op, pixels, exact)))
    cut.source.trail = cut.window, trail
    return apply(ops[-1], pixels, exact)


def _with_channels(pixels: Pixels, channels: int) -> Pixels:
    """DALI decodes a grey file as three equal channels, and Pillow as one."""
    if isinstance(pixels, np.ndarray):
        return pixels if channels == 3 else pixels[..., :1]
    image = as_image(pixels)
    return image if len(image.mode) == channels else image.convert("RGB")


def _stacked(images: Sequence[Pixels]) -> Tensor:
    if len(images) == 1:
        return as_batch(images[0])
    if any(isinstance(image, Tensor) for image in images):
        return torch.cat([as_batch(image) for image in images])
    return torch.from_numpy(np.array([as_array(image) for image in images])).permute(0, 3, 1, 2)


def _union(boxes: list[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    top, left = min(box[0] for box in boxes), min(box[1] for box in boxes)
    bottom, right = max(box[0] + box[2] for box in boxes), max(box[1] + box[3] for box in boxes)
    return top, left, bottom - top, right - left
