"""Quicker ways to the same results, for two helpers of torchvision's steps that take long.

Each stands in for the library's own function only, so a step that overrides one is not affected.
"""

import functools
import math
import threading
from typing import Any

import torch
from torchvision import transforms

from headrace._core.own_draws import OwnDraws
from headrace._images.pixels import Box
from headrace._images.record import recording
from headrace._images.record.hooks import Function, hook
from headrace._images.record.image import DeferredImage
from headrace._images.record.pillow import are_real


@functools.cache
def install() -> None:
    hook(transforms.RandomResizedCrop, "get_params", DeferredImage, _get_params)
    hook(transforms.TrivialAugmentWide, "_augmentation_space", object, _space_of_bins)
    for kind in transforms.AutoAugment, transforms.RandAugment:
        hook(kind, "_augmentation_space", object, _space_of_size)


def _get_params(real: Function, image: DeferredImage, scale: Any, ratio: Any) -> Box | None:
    is_plain = len(scale) == len(ratio) == 2 and are_real(*scale, *ratio)
    if not (recording.current() and is_plain and _agrees(real, *scale, *ratio)):
        return None
    return _random_box(image.height, image.width, *scale, *ratio)


@functools.lru_cache(maxsize=64)
def _agrees(real: Function, *limits: float) -> bool:
    """Whether our boxes are the installed version's, and take as many draws."""

    def trial(draw: Function) -> list[object]:
        generator = torch.Generator().manual_seed(0)
        with OwnDraws(lambda: generator):
            sizes = [(375, 500), (64, 48), (9, 2000), (2000, 9)] * 2
            return [*(draw(*size) for size in sizes), torch.rand(1).item()]

    theirs = trial(lambda *size: real(torch.empty(3, *size, device="meta"), limits[:2], limits[2:]))
    return theirs == trial(lambda height, width: _random_box(height, width, *limits))


def _random_box(
    height: int, width: int, least: float, most: float, narrowest: float, widest: float
) -> Box:
    dtype = torch.get_default_dtype()
    number, whole = _scratch(threading.get_ident(), dtype)
    for _ in range(10):
        area = height * width * number.uniform_(least, most).item()
        aspect = number.uniform_(*_logarithms(dtype, narrowest, widest)).exp_().item()
        down, across = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < down <= height and 0 < across <= width:
            top = int(whole.random_(0, height - down + 1))
            return top, int(whole.random_(0, width - across + 1)), down, across
    down, across = height, width
    if width / height < min(narrowest, widest):
        down = round(width / min(narrowest, widest))
    elif width / height > max(narrowest, widest):
        across = round(height * max(narrowest, widest))
    return (height - down) // 2, (width - across) // 2, down, across


@functools.lru_cache(maxsize=1024)
def _scratch(thread: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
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
