"""Decodes the JPEGs behind placeholders with DALI, as far as their final size."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from headrace._decode import dali, execute, files, ops
from headrace._decode.files import Jpeg
from headrace._decode.ops import Box, Op, Size
from headrace._decode.placeholder import Placeholder
from headrace._errors import Lost

# DALI and Pillow filter the outermost pixels differently, which shows in smaller images.
_LEAST_DALI_SIDE = 96
# In a window narrower than a block, the decoder may upsample chroma otherwise than Pillow.
_LEAST_WINDOW_WIDTH = 16


def define(gpu: bool, resizes: bool = True) -> dict[str, Any]:
    """The one graph: mixed decoding on CUDA, CPU operators elsewhere."""
    fn = dali.library().fn
    images = fn.decoders.image_slice(
        fn.external_source(name="jpeg", no_copy=True),
        fn.external_source(name="anchor"),
        fn.external_source(name="shape"),
        axis_names="HW",
        device="mixed" if gpu else "cpu",
        adjust_orientation=False,  # as Pillow
        jpeg_fancy_upsampling=True,  # as libjpeg; the mixed decoder must be asked
    )
    if resizes:
        size, interpolation = (fn.external_source(name=name) for name in ("size", "interpolation"))
        # NumPy has no type for the enum, and the operator takes no other.
        interpolation = fn.reinterpret(
            interpolation, dtype=dali.library().types.DALIDataType.INTERP_TYPE
        )
        images = fn.resize(images, size=size, interp_type=interpolation)
    return {"images": images}


class Jpegs:
    def __init__(self, device: torch.device | None, threads: int | None, resizes: bool) -> None:
        """On the CPU, torch resizes five times as fast as DALI: `resizes` is for a GPU's graph."""
        self._graph = dali.Graph(partial(define, resizes=resizes), device, threads)
        self._resizes = resizes

    def start(self, images: Sequence[Placeholder]) -> Callable[[], list[Placeholder | Lost]]:
        """The result has pixels behind each placeholder, and `Lost` for a file that is bad."""
        rows = [row for row, image in enumerate(images) if isinstance(image.source, Jpeg)]
        if not rows:
            return lambda: list(images)
        jobs = [self._job(images[row]) for row in rows]
        collect = self._graph.start(self._inputs([images[row] for row in rows], jobs))

        def finish() -> list[Placeholder | Lost]:
            try:
                outputs, refusal = collect()["images"], None
            except RuntimeError as error:
                refusal = str(error)  # handled below, to keep it out of Pillow's clearer error
            if refusal is not None:
                return _after_refusal(images, refusal)
            decoded: list[Placeholder | Lost] = list(images)
            for row, pixels, (*_, program) in zip(rows, outputs, jobs, strict=True):
                decoded[row] = sized(images[row], pixels.permute(2, 0, 1), program)
            dali.settled(outputs[0])  # `sized` may have left a GPU reading what is dropped here
            return decoded

        return finish

    def one(self, image: Placeholder) -> Placeholder:
        return or_raise(self.start([image])()[0])

    def close(self) -> None:
        self._graph.close()

    def _job(self, image: Placeholder) -> tuple[Box, Size | None, Sequence[Op]]:
        """The window, the size if DALI is to resize it, and what is left to do."""
        window, program = execute.split_window(image.source.size, image.program)
        top, left, height, width = window
        if width < _LEAST_WINDOW_WIDTH:
            rows = top, 0, height, image.source.size[1]
            return rows, None, [Op(ops.crop, (0, left, height, width)), *program]
        if self._resizes and _dali_resizes_well(program):
            return window, program[0].shared[0], program[1:]
        return window, None, program

    def _inputs(
        self, images: list[Placeholder], jobs: list[tuple[Box, Size | None, Sequence[Op]]]
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {
            "jpeg": [image.source.data for image in images],
            "anchor": np.array([window[:2] for window, *_ in jobs], np.int32),
            "shape": np.array([window[2:] for window, *_ in jobs], np.int32),
        }
        if self._resizes:
            types = dali.library().types
            modes = [types.INTERP_LINEAR if size else types.INTERP_NN for _, size, _ in jobs]
            inputs["size"] = np.array([size or window[2:] for window, size, _ in jobs], np.float32)
            inputs["interpolation"] = np.array([mode.value for mode in modes], np.int32)
        return inputs


def _dali_resizes_well(program: Sequence[Op]) -> bool:
    """Whether it starts with a resize for which DALI stays within half a level of Pillow."""
    # DALI does not clip between its passes, and a bicubic filter overshoots.
    if not program or program[0].kernel is not ops.resize or program[0].shared[1] != "bilinear":
        return False
    size = program[0].shared[0]
    for kernel, shared, _ in program[1:]:
        if kernel is ops.crop:
            size = shared[2:]
        elif kernel in execute.RESIZING:  # it may spread the outermost pixels
            return False
    return bool(min(size) >= _LEAST_DALI_SIDE)


def _after_refusal(images: Sequence[Placeholder], reason: str) -> list[Placeholder | Lost]:
    """DALI does not say which file it refused, and Pillow may yet read it."""
    decoded = [with_pillow(image) for image in images]
    if not any(isinstance(image, Lost) for image in decoded):
        warnings.warn(f"DALI failed on a batch that Pillow has decoded: {reason}", stacklevel=2)
    return decoded


def with_pillow(image: Placeholder) -> Placeholder | Lost:
    if not isinstance(image.source, Jpeg):
        return image
    window, program = execute.split_window(image.source.size, image.program)
    try:
        return sized(image, files.pixels_of(files.load_jpeg(image.source), window), program)
    except OSError as error:
        return Lost(error)


def or_raise(image: Placeholder | Lost) -> Placeholder:
    if isinstance(image, Lost):
        raise image.error
    return image


def sized(image: Placeholder, pixels: torch.Tensor, program: Sequence[Op]) -> Placeholder:
    return Placeholder(*execute.run_to_size(pixels, program), image.tv_image, image.in_trainer)
