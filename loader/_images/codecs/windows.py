"""Decodes part of each file on the CPU, where its sample was loaded."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from headrace._images.codecs import dali
from headrace._images.codecs.files import File, Warn
from headrace._images.codecs.pool import PipelinePool
from headrace._images.pixels import Array, Box, Pixels, cropped

# In a window narrower than a block, the decoder may upsample chroma differently from Pillow.
LEAST_WIDTH = 16
# Enough to spread the cost of a call to DALI, and few enough to bound the windows' memory.
_PIXELS_A_THREAD = 2**21
# Each of DALI's threads has a heap of its own, which keeps the room of its largest window. The
# training process gets new threads in every epoch, so there Pillow decodes windows past this size.
_LARGE_PIXELS = 2**20


def decode_windows(jpeg: Any) -> Any:
    """DALI's operator, which skips most of what lies outside a window."""
    fn = dali.library().fn
    anchor, shape = fn.external_source(name="anchor"), fn.external_source(name="shape")
    # Pillow does not turn an image by its EXIF tag either.
    return fn.decoders.image_slice(jpeg, anchor, shape, axis_names="HW", adjust_orientation=False)


def _define(gpu: bool) -> dict[str, Any]:
    return {"images": decode_windows(dali.library().fn.external_source(name="jpeg", no_copy=True))}


class WindowDecoder:
    """Uses DALI where it can, and else Pillow. Both give the same bytes."""

    def __init__(self, uses_dali: bool, threads: int) -> None:
        self.uses_dali = uses_dali
        self._threads = threads
        self._graphs = PipelinePool(partial(dali.Graph, _define, None, threads))

    def decode(
        self, jobs: Sequence[tuple[File, Box]], warn: Warn
    ) -> Iterator[tuple[File, Pixels, str]]:
        """Each file's window in RGB or grey, and the library that made it. A few come at a time."""
        part: list[tuple[File, Box]] = []
        pixels, most = 0, _LARGE_PIXELS if get_worker_info() is None else math.inf
        for file, box in jobs:
            is_for_dali = self.uses_dali and file.is_plain_jpeg and box[2] * box[3] <= most
            if not is_for_dali or file.image is not None:
                yield file, with_pillow(file, box), "with Pillow"
                continue
            part.append((file, box))
            pixels += box[2] * box[3]
            if pixels >= _PIXELS_A_THREAD * self._threads:
                yield from self._decode_part(part, warn)
                part, pixels = [], 0
        if part:
            yield from self._decode_part(part, warn)

    def close(self) -> None:
        self._graphs.close()

    def _decode_part(
        self, jobs: list[tuple[File, Box]], warn: Warn
    ) -> Iterator[tuple[File, Pixels, str]]:
        read = [
            box if box[3] >= LEAST_WIDTH else (box[0], 0, box[2], file.width) for file, box in jobs
        ]
        arrays = self._with_dali([file for file, _ in jobs], read, warn)
        for row, (file, box) in enumerate(jobs):
            if arrays:
                yield file, cropped(arrays[row], (0, box[1] - read[row][1], *box[2:])), "with DALI"
            else:
                yield file, with_pillow(file, box), "with Pillow"

    def _with_dali(self, files: list[File], windows: list[Box], warn: Warn) -> list[Array]:
        """Nothing, if DALI fails."""
        data = [np.frombuffer(file.data, np.uint8) for file in files]
        boxes = np.array(windows, np.int32)

        def inputs(rows: slice) -> dali.Inputs:
            return {"jpeg": data[rows], "anchor": boxes[rows, :2], "shape": boxes[rows, 2:]}

        with self._graphs.one() as graph:
            try:
                return graph.start(inputs(slice(None)))()["images"].arrays()
            except dali.ERRORS as error:
                errors = graph.refusals(inputs(slice(n, n + 1)) for n in range(len(files)))
                self.uses_dali = len(files) == 1 or not all(errors)
                for text in refusal_warnings([file.name for file in files], errors, error):
                    warn(text)
                return []


def with_pillow(file: File, window: Box) -> Pixels:
    image: Any = file.decode()
    if window[2:] != (file.height, file.width):
        image = cropped(image, window)
    return image if image.mode in ("RGB", "L") else image.convert("RGB")  # type: ignore[no-any-return]


def refusal_warnings(
    names: Sequence[object], errors: Sequence[Exception | None], of_batch: Exception
) -> list[str]:
    """What to say once a batch has failed, and each of its files has been tried alone."""
    if not any(errors) or (all(errors) and len(errors) > 1):
        return [f"DALI failed on a whole batch, so Pillow decodes it: {dali.cause(of_batch)}"]
    return [
        f"DALI failed on {name}, so Pillow decodes its batch: {dali.cause(error)}"
        for name, error in zip(names, errors, strict=True)
        if error
    ]
