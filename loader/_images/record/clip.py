"""A video clip as a deferred tensor. A call on it is recorded for each frame, as for an image."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace._images.pixels import Array, Pixels
from headrace._images.program import Program
from headrace._images.record import methods, recording
from headrace._images.record.image import AS_TENSOR, in_memory
from headrace._images.record.recording import Cell, Recording
from headrace._images.record.tensor import (
    DeferredTensor,
    deferred_tensor,
    program_of,
    real,
    with_cell,
)


class Clip(Cell):
    """It has a deferred tensor for each frame, until it has its pixels."""

    __slots__ = "_crop", "_frames"

    def __init__(self, frames: list[DeferredTensor], crop: tuple[Clip, Any] | None = None) -> None:
        super().__init__(None)
        self._frames: list[DeferredTensor] | None = frames
        # The clip whose memory this one shares, and the index that leads here from it.
        self._crop = crop

    @property
    def frames(self) -> list[DeferredTensor] | None:
        return None if self._crop and not self._crop[0].frames else self._frames

    @property
    def is_deferred(self) -> bool:
        return self.frames is not None

    def made(self) -> Pixels:
        if self._crop:
            return self._crop[0].made()[self._crop[1]]  # type: ignore[index]
        if (frames := self._frames) is not None:
            recording.look([frame._cell for frame in frames])
            # Unlike `stack`, this keeps the channels last if the frames have them there.
            pixels = torch.cat([_as_batch(real(frame, swap=False)) for frame in frames])
            self.pixels, self._frames = pixels if self.pixels is None else self.pixels, None
        assert self.pixels is not None
        return self.pixels


def _as_batch(frame: Tensor) -> Tensor:
    return frame.permute(1, 2, 0)[None].permute(0, 3, 1, 2) if frame.stride(0) == 1 else frame[None]


def frame_tensor(pixels: Array) -> Tensor:
    """Deferred inside a loader with `decode`. Nobody else may hold the array."""
    if (current := recording.deferring()) is None or not current.is_worthwhile():
        return torch.from_numpy(pixels).permute(2, 0, 1)
    current.hold(pixels.nbytes)
    return deferred_tensor(current, in_memory(pixels).converted(AS_TENSOR, torch.uint8))


def clip_tensor(frames: Sequence[Array]) -> Tensor:
    if (current := recording.deferring()) is not None:
        each: list[Any] = [frame_tensor(frame) for frame in frames]
        if all(map(program_of, each)):
            return _deferred(current, each)
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def programs_of(value: object) -> list[Program] | None:
    """Those of its frames. None unless it is a deferred clip."""
    frames = _frames_of(value) or []
    programs = [program for frame in frames if (program := program_of(frame))]
    return programs if frames and len(programs) == len(frames) else None


def by_frame(clip: Any, record: Callable[[DeferredTensor], Any], index: Any = None) -> Any:
    """What `record` makes of each frame, as a clip. None if it declines."""
    if not (current := recording.deferring()) or not (frames := _frames_of(clip)):
        return None
    results = []
    for frame in frames:
        if (result := record(frame)) is None:
            return None
        results.append(result)
    if results[0] is frames[0]:  # The call works in place, or changes nothing.
        return clip
    return _deferred(current, results, index and (clip._cell, index))


def record(current: Recording, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A tensor's methods, where they count axes from the end, and so mean the same on a frame."""
    if not args or type(args[0]) is not DeferredTensor or not _frames_of(args[0]):
        return NotImplemented
    is_indexing = function in (Tensor.__getitem__, Tensor.__setitem__)
    if is_indexing and not (type(args[1]) is tuple and args[1] and args[1][0] is ...):
        return NotImplemented
    if function is Tensor.flip and not all(
        type(dim) is int and dim < 0 for dim in (*args[1:], *kwargs.values())
    ):
        return NotImplemented

    def on_frame(frame: DeferredTensor) -> Any:
        result = methods.record(current, function, (frame, *args[1:]), kwargs)
        return frame if result is None else None if result is NotImplemented else result

    if (result := by_frame(args[0], on_frame, args[1] if is_indexing else None)) is None:
        return NotImplemented
    return None if function is Tensor.__setitem__ else result


def _frames_of(value: object) -> list[DeferredTensor] | None:
    cell = value._cell if isinstance(value, DeferredTensor) else None
    return cell.frames if isinstance(cell, Clip) else None


def _deferred(
    current: Recording, frames: list[Any], crop: tuple[Clip, Any] | None = None
) -> Tensor:
    return with_cell(current, Clip(frames, crop), (len(frames), *frames[0].shape), frames[0].dtype)
