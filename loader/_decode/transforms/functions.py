"""Planners for v2's functions, with their own names and arguments.

A joint step draws by its own code and then calls these on a `tv_tensors.Image`.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

from headrace._decode.program import Program
from headrace._decode.transforms import geometry


def horizontal_flip(image: Program) -> bool:
    image.flip(-1)
    return True


def vertical_flip(image: Program) -> bool:
    image.flip(-2)
    return True


def crop(image: Program, top: int, left: int, height: int, width: int) -> bool:
    if not (0 <= top < top + height <= image.height and 0 <= left < left + width <= image.width):
        return False
    image.crop((top, left, height, width))
    return True


def resize(
    image: Program,
    size: int | Sequence[int] | None,
    interpolation: object = "bilinear",
    max_size: int | None = None,
    antialias: bool | None = True,
) -> bool:
    step = SimpleNamespace(
        size=size, interpolation=interpolation, max_size=max_size, antialias=antialias
    )
    return geometry.resize(step, image)


def resized_crop(
    image: Program,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Sequence[int],
    interpolation: object = "bilinear",
    antialias: bool | None = True,
) -> bool:
    return crop(image, top, left, height, width) and resize(
        image, size, interpolation, None, antialias
    )


PLANNERS: dict[str, Callable[..., bool]] = {
    plan.__name__: plan for plan in (horizontal_flip, vertical_flip, crop, resize, resized_crop)
}
