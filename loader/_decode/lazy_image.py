"""A real PIL image that records what is done to it, until someone needs its pixels."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, SupportsIndex

from PIL import Image
from torch import Tensor

from headrace._decode import pillow_methods, recording
from headrace._decode.codecs import files
from headrace._decode.pixels import image_of
from headrace._decode.program import Program, program_of

# A dataset may keep an image, and two threads may then ask for its pixels at once.
_filling = threading.Lock()


def _recorded(plan: Callable[..., bool]) -> Any:
    """The method of `plan`'s name. What `plan` declines, Pillow's own method does."""
    original = getattr(Image.Image, plan.__name__)

    def method(image: Image.Image, *arguments: Any, **keywords: Any) -> Any:
        image.load()
        # Pillow rewrites a transparent colour as it goes.
        if (program := program_of(image)) is not None and "transparency" not in image.info:
            # Each further branch of a resized image, as in `TenCrop`, would repeat the resize.
            is_repeat = program.has_branched and any(op.kernel.alone for op in program.ops)
            branch, program.has_branched = program.branch(), True
            if not is_repeat and plan(branch, *arguments, **keywords):
                return LazyImage(branch, image.info)
        return original(image, *arguments, **keywords)

    return method


class LazyImage(Image.Image):
    """Pillow reaches pixels only through `im`. That makes them, and leaves a plain image."""

    _plain: type[Image.Image] = Image.Image

    def __init__(self, program: Program, info: dict[Any, Any]) -> None:
        Image.Image.__init__(self)
        self._program = program
        self._mode = "RGB" if program.channels == 3 else "L"
        self._size = program.width, program.height
        self.info = info.copy()
        # A dataset that keeps a thumbnail must not pay for the whole file in every epoch.
        if program.ops and (current := recording.current()) is not None:
            current.waiting[id(self)] = weakref.ref(self)

    @property
    def im(self) -> Any:
        if (program := program_of(self)) is not None:
            _make_pixels(self, program)
        return self.im

    @im.setter
    def im(self, core: Any) -> None:
        become_plain(self)
        self.im = core

    def load(self) -> Any:
        return LazyPixels(self)

    def close(self) -> None:
        become_plain(self)
        self.close()

    def __eq__(self, other: object) -> bool:
        for image in (self, other):
            if isinstance(image, LazyImage):
                image.getim()
        return self == other

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        self.getim()
        return self.__reduce_ex__(protocol)

    def putpalette(self, *arguments: Any, **keywords: Any) -> None:
        self.getim()  # Pillow's own would change the mode without asking for the pixels.
        self.putpalette(*arguments, **keywords)

    convert = _recorded(pillow_methods.convert)
    copy = __copy__ = _recorded(pillow_methods.copy)
    crop = _recorded(pillow_methods.crop)
    filter = _recorded(pillow_methods.filter)
    point = _recorded(pillow_methods.point)
    resize = _recorded(pillow_methods.resize)
    transform = _recorded(pillow_methods.transform)
    transpose = _recorded(pillow_methods.transpose)


def fill(image: Image.Image, pixels: Tensor | Image.Image) -> None:
    """Give an image its pixels, unless it has some by now."""
    made = image_of(pixels) if isinstance(pixels, Tensor) else pixels
    core = (made.copy() if made.readonly else made).im
    with _filling:
        if isinstance(image, LazyImage):
            Image.Image.im.fset(image, core)  # type: ignore[attr-defined]
            become_plain(image)


def become_plain(image: Image.Image) -> None:
    image.__class__ = getattr(image, "_plain", type(image))
    for name in "_program", "_file":
        vars(image).pop(name, None)


def _make_pixels(image: Image.Image, program: Program) -> None:
    current, source = recording.current(), program.source
    if program.ops or not isinstance(source, files.File) or (current and current.caches):
        return fill(image, *recording.render_now([program]))
    # For a whole image Pillow is as quick as DALI, and it saves a conversion.
    if current is not None:
        current.count_early([program], "with Pillow")
    whole = source.take_image()
    fill(image, whole if whole.mode == image.mode else whole.convert(image.mode))


class LazyPixels:
    """What `load()` returns. Most callers drop it unused."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image

    def __getitem__(self, place: tuple[int, int]) -> Any:
        return self._access()[place]

    def __setitem__(self, place: tuple[int, int], colour: Any) -> None:
        self._access()[place] = colour

    def _access(self) -> Any:
        return self._image.im.pixel_access(False)
