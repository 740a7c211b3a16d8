"""Quicker ways to the same results, for the helpers of torchvision's steps that take long.

Each stands in for the library's own function only, so a step that overrides one is not affected.
One that draws is first compared with that function, and is not used if they disagree.
"""

import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms

from headrace._core.own_draws import OwnDraws
from headrace._images.pixels import Shape
from headrace._images.record import recording
from headrace._images.record.hooks import Function, hook
from headrace._images.record.image import DeferredImage
from headrace._images.record.pillow import are_real, are_whole
from headrace._images.record.tensor import DeferredTensor

_TRIAL_SHAPES = [(3, 75, 100), (3, 64, 48), (3, 40, 900), (3, 900, 40)] * 2


@functools.cache
def install() -> None:
    hook(transforms.RandomResizedCrop, "get_params", DeferredImage, _resized_crop_params)
    hook(transforms.RandomCrop, "get_params", DeferredImage, _crop_params)
    hook(transforms.RandomErasing, "get_params", DeferredTensor, _erasing_params)
    hook(transforms.TrivialAugmentWide, "_augmentation_space", object, _space_of_bins)
    for kind in transforms.AutoAugment, transforms.RandAugment:
        hook(kind, "_augmentation_space", object, _space_of_size)


def _resized_crop_params(real: Function, image: DeferredImage, scale: Any, ratio: Any) -> Any:
    arguments = tuple(scale), tuple(ratio)
    if are_real(*scale, *ratio) and _agrees(real, resized_crop_box, *arguments):
        return resized_crop_box((3, image.height, image.width), *arguments)
    return None


def _crop_params(real: Function, image: DeferredImage, output_size: Any) -> Any:
    height, width = output_size
    if not (are_whole(height, width) and height < image.height and width < image.width):
        return None
    agrees = _agrees(real, _crop_box, (32, 24))
    return _crop_box((3, image.height, image.width), (height, width)) if agrees else None


def _erasing_params(real: Function, image: Tensor, scale: Any, ratio: Any, value: Any) -> Any:
    if image.ndim != 3 or not are_real(*scale, *ratio, *value or ()):
        return None
    arguments = tuple(scale), tuple(ratio), value and tuple(value)
    if not _agrees(real, _erased_box, *arguments):
        return None
    return _erased_box(image.shape, *arguments) or (0, 0, *image.shape[1:], image)


def _agrees(real: Function, ours: Function, *arguments: object) -> bool:
    return recording.current() is not None and _compare(real, ours, *arguments)


@functools.lru_cache(maxsize=64)
def _compare(real: Function, ours: Function, *arguments: object) -> bool:
    """Whether both give the same boxes, and take as many draws."""

    def trial(draw: Function) -> list[object]:
        generator = torch.Generator().manual_seed(0)
        with OwnDraws(lambda: generator):
            boxes = [(draw(shape, *arguments) or (0, 0, *shape[1:]))[:4] for shape in _TRIAL_SHAPES]
            return [*boxes, torch.rand(1, device="cpu").item()]

    def theirs(shape: Shape, *arguments: object) -> Any:
        return real(torch.empty(shape, device="meta"), *arguments)

    return trial(theirs) == trial(ours)


def resized_crop_box(shape: Shape, scale: Any, ratio: Any) -> tuple[int, ...]:
    _, height, width = shape
    for across, down in _sides(height * width, scale, ratio):
        if 0 < down <= height and 0 < across <= width:
            return _crop_box(shape, (down, across))
    down, across = height, width
    if width / height < min(ratio):
        down = round(width / min(ratio))
    elif width / height > max(ratio):
        across = round(height * max(ratio))
    return (height - down) // 2, (width - across) // 2, down, across


def _erased_box(shape: Any, scale: Any, ratio: Any, value: Any) -> tuple[Any, ...] | None:
    channels, height, width = shape
    for down, across in _sides(height * width, scale, ratio):
        if down < height and across < width:
            if value is None:
                fill = torch.empty(channels, down, across, dtype=torch.float32).normal_()
            else:
                fill = torch.tensor(value).view(-1, 1, 1)
            return *_crop_box(shape, (down, across)), fill
    return None


def _sides(area: int, scale: Any, ratio: Any) -> Iterator[tuple[int, int]]:
    """Ten tries at a box's sides: the one that grows with the aspect ratio, and the other."""
    number, _ = _scratch(threading.get_ident(), dtype := torch.get_default_dtype())
    for _ in range(10):
        part = area * number.uniform_(scale[0], scale[1]).item()
        aspect = number.uniform_(*_logarithms(dtype, ratio[0], ratio[1])).exp_().item()
        yield round(math.sqrt(part * aspect)), round(math.sqrt(part / aspect))


def _crop_box(shape: Shape, size: tuple[int, int]) -> tuple[Any, ...]:
    _, whole = _scratch(threading.get_ident(), None)
    top = whole.random_(0, shape[1] - size[0] + 1).item()
    return top, whole.random_(0, shape[2] - size[1] + 1).item(), *size


@functools.lru_cache(maxsize=1024)
def _scratch(thread: int, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """A real and a whole number to draw into. Making them would take longer than the draws."""
    with torch.inference_mode(False):
        whole = torch.empty((), dtype=torch.int64, device="cpu")
        return torch.empty(1, dtype=dtype, device="cpu"), whole


@functools.lru_cache(maxsize=64)
def _logarithms(dtype: torch.dtype, *ratio: float) -> list[float]:
    return torch.tensor(ratio, dtype=dtype, device="cpu").log().tolist()


def _space_of_bins(real: Function, step: object, num_bins: Any) -> Any:
    return _space(real, step, num_bins)


def _space_of_size(real: Function, step: object, num_bins: Any, image_size: Any) -> Any:
    return _space(real, step, num_bins, tuple(image_size))


def _space(real: Function, step: object, *arguments: Any) -> Any:
    """These steps build their table of magnitudes anew for each image, in half of their time."""
    # A subclass might edit the table that it gets.
    if type(step).__module__ != real.__module__ or recording.current() is None:
        return None
    return dict(_table(real, torch.get_default_dtype(), *arguments))


@functools.lru_cache(maxsize=64)
def _table(real: Function, dtype: torch.dtype, *arguments: Any) -> Any:
    return real(None, *arguments)
