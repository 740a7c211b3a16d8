"""Compiles a torchvision transform into steps, and plans them for one image."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from headrace._decode import geometry_steps as geometry
from headrace._decode import pixel_steps as pixel
from headrace._decode.canvas import Canvas
from headrace._decode.draws import Draws

Planner = Callable[[Any, Canvas, Draws], bool]

# For each class: its planner, and what the planner requires of an instance's settings.
_BY_NAME: dict[str, tuple[Planner, Callable[[Any], Any] | None]] = {
    "Resize": (geometry.resize, geometry.interpolation),
    "CenterCrop": (geometry.center_crop, None),
    "RandomCrop": (geometry.random_crop, geometry.has_plain_padding),
    "RandomResizedCrop": (geometry.random_resized_crop, geometry.interpolation),
    "Pad": (geometry.pad, geometry.has_plain_padding),
    "RandomHorizontalFlip": (geometry.horizontal_flip, None),
    "RandomVerticalFlip": (geometry.vertical_flip, None),
    "ColorJitter": (pixel.color_jitter, None),
    "Grayscale": (pixel.grayscale, None),
    "RandomGrayscale": (pixel.random_grayscale, None),
    "GaussianBlur": (pixel.gaussian_blur, None),
    "RandomErasing": (pixel.random_erasing, None),
    "ToTensor": (pixel.to_tensor, None),
    "PILToTensor": (pixel.pil_to_tensor, None),
    "ToImage": (pixel.to_image, None),
    "ToPureTensor": (pixel.to_pure_tensor, None),
    "ToDtype": (pixel.to_dtype, pixel.has_plain_dtype),
    "ConvertImageDtype": (pixel.to_dtype, pixel.has_plain_dtype),
    "Normalize": (pixel.normalize, pixel.has_one_mean_a_channel),
}
# By exact type: a subclass may behave otherwise.
_KNOWN = {
    getattr(version, name): entry
    for version in (v1, v2)
    for name, entry in _BY_NAME.items()
    if hasattr(version, name)
}
_RESIZING = {
    geometry.resize,
    geometry.center_crop,
    geometry.random_crop,
    geometry.random_resized_crop,
    geometry.pad,
}
_Preset = type(ResNet18_Weights.DEFAULT.transforms())


class Step(NamedTuple):
    transform: Any
    planner: Planner | None = None
    # The steps of a `RandomApply`.
    inner: "tuple[Step, ...] | None" = None

    @property
    def name(self) -> str:
        own = getattr(self.transform, "__name__", type(self.transform).__name__)
        return own if self.inner is None else f"{own}({', '.join(s.name for s in self.inner)})"

    @property
    def is_known(self) -> bool:
        return (
            self.planner is not None if self.inner is None else all(s.is_known for s in self.inner)
        )

    @property
    def may_resize(self) -> bool:
        if self.inner is not None:
            return any(step.may_resize for step in self.inner)
        return self.planner in _RESIZING


def compile_steps(*transforms: Any) -> Iterator[Step]:
    for transform in transforms:
        kind = type(transform)
        if kind in (v1.Compose, v2.Compose):
            yield from compile_steps(*transform.transforms)
        elif kind is torch.nn.Sequential:
            yield from compile_steps(*transform)
        elif kind in (v1.RandomApply, v2.RandomApply):
            yield Step(transform, inner=tuple(compile_steps(*transform.transforms)))
        elif kind is _Preset:
            yield from compile_steps(*_spelt_out(transform))
        elif kind is not torch.nn.Identity:
            planner, requirement = _KNOWN.get(kind, (None, None))
            yield Step(
                transform, planner if requirement is None or requirement(transform) else None
            )


def plan(
    steps: tuple[Step, ...], value: Any, draws: Draws, realise: Callable[[Canvas], Any]
) -> Any:
    """Take `value` through the steps: on a canvas where possible, and for real elsewhere."""
    for transform, planner, inner in steps:
        if inner is not None:
            if draws.chance(transform.p):
                value = plan(inner, value, draws, realise)
        elif planner and (canvas := Canvas.of(value)) and planner(transform, canvas, draws):
            value = canvas
        else:
            value = transform(realise(value) if isinstance(value, Canvas) else value)
    return value


def _spelt_out(preset: Any) -> list[Any]:
    return [
        v1.Resize(preset.resize_size, preset.interpolation, antialias=preset.antialias),
        v1.CenterCrop(preset.crop_size),
        v2.ToImage(),
        v2.ToPureTensor(),
        v1.ConvertImageDtype(torch.float32),
        v1.Normalize(preset.mean, preset.std),
    ]
