"""The table of torchvision's steps that have a planner, and a transform as a list of steps."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from headrace._decode.program import Program
from headrace._decode.transforms import geometry, pixels
from headrace._decode.transforms.draws import Draws


class Planner(NamedTuple):
    """How one class of step is recorded."""

    plan: Callable[[Any, Program, Draws], bool]
    draws: bool = False
    # Whether boxes and masks would have to move with the image.
    moves: bool = False


_BY_NAME = {
    "Resize": Planner(geometry.resize, moves=True),
    "CenterCrop": Planner(geometry.center_crop, moves=True),
    "Pad": Planner(geometry.pad, moves=True),
    "RandomCrop": Planner(geometry.random_crop, draws=True, moves=True),
    "RandomResizedCrop": Planner(geometry.random_resized_crop, draws=True, moves=True),
    "RandomHorizontalFlip": Planner(geometry.horizontal_flip, draws=True, moves=True),
    "RandomVerticalFlip": Planner(geometry.vertical_flip, draws=True, moves=True),
    "ColorJitter": Planner(pixels.color_jitter, draws=True),
    "Grayscale": Planner(pixels.grayscale),
    "RandomGrayscale": Planner(pixels.random_grayscale, draws=True),
    "GaussianBlur": Planner(pixels.gaussian_blur, draws=True),
    "RandomErasing": Planner(pixels.random_erasing, draws=True),
    "ToTensor": Planner(pixels.to_tensor),
    "PILToTensor": Planner(pixels.pil_to_tensor),
    "ToImage": Planner(pixels.to_image),
    "ToPureTensor": Planner(pixels.to_pure_tensor),
    "ToDtype": Planner(pixels.to_dtype),
    "ConvertImageDtype": Planner(pixels.to_dtype),
    "Normalize": Planner(pixels.normalize),
}
# By exact type, since a subclass may behave differently.
PLANNERS: dict[type, Planner] = {
    getattr(version, name): planner
    for version in (v1, v2)
    for name, planner in _BY_NAME.items()
    if hasattr(version, name)
}
_Preset = type(ResNet18_Weights.DEFAULT.transforms())
# The classes that only hold other steps.
CONTAINERS = v1.Compose, v2.Compose, v1.RandomApply, v2.RandomApply, _Preset


class Step(NamedTuple):
    transform: Any
    name: str
    # None for a step that runs by its own code.
    planner: Planner | None = None
    # The steps of a `RandomApply`.
    inner: "tuple[Step, ...] | None" = None

    @classmethod
    def of(cls, transform: Any) -> "Step":
        kind = type(transform)
        name = transform.__name__ if kind is FunctionType else kind.__name__
        return cls(transform, name, PLANNERS.get(kind))

    @property
    def is_planned(self) -> bool:
        if self.inner is not None:
            return all(step.is_planned for step in self.inner)
        return self.planner is not None

    @property
    def may_move(self) -> bool:
        if self.inner is not None:
            return any(step.may_move for step in self.inner)
        return self.planner is None or self.planner.moves


def compile_steps(*transforms: Any) -> Iterator[Step]:
    """This runs for each image, since a dataset may edit its transform at any time."""
    for transform in transforms:
        kind = type(transform)
        if planner := PLANNERS.get(kind):
            yield Step(transform, kind.__name__, planner)
        elif kind in (v1.Compose, v2.Compose):
            yield from compile_steps(*transform.transforms)
        elif kind is torch.nn.Sequential:
            yield from compile_steps(*transform)
        elif kind in (v1.RandomApply, v2.RandomApply):
            inner = tuple(compile_steps(*transform.transforms))
            yield Step(transform, f"RandomApply({', '.join(s.name for s in inner)})", inner=inner)
        elif kind is _Preset:
            sizes = tuple(transform.resize_size), tuple(transform.crop_size)
            levels = tuple(transform.mean), tuple(transform.std)
            yield from _preset(*sizes, *levels, transform.interpolation, transform.antialias)
        elif transform is not None and kind is not torch.nn.Identity:
            yield Step.of(transform)


@lru_cache(maxsize=16)
def _preset(
    resized: Any, cropped: Any, mean: Any, std: Any, mode: Any, antialias: Any
) -> list[Step]:
    """The steps that the preset of a classifier's weights is written to take."""
    steps = compile_steps(
        v1.Resize(resized, mode, antialias=antialias),
        v1.CenterCrop(cropped),
        v2.ToImage(),
        v2.ToPureTensor(),
        v1.ConvertImageDtype(torch.float32),
        v1.Normalize(mean, std),
    )
    return list(steps)
