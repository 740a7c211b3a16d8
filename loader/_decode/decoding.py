"""A loader's `decode` option at work: what happens to each sample, and then to their batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.data import default_collate, default_convert

from headrace._decode import batches, dali, files, jpegs
from headrace._decode.batches import Renderer
from headrace._decode.jpegs import Jpegs
from headrace._decode.placeholder import Placeholder
from headrace._decode.spares import Spares
from headrace._errors import Lost, settle
from headrace._messages import Failure, Uncollated, show
from headrace._options import OnError
from headrace._scope import Draft

# The batch, its number of samples, and the errors that `on_error` let pass.
Finished = tuple[Any, int, list[Failure]]

# Enough to spread the cost of a call to DALI, and few enough to bound its windows' memory.
_IMAGES_A_THREAD = 32


@dataclass
class Decoding:
    collate_fn: Callable[[Any], Any]
    batched: bool
    on_error: OnError
    device: torch.device | None
    # DALI's threads where samples are loaded, unless a decoder says.
    threads: int | None
    # What the loader does to each sample; None where the dataset calls the decoder.
    wrap: Callable[[Any], Any] | None = None
    # Whether some decoder runs in the trainer's process. Those inside a dataset might.
    needs_stage: bool = True
    is_graph: bool = False
    # Whether a decoder is known to exist. Some batches may still have no use for it.
    has_decoder: bool = False
    _graphs: dict[int, Spares[Jpegs]] = field(default_factory=dict)

    @property
    def collates_late(self) -> bool:
        """A custom `collate_fn` must see pixels wherever they are made, so it runs in `next()`."""
        return self.collate_fn is not (default_collate if self.batched else default_convert)

    def decode_one(self, image: Placeholder) -> Placeholder:
        """For a step that needs the pixels now."""
        return jpegs.or_raise(self._decode([image], threads=1)[0])

    def finish(self, draft: Draft, samples: Any) -> Finished:
        """Where the samples were loaded: make the batch, or leave it to the stage."""
        if isinstance(samples, Mapping) or not isinstance(samples, Sequence):
            raise TypeError("decode needs a list with one sample for each index from __getitems__")
        batch = Uncollated(list(samples), list(draft.indices[: len(samples)]))
        if self.is_graph:
            return batch, len(samples), []
        found = [batches.placeholders(sample) for sample in samples]
        images = [image for images in found for image in images]
        self.has_decoder = self.has_decoder or bool(images or draft.decode_seconds)
        if not self.has_decoder:
            raise RuntimeError(_NEVER_CALLED)
        on_gpu = dali.gpu_or_none(self.device) is not None
        if self.needs_stage and any(on_gpu or image.in_trainer for image in images):
            return batch, len(samples), []
        threads = (images[0].threads if images else None) or self.threads or dali.default_threads()
        return self.complete(fill_decoded(batch, found, self._decode(images, threads)), None)

    def complete(self, batch: Uncollated, device: torch.device | None) -> Finished:
        """Make the batch of samples that are decoded, or `Lost`."""
        samples, indices, tolerated = settle(batch.samples, batch.indices, self.on_error)
        if not samples:
            return None, 0, tolerated
        renderer = Renderer(device)
        if self.batched and not self.collates_late:
            return renderer.collate(samples), len(samples), tolerated
        samples = batches.fill(samples, renderer.separately(batches.placeholders(samples)))
        if not self.collates_late:
            return default_convert(samples[0]), 1, tolerated
        return Uncollated(samples, indices), len(samples), tolerated

    def close(self) -> None:
        for graphs in list(self._graphs.values()):
            for graph in graphs.take_all():
                graph.close()

    def _decode(self, images: list[Placeholder], threads: int) -> list[Placeholder | Lost]:
        if not dali.is_safe_here():
            return [jpegs.with_pillow(image) for image in images]
        graphs = self._graphs.setdefault(threads, Spares(partial(Jpegs, None, threads, False)))
        step = _IMAGES_A_THREAD * threads
        with graphs.one() as graph:
            parts = (images[start : start + step] for start in range(0, len(images), step))
            return [image for part in parts for image in graph.start(part)()]


def fill_decoded(
    batch: Uncollated, found: list[list[Placeholder]], decoded: list[Placeholder | Lost]
) -> Uncollated:
    """Put each sample's decoded images in. A sample with one that is lost is lost."""
    remaining = iter(decoded)
    samples = []
    for index, sample, images in zip(batch.indices, batch.samples, found, strict=True):
        own = [next(remaining) for _ in images]
        # Inside `__getitems__`, a decoder could not tell which sample it was called for.
        lost = [
            Lost(files.blamed_on(f"sample {show(index)}", image.source, result.error))
            for image, result in zip(images, own, strict=True)
            if isinstance(result, Lost)
        ]
        samples.append(lost[0] if lost else batches.fill(sample, own))
    return Uncollated(samples, batch.indices)


_NEVER_CALLED = """decode=True, but the dataset never called an ImageDecoder. Give it one as its \
transform, and call that on the image's bytes, its path or an unread Image.open():

    dataset = MyDataset(..., transform=headrace.ImageDecoder(my_transform))

Or have the dataset return bytes or a path, and pass decode=my_transform."""
