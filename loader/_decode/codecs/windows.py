"""Decodes part of each JPEG on the CPU, where a sample is loaded."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from headrace._decode.codecs import dali
from headrace._decode.codecs.files import File, Warn
from headrace._decode.codecs.pool import PipelinePool
from headrace._decode.pixels import Box, pixels_of

# In a window narrower than a block, the decoder may upsample chroma differently from Pillow.
_LEAST_WIDTH = 16


def _define(gpu: bool) -> dict[str, Any]:
    fn = dali.library().fn
    jpeg = fn.external_source(name="jpeg", no_copy=True)
    anchor, shape = fn.external_source(name="anchor"), fn.external_source(name="shape")
    # Pillow does not turn an image by its EXIF tag either.
    images = fn.decoders.image_slice(jpeg, anchor, shape, axis_names="HW", adjust_orientation=False)
    return {"images": images}


class WindowDecoder:
    """Uses DALI, which skips most of what lies outside a window, or else Pillow."""

    def __init__(self, uses_dali: bool, threads: int) -> None:
        self.uses_dali = uses_dali
        self._graphs = PipelinePool(partial(dali.Graph, _define, None, threads))

    def library_for(self, file: File) -> str:
        return "DALI" if self.uses_dali and file.is_plain_jpeg and not file.is_decoded else "Pillow"

    def decode(self, jobs: Sequence[tuple[File, Box]], warn: Warn) -> list[torch.Tensor]:
        """Three channels of each window. Both libraries give the same bytes."""
        for file, _ in jobs:
            file.note_use()
        rows = [row for row, (file, _) in enumerate(jobs) if self.library_for(file) == "DALI"]
        by_dali = dict(
            zip(
                rows,
                self._with_dali([jobs[row] for row in rows], warn) if rows else (),
                strict=False,
            )
        )
        return [
            by_dali[row] if row in by_dali else with_pillow(*job) for row, job in enumerate(jobs)
        ]

    def _with_dali(self, jobs: Sequence[tuple[File, Box]], warn: Warn) -> list[torch.Tensor]:
        """Nothing, if DALI fails."""
        read = [
            box if box[3] >= _LEAST_WIDTH else (box[0], 0, box[2], file.width) for file, box in jobs
        ]
        data = [np.frombuffer(file.data, np.uint8) for file, _ in jobs]
        boxes = np.array(read, np.int32)

        def inputs(rows: slice) -> dali.Inputs:
            return {"jpeg": data[rows], "anchor": boxes[rows, :2], "shape": boxes[rows, 2:]}

        with self._graphs.one() as graph:
            try:
                arrays = graph.start(inputs(slice(None)))()["images"].arrays()
            except dali.ERRORS as error:
                errors = graph.refusals(inputs(slice(n, n + 1)) for n in range(len(jobs)))
                self.uses_dali = len(jobs) == 1 or not all(errors)
                for text in refusal_warnings([file.name for file, _ in jobs], errors, error):
                    warn(text)
                return []
        return [
            torch.from_numpy(array[:, box[1] - window[1] :][:, : box[3]].transpose(2, 0, 1))
            for array, (_, box), window in zip(arrays, jobs, read, strict=True)
        ]

    def close(self) -> None:
        self._graphs.close()


def with_pillow(file: File, window: Box) -> torch.Tensor:
    top, left, height, width = window
    image = file.decode().crop((left, top, left + width, top + height))
    return pixels_of(image if image.mode == "RGB" else image.convert("RGB"))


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
