"""Hooks on torchvision, timm and open_clip. They act only on a sample of a loader with `decode`."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import IO, Any

import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import folder
from torchvision.transforms.v2 import functional

from headrace._decode import recording
from headrace._decode.codecs import files
from headrace._decode.deferred_tensor import DeferredImage, DeferredTensor, made
from headrace._decode.program import program_of
from headrace._decode.transforms import functions, pixels, run
from headrace._decode.transforms.compile import CONTAINERS, PLANNERS, Planner
from headrace._integrations import pillow
from headrace._integrations.hooks import Overlay, wrap, wrap_method

# Other libraries' own names for steps of torchvision.
_SYNONYMS = {
    ("timm.data.transforms", "MaybeToTensor"): pixels.to_tensor,
    ("timm.data.transforms", "MaybePILToTensor"): pixels.pil_to_tensor,
    ("open_clip.transform", "MaybeToTensor"): pixels.to_tensor,
}
_USERS_OF_IMAGE_OPS = "torchvision.transforms._functional_pil", "timm.data.auto_augment"
_USERS_OF_FILLS = [f"torchvision.transforms.v2.{name}" for name in ("_geometry", "_auto_augment")]


def install() -> None:
    """Call it for each loader, since the user may have imported another library by then."""
    pillow.install()
    _hook_torchvision()
    for (module, name), plan in _SYNONYMS.items():
        if kind := getattr(sys.modules.get(module), name, None):
            PLANNERS[kind] = Planner(plan)
    for module in sys.modules.keys() & _USERS_OF_IMAGE_OPS:
        vars(sys.modules[module])["ImageOps"] = pillow.LAZY_IMAGE_OPS


@cache
def _hook_torchvision() -> None:
    for kind in (*PLANNERS, *CONTAINERS):
        wrap_method(kind, "__call__", _call)
    for name, plan in functions.PLANNERS.items():
        function = getattr(functional, name)
        functional.register_kernel(function, DeferredImage)(partial(_kernel, function, plan))
    for kind in transforms.AutoAugment, transforms.RandAugment, transforms.TrivialAugmentWide:
        if hasattr(kind, "_augmentation_space"):
            wrap_method(kind, "_augmentation_space", _remembered)
    for module in sys.modules.keys() & _USERS_OF_FILLS:
        if hasattr(sys.modules[module], "_get_fill"):
            wrap(sys.modules[module], "_get_fill", _fill_by_plain_type)
    folder.Image = Overlay(Image, open=_open_in_folder)


def _call(original: Callable[..., Any], transform: Any, *inputs: Any, **named: Any) -> Any:
    # The compiler cannot trace a context variable.
    current = None if torch.compiler.is_compiling() or named else recording.current()
    if current is None or not run.takes_over(transform, inputs):
        return original(*inputs, **named)
    return run.Run(current).call(transform, inputs)


def _remembered(original: Callable[..., Any], step: Any, *arguments: Any) -> Any:
    """These steps build their table of magnitudes anew for each image, in half of their time."""
    if torch.compiler.is_compiling() or (current := recording.current()) is None:
        return original(*arguments)
    key = type(step), repr(arguments)
    if key not in current.tables:
        current.tables[key] = original(*arguments)
    return current.tables[key]


def _fill_by_plain_type(original: Callable[..., Any], fills: Any, kind: type) -> Any:
    """A v2 step may have a colour for each exact type of input."""
    return original(fills, kind._plain if issubclass(kind, run.PENDING) else kind)


def _kernel(
    function: Callable[..., Any], plan: Callable[..., bool], image: Any, *others: Any, **named: Any
) -> Any:
    if (program := program_of(image)) and plan(branch := program.branch(), *others, **named):
        return DeferredTensor(branch)
    return function(made(image), *others, **named)


def _open_in_folder(file: IO[bytes], *others: Any, **named: Any) -> Image.Image:
    """An `ImageFolder`'s errors name the sample and its file."""
    if (current := recording.current()) is None:
        return Image.open(file, *others, **named)
    name = recording.name_of(file.name)
    image = files.open_header(file.read(), name)
    files.load(image, name, current.recorder.max_pixels)
    return image
