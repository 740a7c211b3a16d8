"""A torchvision transform that takes encoded images, and can leave its work to a loader."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import default_collate

from headrace._cache import memo
from headrace._config import Device, available_device, check_choice, check_count
from headrace._core import context
from headrace._core.context import BatchContext, SampleContext
from headrace._core.messages import Result
from headrace._core.scoped import call_with
from headrace._core.seeds import seeded
from headrace._images.batches import ImageBatches, ImageSettings
from headrace._images.codecs import dali, files
from headrace._images.codecs.inputs import check_inputs
from headrace._images.codecs.pool import PipelinePool
from headrace._images.fields import as_tensor, name_of, steps_of
from headrace._images.record import recording

# How often a transform is tried on a generated image, to see most of its random branches.
_TRIALS = 32


class _Default(str):
    """Tells the default `mode` from the same one given by the user."""


_RGB = _Default("RGB")


class ImageDecoder:
    """Decodes an image and runs a torchvision transform on it.

    Call it like the transform, on bytes, a path, a PIL image or Hugging Face's dict of bytes and
    path. A tensor or an array of pixels goes to the transform as it is. In a loader whose `decode`
    is on, the call only draws the augmentations, and the loader does the work by batch.

    Args:
        transform: Any transform. Without one, images are uint8 tensors.
        field: Which position or key of a sample holds the image, when this is a loader's `decode`.
        mode: The PIL mode to convert each image to. None keeps the image's own. By default a file
            becomes RGB, unless it has more than 8 bits, and a converted image stays as it is.
        exif: Whether to turn each image upright by its EXIF tag.
        device: Where the images are made. By default, the loader's `device` or else the CPU.
        backend: `"auto"`, `"dali"` or `"pillow"`.
        threads: DALI's threads, in each process that runs it.
        hw_decoder_load: The share of the images for a GPU's hardware decoder, where it has one.
        max_pixels: Larger images are refused from their header. The default is Pillow's limit.
        strict: Refuse a transform with a step that needs the pixels while the sample is loaded.
    """

    def __init__(
        self,
        transform: Callable[..., Any] | None = None,
        *,
        field: int | str = 0,
        mode: str | None = _RGB,
        exif: bool = False,
        device: Device | None = None,
        backend: Literal["auto", "dali", "pillow"] = "auto",
        threads: int | None = None,
        hw_decoder_load: float = ImageSettings.hw_decoder_load,
        max_pixels: int = files.MAX_PIXELS,
        strict: bool = False,
    ) -> None:
        check_choice("backend", backend, ("auto", "dali", "pillow"))
        check_count("max_pixels", max_pixels, least=1)
        if mode is not None:
            check_choice("mode", mode, tuple(Image.MODES))
        if threads is not None:
            check_count("threads", threads, least=1)
        if not (isinstance(hw_decoder_load, int | float) and 0 <= hw_decoder_load <= 1):
            raise ValueError(f"hw_decoder_load must be from 0 to 1, not {hw_decoder_load!r}")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be callable, not {transform!r}")
        if backend == "dali":
            dali.library()
        uses_dali = backend == "dali" or (backend == "auto" and dali.is_installed_or_warn())
        self._transform, self._field, self._strict = transform, field, strict
        self._mode, self._exif = mode, exif
        self._device = None if device is None else available_device(device)
        self._settings = ImageSettings(
            uses_dali, backend == "dali", threads, max_pixels, hw_decoder_load
        )
        self._standalone = PipelinePool(partial(_Standalone, self._settings, self._device))
        if strict:
            try:
                self._trial(self._settings, self._device)
            except recording.NeedsPixels:
                raise
            except Exception:
                pass  # The transform cannot take the generated image. Real ones are checked too.

    def __call__(self, image: Any, *targets: Any) -> Any:
        image = self._open(image)
        if self._transform is None:
            return as_tensor(image)
        if recording.current() is None:
            return self._transform(image, *targets)
        result = call_with(recording.is_strict, self._strict, self._transform, image, *targets)
        return as_tensor(result) if isinstance(result, Image.Image) else result

    def run(self, **inputs: Sequence[Any]) -> torch.Tensor:
        """Decode and transform `images=[...]` now, as one batch."""
        check_inputs(inputs, ["images"])
        with self._standalone.one() as standalone:
            return standalone.run(self, inputs["images"]).to(self._device)

    def explain(self) -> str:
        """Where each step runs, for an ordinary JPEG file."""
        return "\n".join(self._describe(self._settings, self._device))

    def __repr__(self) -> str:
        return f"ImageDecoder({', '.join(map(name_of, steps_of(self._transform)))})"

    def _open(self, source: Any) -> Any:
        name = recording.name_of(files.path_of(source))
        if isinstance(source, Image.Image):
            image = source
        elif isinstance(source, str | os.PathLike):
            image = files.load_path(source, name, self._settings.max_pixels, bool(memo.current()))
        elif (data := files.read_bytes(source)) is not None:
            image = files.open_header(data, name)
        elif isinstance(source, torch.Tensor | np.ndarray):
            return source
        else:
            kind = type(source).__name__
            raise TypeError(f"{name} should be encoded bytes, a path or a PIL image, not {kind}")
        files.load(image, name, self._settings.max_pixels)
        mode = _default_mode(image) if isinstance(self._mode, _Default) else self._mode
        if self._exif:
            image = ImageOps.exif_transpose(image)
        return image if mode in (None, image.mode) else image.convert(mode)

    def _describe(self, settings: ImageSettings, device: torch.device | None) -> list[str]:
        try:
            return self._trial(settings, device)
        except Exception as error:
            return [f"only real samples can tell, since a generated image raised {error!r}"]

    def _trial(self, settings: ImageSettings, device: torch.device | None) -> list[str]:
        """The lines of `explain()` for a generated image."""

        def on_blank_image(trial: int) -> Any:
            blank = files.open_header(files.blank_jpeg(512), recording.name_of(""))
            return self(blank.copy())  # `max_pixels` is for files, and a copy is none.

        def collate(samples: list[Any]) -> list[Any]:
            """They may differ in size."""
            return [torch.stack([each]) if torch.is_tensor(each) else each for each in samples]

        with closing(ImageBatches(device, settings, collate)) as batches, seeded(("trial",)):
            return batches.describe(dict(_load(batches, on_blank_image, range(_TRIALS)).lines))


def _default_mode(image: Image.Image) -> str:
    """RGB would clip deep values, and overrule a dataset that has chosen a mode."""
    if image.mode.startswith(("I", "F")) or image.format is None:
        return image.mode
    if image.mode == "P":
        recording.warn(
            "ImageDecoder turns a palette's indices into colours. For masks, pass mode=None. "
            'If colours are what you want, pass mode="RGB".'
        )
    return "RGB"


class _Standalone:
    """Both halves of the decoder, one after the other, on the calling thread."""

    def __init__(self, settings: ImageSettings, device: torch.device | None) -> None:
        self._gpu = gpu = dali.gpu_or_none(device)
        self._batches = ImageBatches(
            device, settings, _stack, threads=dali.default_threads(), noun="image"
        )
        self._kept: list[object] = []
        self._stage = self._batches.open_stage(device, lambda each: each.to(gpu), self._kept.append)

    def run(self, decoder: ImageDecoder, images: Sequence[Any]) -> torch.Tensor:
        result = _load(self._batches, decoder, images)
        if self._batches.in_stage:
            result = self._stage.start(result)()
            if self._gpu is not None:  # The caller may use the batch on any stream.
                torch.cuda.current_stream(self._gpu).synchronize()
            self._kept.clear()
        for notice in result.notices:
            warnings.warn(notice, stacklevel=3)
        return result.batch  # type: ignore[no-any-return]

    def close(self) -> None:
        self._batches.close()
        self._stage.close()


def _load(batches: ImageBatches, transform: Callable[[Any], Any], images: Sequence[Any]) -> Result:
    """What a worker would make of the images."""
    batch = BatchContext((), 0, seeded=False, threaded=False, decoder=batches)
    batch.indices = range(len(images))
    samples: list[Any] = []
    place = SampleContext(batch, 0, samples)
    for image in images:
        samples.append(call_with(context.current, place, transform, image))
    return call_with(context.current, None, batches.collate, batch, samples)


def _stack(samples: list[Any]) -> Any:
    if not all(map(torch.is_tensor, samples)):
        raise TypeError("run() needs a transform that returns one image or one tensor")
    return default_collate(samples)
