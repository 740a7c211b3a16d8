"""Takes a few images through a decoder without a loader."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from headrace._core import context
from headrace._core.context import BatchContext, SampleContext
from headrace._core.decoder import DecodePlan
from headrace._core.messages import Result
from headrace._core.scoped import call_with
from headrace._decode.codecs import dali
from headrace._decode.images import ImageBatches, ImageSettings


class Standalone:
    """Both halves of the decoder, one after the other, on the calling thread."""

    def __init__(self, settings: ImageSettings, device: torch.device | None) -> None:
        self._gpu = dali.gpu_or_none(device)
        plan = DecodePlan(device, settings.needs_stage(device), "worker")
        self.batches = ImageBatches(
            plan, settings, default_collate, True, dali.default_threads(), None
        )
        self.batches.noun = "image"
        self._stage = self.batches.open_stage(device, lambda tensor: tensor.to(self._gpu))

    def load(
        self, transform: Callable[[Any], Any], images: Sequence[Any]
    ) -> tuple[BatchContext, list[Any]]:
        """What a dataset would return for each image, were it in a loader."""
        batch = BatchContext((), 0, seeded=False, threaded=False, decoder=self.batches)
        batch.indices = range(len(images))
        samples: list[Any] = []
        place = SampleContext(batch, 0, samples)
        for image in images:
            samples.append(call_with(context.current, place, transform, image))
        return batch, samples

    def finish(self, batch: BatchContext, samples: list[Any]) -> Result:
        result = self.batches.make(batch, samples)
        if self.batches.plan.in_stage:
            result = self._stage.start(result)()
            if self._gpu is not None:  # The caller may use the batch on any stream.
                torch.cuda.current_stream(self._gpu).synchronize()
            self._stage.release()
        for notice in result.notices:
            warnings.warn(notice, stacklevel=3)
        return result

    def close(self) -> None:
        self.batches.close()
        self._stage.close()
