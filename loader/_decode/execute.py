"""Runs operations: those that set the size on each image, and the rest on whole batches."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headrace._decode import colour, ops
from headrace._decode.ops import Box, Op, Size

RESIZING = {ops.crop, ops.pad, ops.resize, ops.resize_bytes, ops.resize_nearest, ops.resize_tensor}
# These change the type or the channels, so a batch must take them all together.
_CONVERTING = {ops.cast, ops.rescale, colour.grey}
_IN_PLACE = {ops.erase, ops.normalize, ops.to_unit}


def split_window(size: Size, program: Sequence[Op]) -> tuple[Box, Sequence[Op]]:
    """The only part of the image that needs decoding, and what is then left to do."""
    top, left, height, width = 0, 0, *size
    done = 0
    while done < len(program) and program[done].kernel is ops.crop:
        down, across, height, width = program[done].shared
        top, left, done = top + down, left + across, done + 1
    return (top, left, height, width), program[done:]


def run_to_size(pixels: Tensor, program: Sequence[Op]) -> tuple[Tensor, Sequence[Op]]:
    """Take one image as far as its final size. Also returns what is left to do."""
    end = max((n + 1 for n, op in enumerate(program) if op.kernel in RESIZING), default=0)
    return run_one(pixels, program[:end]) if end else pixels, program[end:]


def run_one(pixels: Tensor, program: Sequence[Op], out: Tensor | None = None) -> Tensor:
    """Never changes `pixels`. With `out`, the result is made there."""
    source = images = _as_batch(pixels)
    target = None if out is None else out.unsqueeze(0)
    for kernel, shared, own in program:
        if kernel is ops.cast and target is not None and _is_like(target, images, *shared):
            images = target.copy_(images)  # the rest can then work in place, in the cache
            continue
        if kernel in _IN_PLACE and images.untyped_storage() is source.untyped_storage():
            images = images.clone()
        images = kernel(images, (own,), *shared)
    if target is not None and images is not target:
        images = target.copy_(images)
    return images[0]


def run_together(images: Tensor, programs: Sequence[Sequence[Op]]) -> Tensor:
    """One call for all the images that are due the same kernel. Works in place where it can.

    The programs must keep the size, and have equal `conversions`.
    """
    remaining = {row: deque(program) for row, program in enumerate(programs) if program}
    while remaining:
        due: dict[tuple[Any, ...], list[int]] = {}
        for row, program in remaining.items():
            due.setdefault(program[0][:2], []).append(row)
        (kernel, shared), rows = max(
            due.items(), key=lambda group: (group[0][0] not in _CONVERTING, len(group[1]))
        )
        own = [remaining[row].popleft().own for row in rows]
        if len(rows) == len(images):
            images = kernel(images, own, *shared)
        else:
            chosen = torch.tensor(rows, device=images.device)
            images[chosen] = kernel(images[chosen], own, *shared)
        remaining = {row: program for row, program in remaining.items() if program}
    return images.contiguous()


def conversions(program: Sequence[Op]) -> tuple[Op, ...]:
    return tuple(op for op in program if op.kernel in _CONVERTING)


def is_interleaved(pixels: Tensor) -> bool:
    """Whether a (C, H, W) tensor lies in memory as decoders write it."""
    return pixels.ndim == 3 and pixels.shape[0] > 1 and pixels.stride(0) == 1


def _as_batch(pixels: Tensor) -> Tensor:
    # Torch's fast resize is chosen by the strides, that of the batch axis included.
    if is_interleaved(pixels):
        return pixels.permute(1, 2, 0).unsqueeze(0).permute(0, 3, 1, 2)
    return pixels.unsqueeze(0)


def _is_like(target: Tensor, images: Tensor, dtype: torch.dtype) -> bool:
    return target.dtype == dtype and target.shape == images.shape and images is not target
