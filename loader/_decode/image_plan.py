"""Takes one image through a compiled transform, leaving as much as it can for the batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch
from PIL import Image
from torchvision import tv_tensors

from headrace._decode import execute, files
from headrace._decode.canvas import Canvas
from headrace._decode.draws import Draws
from headrace._decode.files import Jpeg
from headrace._decode.placeholder import Placeholder
from headrace._decode.steps import Step, plan
from headrace._messages import show
from headrace._scope import Scope

DecodeOne = Callable[[Placeholder], Placeholder]


@dataclass(frozen=True)
class ImagePlan:
    steps: tuple[Step, ...]
    uses_dali: bool
    # The "dali" backend: the stage does the work even on the CPU.
    in_trainer: bool
    threads: int | None
    max_pixels: int

    def in_loader(self, scope: Scope, source: Any, as_rgb: bool = True) -> Any:
        """Without `as_rgb`, anything but an RGB image reaches the transform as it is."""
        assert scope.draft.decoding is not None
        began = perf_counter()
        try:
            if as_rgb or (isinstance(source, Image.Image) and source.mode == "RGB"):
                source = self.open(source, sample_name(scope))
            draws = Draws(scope.torch_generator())
            return self.apply(source, draws, scope.draft.decoding.decode_one)
        finally:
            scope.draft.decode_seconds.append(perf_counter() - began)

    def open(self, source: Any, sample: str) -> Canvas | Image.Image:
        if isinstance(source, Placeholder) and not source.program:  # a folder with no transform
            if isinstance(source.source, Jpeg):
                return Canvas(source.source, (3, *source.source.size), "pil")
            if source.source.dtype is torch.uint8:
                source = files.image_of(source.source)
        image, name = files.open_image(source, sample, self.max_pixels)
        if self.uses_dali and (jpeg := files.as_jpeg(image, name)):
            return Canvas(jpeg, (3, *jpeg.size), "pil")
        return files.load_rgb(image, name)

    def apply(self, value: Any, draws: Draws, decode_one: DecodeOne) -> Any:
        """A placeholder, unless an unknown step has made something other than an image."""
        value = plan(self.steps, value, draws, partial(self._realise, decode_one))
        canvas = Canvas.of(value)
        return value if canvas is None else self._placeholder(canvas)

    def describe(self, device: torch.device | None) -> list[str]:
        """A line for each step, which says where it runs."""
        on_gpu = device is not None and device.type == "cuda"
        by_batch = "stage, on the GPU" if on_gpu else "stage" if self.in_trainer else "worker"
        last_unknown = max((n for n, s in enumerate(self.steps) if not s.is_known), default=-1)
        if not self.uses_dali:
            lines = ["decode: worker, with Pillow"]
        else:
            lines = [f"decode: {'worker' if last_unknown >= 0 else by_batch}, with DALI"]
        for number, step in enumerate(self.steps):
            if not step.is_known:
                lines.append(f"{step.name}: worker, by its own code (not a known step)")
            elif number < last_unknown or (not self.uses_dali and self._sets_size(number)):
                lines.append(f"{step.name}: worker")
            else:
                lines.append(f"{step.name}: {by_batch}")
        return lines

    def _sets_size(self, number: int) -> bool:
        """Whether this step or a later one may change the image's size."""
        return any(step.may_resize for step in self.steps[number:])

    def _placeholder(self, canvas: Canvas) -> Placeholder:
        source: Any = canvas.source
        program: Any = canvas.program
        if isinstance(source, Image.Image):
            window, program = execute.split_window((source.height, source.width), program)
            source = files.pixels_of(source, window)
        if not isinstance(source, Jpeg):
            source, program = execute.run_to_size(source, program)
        return Placeholder(
            source, program, canvas.form == "tv_image", self.in_trainer, self.threads
        )

    def _realise(self, decode_one: DecodeOne, canvas: Canvas) -> Any:
        """What torchvision would be holding now, for a step that cannot be planned."""
        if canvas.pil and not canvas.program:
            source = canvas.source
            return files.load_jpeg(source) if isinstance(source, Jpeg) else source
        image = self._placeholder(canvas)
        if isinstance(image.source, Jpeg):
            image = decode_one(image)
        pixels = execute.run_one(image.source, image.program)
        if canvas.pil:
            return files.image_of(pixels)
        pixels = pixels.contiguous()
        return tv_tensors.Image(pixels) if image.tv_image else pixels


def sample_name(scope: Scope) -> str:
    return f"sample {show(scope.index)}"
