"""Transforms the image in one field of a sample, and moves its boxes and masks with it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from headrace._images.codecs import files
from headrace.collate._walk import find, replace_field

# The libraries' steps that leave every pixel in its place.
_LIBRARIES = "torchvision.", "timm.", "open_clip."
_STILL = frozenset(
    "ColorJitter Grayscale RandomGrayscale GaussianBlur RandomErasing Normalize ToTensor "  # noqa: SIM905
    "PILToTensor MaybeToTensor MaybePILToTensor ToImage ToPureTensor ToDtype "
    "ConvertImageDtype".split()
)


def transform_field(
    sample: Any,
    field: int | str,
    decode: Callable[[Any], Any],
    open_image: Callable[[Any], Any],
    transform: Callable[..., Any] | None,
) -> Any:
    """`decode` is `open_image` and then `transform`, for an image that nothing has to follow."""
    if not isinstance(sample, Mapping | list | tuple) or files.is_record(sample):
        return decode(sample)
    if isinstance(field, str) and field in getattr(sample, "_fields", ()):
        field = sample._fields.index(field)  # type: ignore[union-attr]
    try:
        value = sample[field]  # type: ignore[index]
    except (LookupError, TypeError):
        fields = list(sample) if isinstance(sample, Mapping) else list(range(len(sample)))
        raise LookupError(
            f"the sample has no field {field!r}, but {fields}: "
            "name the image's with decode=ImageDecoder(transform, field=...)"
        ) from None
    targets = {
        type(each).__name__: None
        for each in find(sample, tv_tensors.TVTensor)
        if not isinstance(each, tv_tensors.Image | tv_tensors.Video)
    }
    if not (targets and any(map(_may_move, steps_of(transform)))):
        return replace_field(sample, field, decode(value))

    sample = replace_field(sample, field, open_image(value))
    for step in steps_of(transform):
        if isinstance(step, v2.Transform):
            sample = _jointly(step, sample, field)
        elif _may_move(step):
            raise TypeError(
                f"{name_of(step)} takes only the image, so the sample's {' and '.join(targets)} "
                "would be left behind. Use the steps of torchvision.transforms.v2, which move them."
            )
        else:
            sample = replace_field(sample, field, step(sample[field]))
    return replace_field(sample, field, as_tensor(sample[field]))


def _jointly(step: v2.Transform, sample: Any, field: int | str) -> Any:
    """v2 takes a plain tensor for the image only if it is the first, and no other is marked."""
    image, marked = sample[field], (tv_tensors.Image, tv_tensors.Video)
    plain = [each for each in find(sample, torch.Tensor) if _is_plain(each)]
    if not _is_plain(image) or (plain[0] is image and not find(sample, marked)):
        return step(sample)
    sample = step(replace_field(sample, field, tv_tensors.Image(image)))
    if isinstance(image := sample[field], tv_tensors.Image):
        return replace_field(sample, field, image.as_subclass(torch.Tensor))
    return sample


def _is_plain(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, tv_tensors.TVTensor)


def as_tensor(value: Any) -> Any:
    """A PIL image or an array of pixels as a (C, H, W) tensor. Anything else stays as it is."""
    if isinstance(value, np.ndarray):
        return v2.functional.to_image(value).as_subclass(torch.Tensor)
    return v1.functional.pil_to_tensor(value) if isinstance(value, Image.Image) else value


def steps_of(transform: Any) -> Iterator[Any]:
    if type(transform) in (v1.Compose, v2.Compose, torch.nn.Sequential):
        for inner in getattr(transform, "transforms", transform):
            yield from steps_of(inner)
    elif transform is not None and type(transform) is not torch.nn.Identity:
        yield transform


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


def _may_move(step: Any) -> bool:
    if (kind := type(step)) in (v1.RandomApply, v2.RandomApply):
        return any(_may_move(each) for inner in step.transforms for each in steps_of(inner))
    return not (kind.__name__ in _STILL and kind.__module__.startswith(_LIBRARIES))
