"""Hooks that let Pillow put work off. They act only on a sample of a loader with `decode`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from PIL import Image, ImageEnhance, ImageOps
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from headrace._decode import recording
from headrace._decode.kernels import colour, filters, tone
from headrace._decode.kernels.kernel import Kernel
from headrace._decode.lazy_file import make_lazy
from headrace._decode.lazy_image import LazyImage
from headrace._decode.program import program_of
from headrace._integrations.hooks import Overlay, wrap_method

# Those that give the same pixels however they are opened and whenever they are loaded.
_CACHED_FORMATS = {"AVIF", "BMP", "GIF", "PNG", "PPM", "TGA", "TIFF", "WEBP"}
_ENHANCERS: dict[type, tuple[Kernel, tuple[bool, ...]]] = {
    ImageEnhance.Brightness: (colour.brightness, (True,)),
    ImageEnhance.Color: (colour.saturation, (True,)),
    ImageEnhance.Contrast: (colour.contrast, (True,)),
    ImageEnhance.Sharpness: (filters.sharpness, ()),
}


@cache
def install() -> None:
    _hook_format(JpegImageFile.format)
    for kind in _ENHANCERS:
        wrap_method(kind, "enhance", partial(_enhance, kind.__init__))  # type: ignore[misc]
        wrap_method(kind, "__init__", _begin_enhancing)


@cache
def install_for_cache() -> None:
    """Other formats gain only with a cache."""
    Image.init()
    for name in _CACHED_FORMATS & Image.OPEN.keys():
        _hook_format(name)


def _hook_format(name: str) -> None:
    factory, accepts = Image.OPEN[name]
    Image.register_open(name, partial(_open, factory), accepts)


def _open(factory: Callable[..., ImageFile], *arguments: Any) -> ImageFile:
    image, current = factory(*arguments), recording.current()
    if current is not None and (current.caches or image.format == "JPEG"):
        make_lazy(image)
    return image


def _begin_enhancing(original: Callable[..., None], enhancer: Any, image: Image.Image) -> None:
    if program_of(image) is None:
        return original(image)
    enhancer.image = image  # Pillow's constructor would read the pixels.


def _enhance(
    construct: Callable[..., None], original: Callable[..., Any], enhancer: Any, factor: float
) -> Any:
    if "degenerate" not in vars(enhancer):
        kernel, shared = _ENHANCERS[type(enhancer)]
        if (lazy := _recorded(enhancer.image, kernel, float(factor), shared=shared)) is not None:
            return lazy
        construct(enhancer, enhancer.image)
    return original(factor)


def _by_histogram(kernel: Kernel, image: Image.Image, *options: Any, **named: Any) -> Any:
    lazy = None if options or named else _recorded(image, kernel)
    return getattr(ImageOps, repr(kernel))(image, *options, **named) if lazy is None else lazy


def _recorded(
    image: Image.Image, kernel: Kernel, *own: float, shared: tuple[bool, ...] = ()
) -> LazyImage | None:
    if (program := program_of(image)) is None:
        return None
    program = program.branch()
    program.add(kernel, *own, shared=shared)
    return LazyImage(program, image.info)


# For libraries of augmentations. The other functions that they use are put off as they are.
LAZY_IMAGE_OPS = Overlay(
    ImageOps,
    autocontrast=partial(_by_histogram, tone.autocontrast),
    equalize=partial(_by_histogram, tone.equalize),
)
