"""A real PIL image that has a program in place of its pixels, until someone needs them."""

from __future__ import annotations

import threading
from typing import Any, SupportsIndex

import torch
from PIL import Image
from torch import Tensor

from headrace._images.kernels import tensors
from headrace._images.pixels import Array, Pixels, as_array, as_image
from headrace._images.program import Op, Origin, Program
from headrace._images.record.hooks import Alike
from headrace._images.record.recording import Cell, Recording

# A dataset may keep an image, and two threads may then ask for its pixels at once.
_filling = threading.Lock()
_BLANK = vars(Image.Image())


class DeferredImage(Image.Image, metaclass=Alike):
    """Pillow reaches pixels only through `im`. That makes them, and leaves a plain image."""

    _plain: type[Image.Image] = Image.Image
    _cell: Cell | None = None

    @property
    def im(self) -> Any:
        if (cell := vars(self).get("_cell")) is not None:
            core = as_image(cell.made()).im
            with _filling:
                if isinstance(self, DeferredImage):
                    self.im = core
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        Image.Image.im.fset(self, core)  # type: ignore[attr-defined]
        become_plain(self)

    def load(self) -> Any:
        return DeferredPixels(self)

    def close(self) -> None:
        become_plain(self)
        self.close()

    def __eq__(self, other: object) -> bool:
        for image in (self, other):
            if isinstance(image, DeferredImage):
                image.getim()
        return self == other

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.getim()
        return self.__reduce_ex__(protocol)

    def putpalette(self, *arguments: Any, **keywords: Any) -> None:
        self.getim()  # Pillow's own would change the mode without asking for the pixels.
        self.putpalette(*arguments, **keywords)


def deferred_image(recording: Recording, program: Program, info: dict[Any, Any]) -> DeferredImage:
    image, (channels, height, width) = object.__new__(DeferredImage), program.shape
    image.__dict__ = {
        **_BLANK,
        "_cell": recording.new_cell(program),
        "_mode": "RGB" if channels == 3 else "L",
        "_size": (width, height),
        "info": info.copy(),
    }
    return image


def in_memory(array: Array) -> Program:
    """Nobody else may hold the array."""
    shape = array.shape[2], array.shape[0], array.shape[1]
    return Program(Origin(array, shape), shape)


def _as_interleaved(pixels: Pixels) -> Tensor:
    array = as_array(pixels) if isinstance(pixels, Image.Image) else as_array(pixels).copy()
    return torch.from_numpy(array).permute(2, 0, 1)


AS_TENSOR = Op(tensors.unchanged, (), (), (_as_interleaved,))


def program_of(image: Image.Image) -> Program | None:
    """None unless calls on the image should be recorded."""
    if (cell := vars(image).get("_cell")) is None:
        image.load()  # A file gets its program only now.
        cell = vars(image).get("_cell")
    # Pillow rewrites a transparent colour as it goes.
    if cell is None or (program := cell.own) is None or "transparency" in image.info:
        return None
    # Once one tile has been looked at, Pillow cuts the others faster than they can be recorded.
    return None if program.source.was_looked_at else program


def become_plain(image: Image.Image) -> None:
    image.__class__ = getattr(image, "_plain", type(image))
    for name in "_cell", "_file":
        vars(image).pop(name, None)


class DeferredPixels:
    """What `load()` returns. Most callers drop it unused."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getitem__(self, place: tuple[int, int]) -> Any:
        return self._access()[place]

    def __setitem__(self, place: tuple[int, int], colour: Any) -> None:
        self._access()[place] = colour

    def _access(self) -> Any:
        return self._image.im.pixel_access(False)
