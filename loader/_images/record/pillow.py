"""Records calls on PIL images.

A recorder gets the real function, the image's program and the call's arguments. It returns the
result's program, or None for any call that it does not fully understand.
"""

import functools
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from headrace._images import resizing
from headrace._images.codecs.files import File
from headrace._images.kernels import colour, filters, geometry, tone, warp
from headrace._images.kernels.kernel import Kernel
from headrace._images.pixels import Pixels, as_array, as_image
from headrace._images.plan import ALONE
from headrace._images.program import Op, Program
from headrace._images.record import file, recording
from headrace._images.record.hooks import DONE, Function, hook
from headrace._images.record.image import DeferredImage, deferred_image, in_memory, program_of

_WHOLE = {int, np.int32, np.int64}
_REAL = {int, float, np.float64}
_Turn = Image.Transpose
# Whether each of Pillow's turns swaps the axes, and which axes it then flips.
_TURNS: dict[int, tuple[bool, tuple[int, ...]]] = {
    _Turn.FLIP_LEFT_RIGHT: (False, (-1,)),
    _Turn.FLIP_TOP_BOTTOM: (False, (-2,)),
    _Turn.ROTATE_180: (False, (-1, -2)),
    _Turn.TRANSPOSE: (True, ()),
    _Turn.ROTATE_90: (True, (-2,)),
    _Turn.ROTATE_270: (True, (-1,)),
    _Turn.TRANSVERSE: (True, (-1, -2)),
}
_FILTERS = {int(member): member.name.lower() for member in Image.Resampling}
# For each enhancer: the kernel that does all of its work, and whether the result keeps `info`.
_ENHANCERS: dict[type, tuple[Kernel, tuple[bool, ...], bool]] = {
    ImageEnhance.Brightness: (colour.brightness, (True,), False),
    ImageEnhance.Color: (colour.saturation, (True,), True),
    ImageEnhance.Contrast: (colour.contrast, (True,), False),
    ImageEnhance.Sharpness: (filters.sharpness, (), True),
}
# The image that an enhancer blends with. It is made only if someone else uses it.
_DEGENERATE = Kernel("degenerate")
# Below this, the way from Pillow to torch's resize and back costs more than it saves.
_LEAST_RESIZED_PIXELS = 96 * 96
# Those that give the same pixels however they are opened and whenever they are loaded.
_CACHED_FORMATS = {"AVIF", "BMP", "GIF", "PNG", "PPM", "TGA", "TIFF", "WEBP"}


@functools.cache
def install() -> None:
    Image.preinit()
    file.defer_format("JPEG")
    recorder: Function
    for recorder in copy, crop, filter, point, transform, transpose:
        record(Image.Image, recorder.__name__, recorder)
    for recorder in autocontrast, equalize:
        record(ImageOps, recorder.__name__, recorder)
    hook(Image.Image, "convert", DeferredImage, _convert)
    hook(Image.Image, "resize", Image.Image, _resize)
    hook(Image, "fromarray", np.ndarray, _from_array)
    hook(Image, "blend", DeferredImage, _blend)
    for kind in _ENHANCERS:
        hook(kind, "__init__", kind, _enhancer(kind))


def install_for_cache() -> None:
    """Other formats gain only with a cache."""
    Image.init()
    for name in _CACHED_FORMATS & Image.OPEN.keys():
        file.defer_format(name)


def record(owner: object, name: str, recorder: Function, keeps_info: bool = True) -> None:
    hook(owner, name, DeferredImage, _on_images(recorder, keeps_info))


def _on_images(recorder: Function, keeps_info: bool = True) -> Function:
    @functools.wraps(recorder)
    def instead(real: Function, image: Image.Image, *arguments: Any) -> Image.Image | None:
        current = recording.deferring()
        if current and (program := program_of(image)):  # noqa: SIM102
            if result := recorder(real, program, *arguments):
                return deferred_image(current, result, image.info if keeps_info else {})
        return None

    return instead


def by_pillow(pixels: Pixels, real: Function, *arguments: object) -> Any:
    """The `call` of an operation on a PIL image."""
    return real(as_image(pixels), *arguments)


def are_whole(*numbers: object) -> bool:
    return _WHOLE.issuperset(map(type, numbers))


def are_real(*numbers: object) -> bool:
    return _REAL.issuperset(map(type, numbers))


def copy(real: Function, image: Program) -> Program:
    return image


def crop(real: Function, image: Program, box: Any) -> Program | None:
    if type(box) not in (tuple, list) or len(box) != 4 or not (are_whole(*box) or are_real(*box)):
        return None
    (left, top, right, bottom), (_, height, width) = map(round, box), image.shape
    if not (0 <= left < right <= width and 0 <= top < bottom <= height):
        return None
    is_whole = (bottom - top, right - left) == (height, width)
    return image if is_whole else image.crop((top, left, bottom - top, right - left))


def transpose(real: Function, image: Program, method: Any) -> Program | None:
    if not isinstance(method, int) or method not in _TURNS:
        return None
    (swaps, flips), (channels, height, width) = _TURNS[method], image.shape
    if swaps:
        op = Op(geometry.transpose, (), (), (by_pillow, real, _Turn.TRANSPOSE))
        image = image.then(op, (channels, width, height))
    for dim in flips:
        turn = _Turn.FLIP_LEFT_RIGHT if dim == -1 else _Turn.FLIP_TOP_BOTTOM
        image = image.then(Op(geometry.flip, (), (dim,), (by_pillow, real, turn)))
    return image


def transform(
    real: Function,
    image: Program,
    size: Any,
    method: Any,
    data: Any,
    resample: Any,
    fill: Any,
    fillcolor: Any,
) -> Program | None:
    channels, height, width = image.shape
    mode = _FILTERS.get(resample) if isinstance(resample, int) else None
    if method != Image.Transform.AFFINE or mode not in ("nearest", "bilinear", "bicubic"):
        return None
    if type(size) not in (tuple, list) or not are_whole(*size) or [*size] != [width, height]:
        return None
    if type(data) not in (tuple, list) or len(data) != 6 or not are_real(*data):
        return None
    if not isinstance(fillcolor, Hashable):
        return None
    own = tuple(map(float, data)), _colour(channels, fillcolor)
    call = by_pillow, real, (width, height), method, own[0], resample, fill, fillcolor
    return image.then(Op(warp.affine, own, (mode,), call))


@functools.lru_cache(maxsize=64, typed=True)
def _colour(channels: int, colour: Any) -> tuple[int, ...]:
    """Pillow has several ways to write a colour, so it reads this one itself."""
    return tuple(Image.new("RGB" if channels == 3 else "L", (1, 1), colour or 0).tobytes())


def point(real: Function, image: Program, lut: Any, mode: Any) -> Program | None:
    if mode is not None or type(lut) is not list or len(lut) != 256 * image.shape[0]:
        return None
    try:
        table = bytearray(lut)
    except (TypeError, ValueError):  # Pillow would round or clip these.
        return None
    own = np.frombuffer(table, np.uint8).reshape(1, -1, 256)
    return image.then(Op(tone.look_up, (own,), (), (by_pillow, real, table)))


def filter(real: Function, image: Program, filter: Any) -> Program | None:
    if type(filter) is not ImageFilter.GaussianBlur or vars(filter).keys() != {"radius"}:
        return None
    if not (are_real(sigma := vars(filter)["radius"]) and 0 < sigma < 1000):
        return None
    call = by_pillow, real, ImageFilter.GaussianBlur(sigma)
    return image.then(Op(filters.box_blur, (float(sigma),), (filters.box_reach(sigma),), call))


def autocontrast(
    real: Function, image: Program, cutoff: Any, ignore: Any, mask: Any, preserve_tone: Any
) -> Program | None:
    if cutoff or preserve_tone or ignore is not None or mask is not None:
        return None
    return image.then(Op(tone.autocontrast, (), (), (by_pillow, real)))


def equalize(real: Function, image: Program, mask: Any) -> Program | None:
    return image.then(Op(tone.equalize, (), (), (by_pillow, real))) if mask is None else None


def _convert(
    real: Function,
    image: Image.Image,
    mode: Any,
    matrix: Any,
    dither: Any,
    palette: Any,
    colors: Any,
) -> Image.Image | None:
    current = recording.deferring()
    if current is None or mode not in ("RGB", "L") or matrix is not None:
        return None
    program = program_of(image)
    if program is None or len(mode) != program.shape[0]:
        # A file in any mode can be made RGB as it is decoded.
        bare = program.source.content if program and not program.op else vars(image).get("_file")
        if mode == "RGB" and isinstance(bare, File) and "transparency" not in image.info:
            program = file.program_in(bare, mode)
        elif program:
            op = Op(colour.grey, (), (len(mode), True), (by_pillow, real, mode))
            program = program.then(op, (len(mode), *program.shape[1:]))
    return deferred_image(current, program, image.info) if program else None


def _resize(
    real: Function, image: Image.Image, size: Any, resample: Any, box: Any, reducing_gap: Any
) -> Image.Image | None:
    """An image that has its pixels is resized at once, as that is quicker than keeping a copy."""
    resample = Image.Resampling.BICUBIC if resample is None else resample
    if (current := recording.current()) is None or box is not None or reducing_gap is not None:
        return None
    if not (isinstance(resample, int) and resample in _FILTERS and type(size) in (tuple, list)):
        return None
    if len(size) != 2 or not are_whole(*size) or min(size) < 1 or tuple(size) == image.size:
        return None
    new, mode, old = (int(size[1]), int(size[0])), _FILTERS[resample], (image.height, image.width)
    if current.defers and isinstance(image, DeferredImage) and (program := program_of(image)):
        shared = new, mode, resizing.is_height_first(old, new)
        op = Op(geometry.resize, (), shared, (resizing.resize, real, new, mode))
        return deferred_image(current, program.then(op, (program.shape[0], *new)), image.info)
    is_large = old[0] * old[1] + new[0] * new[1] >= _LEAST_RESIZED_PIXELS
    if not (image.mode == "RGB" and is_large and resizing.is_quick(old, new, mode)):
        return None
    pixels = as_array(resizing.resize(as_array(image), real, new, mode))
    current.report.lines[ALONE, "resize: worker"] += 1
    if current.is_worthwhile():
        current.hold(pixels.nbytes)
        return deferred_image(current, in_memory(pixels), image.info)
    resized = as_image(pixels)
    resized.info = image.info.copy()
    return resized


def _from_array(real: Function, array: Any, mode: Any) -> Image.Image | None:
    """Pillow shares the memory of a grey array, so only RGB ones are taken."""
    current = recording.deferring()
    if current is None or type(array) is not np.ndarray or mode not in (None, "RGB"):
        return None
    if array.shape[2:] != (3,) or array.dtype != np.uint8 or not array.size:
        return None
    if not current.is_worthwhile():
        return None
    current.hold(array.nbytes)
    return deferred_image(current, in_memory(array.copy()), {})


def _enhancer(kind: type) -> Callable[..., object]:
    def begin(real: Function, enhancer: Any, image: Any) -> object:
        current = recording.deferring()
        if not (current and isinstance(image, DeferredImage) and (program := program_of(image))):
            return None
        if kind is ImageEnhance.Color and image.mode == "L":  # It takes the image itself.
            return None
        kernel, shared, keeps_info = _ENHANCERS[kind]
        op = Op(_DEGENERATE, (kernel, shared), (), (by_pillow, _degenerate, real))
        enhancer.image = image
        enhancer.degenerate = deferred_image(
            current, program.then(op), image.info if keeps_info else {}
        )
        if kind is ImageEnhance.Color:
            enhancer.intermediate_mode = "L"
        return DONE

    return begin


def _blend(real: Function, base: Image.Image, im2: Any, alpha: Any) -> Image.Image | None:
    """Only an image's blend with itself or its own degenerate is recorded."""
    current, first = recording.deferring(), program_of(base)
    if current and first and im2 is base and are_real(alpha):
        return deferred_image(current, first, base.info)
    if not (current and first and first.op and first.op.kernel is _DEGENERATE and are_real(alpha)):
        return None
    if not (isinstance(im2, DeferredImage) and (program := program_of(im2)) is first.parent):
        return None
    kernel, shared = first.op.own
    op = Op(kernel, (float(alpha),), shared, (by_pillow, _enhanced, real, first.op.call[2], alpha))
    return deferred_image(current, program.then(op), base.info) if program else None


def _degenerate(image: Image.Image, construct: Function) -> Any:
    construct(enhancer := SimpleNamespace(), image)
    return enhancer.degenerate


def _enhanced(image: Image.Image, blend: Function, construct: Function, factor: float) -> Any:
    return blend(_degenerate(image, construct), image, factor)
