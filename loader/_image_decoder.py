"""A torchvision transform that takes encoded images, and can leave its work to a loader."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps

from headrace._core.messages import Route
from headrace._core.options import Device, available_device, check_choice, check_count
from headrace._core.seeds import seeded
from headrace._decode import recording, routes
from headrace._decode.codecs import dali, files
from headrace._decode.codecs.inputs import check_inputs
from headrace._decode.codecs.pool import PipelinePool
from headrace._decode.images import ImageSettings
from headrace._decode.standalone import Standalone
from headrace._decode.transforms.compile import compile_steps
from headrace._decode.transforms.run import NeedsPixels, Run, as_tensor
from headrace._integrations import torchvision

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
        mode: The PIL mode to convert each image to. None keeps the image's own.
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
        self._mode, self._exif = mode and str(mode), exif
        self._warns_of_mode = isinstance(mode, _Default)
        self._device = None if device is None else available_device(device)
        self._settings = ImageSettings(
            uses_dali, backend == "dali", threads, max_pixels, hw_decoder_load
        )
        self._standalone = PipelinePool(partial(Standalone, self._settings, self._device))
        if strict and not all(step.is_planned for step in compile_steps(transform)):
            try:
                self._trial_routes(self._settings, self._device)
            except NeedsPixels:
                raise
            except Exception:
                pass  # The transform cannot take the generated image. Real ones are checked too.

    def __call__(self, image: Any, *targets: Any) -> Any:
        image = self._open(image)
        if (current := recording.current()) is None:
            return as_tensor(image) if self._transform is None else self._transform(image, *targets)
        result = Run(current, self._strict).call(self._transform, (image, *targets))
        is_image = self._transform is None or isinstance(result, Image.Image)
        return as_tensor(result) if is_image else result

    def run(self, **inputs: Sequence[Any]) -> torch.Tensor:
        """Decode and transform `images=[...]` now, as one batch."""
        check_inputs(inputs, ["images"])
        torchvision.install()
        with self._standalone.one() as standalone:
            batch, samples = standalone.load(self, inputs["images"])
            if not all(isinstance(sample, torch.Tensor) for sample in samples):
                raise TypeError("run() needs a transform that returns one image or one tensor")
            images: torch.Tensor = standalone.finish(batch, samples).batch
        return images.to(self._device)

    def explain(self) -> str:
        """Where each step runs, for an ordinary JPEG file."""
        return "\n".join(self._describe(self._settings, self._device))

    def __repr__(self) -> str:
        return f"ImageDecoder({', '.join(step.name for step in compile_steps(self._transform))})"

    def _open(self, source: Any) -> Any:
        name = recording.name_of(files.path_of(source))
        if isinstance(source, Image.Image):
            image = source
        elif (data := files.read_bytes(source)) is not None:
            image = files.open_header(data, name)
        elif isinstance(source, torch.Tensor | np.ndarray):
            return source
        else:
            kind = type(source).__name__
            raise TypeError(f"{name} should be encoded bytes, a path or a PIL image, not {kind}")
        files.load(image, name, self._settings.max_pixels)
        if self._warns_of_mode and (loss := _lost_in_rgb(image)):
            self._warns_of_mode = False
            recording.warn(
                f"ImageDecoder converts images to RGB, which {loss}. Pass mode=None to keep each "
                'image\'s own mode, or mode="RGB" if that is what you want.'
            )
        if self._exif:
            image = ImageOps.exif_transpose(image)
        return image if self._mode in (None, image.mode) else image.convert(self._mode)

    def _describe(self, settings: ImageSettings, device: torch.device | None) -> list[str]:
        try:
            return routes.describe(self._trial_routes(settings, device))
        except Exception as error:
            return [f"only real samples can tell, since a generated image raised {error!r}"]

    def _trial_routes(self, settings: ImageSettings, device: torch.device | None) -> Counter[Route]:
        torchvision.install()
        taken: Counter[Route] = Counter()
        with closing(Standalone(settings, device)) as standalone, seeded(("trial",)):
            batch, samples = standalone.load(self._on_blank_image, range(_TRIALS))
            taken.update(standalone.batches.routes_of(batch, samples))
        return taken

    def _on_blank_image(self, trial: int) -> Any:
        blank = files.open_header(files.blank_jpeg(1024), recording.name_of(""))
        return self(blank.copy())  # `max_pixels` is for files, and a copy is none.


def _lost_in_rgb(image: Image.Image) -> str | None:
    if image.mode.startswith(("I", "F")):
        return f"clips the values of mode {image.mode} to 0..255"
    if image.mode == "P":
        return "turns a palette's indices into colours"
    if image.mode != "RGB" and image.format is None:  # No file has this mode: the dataset chose it.
        return f"overrides the dataset's own mode {image.mode}"
    return None
