"""Records torchvision's functions, of v1 and v2, that are not written with recorded calls alone.

A recorder gets the real function, the image's program and the call's arguments, as in `pillow.py`.
"""

import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.datasets import folder
from torchvision.transforms import _functional_pil as v1_pil
from torchvision.transforms import _functional_tensor as v1_tensor
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from headrace._images.codecs import files
from headrace._images.kernels import colour, filters, geometry, tensors
from headrace._images.kernels.kernel import Kernel
from headrace._images.pixels import Box, Pixels, as_array
from headrace._images.program import Op, Program
from headrace._images.record import clip, pillow, recording
from headrace._images.record import image as images
from headrace._images.record.hooks import Function, hook
from headrace._images.record.methods import padded, per_channel
from headrace._images.record.pillow import are_real, are_whole, by_pillow
from headrace._images.record.tensor import DeferredTensor, deferred_tensor, program_of

_FILTERS = "nearest", "nearest-exact", "bilinear", "bicubic", "lanczos"
# The batch form of a hue shift holds only from 0 to 1.
_ANY_HUE = Kernel("hue")
_TO_UNIT = ("div_", 255), ("mul_", 1 / 255)


@functools.cache
def install() -> None:
    hook(folder, "pil_loader", object, _load_in_folder)
    hook(v1, "to_tensor", Image.Image, _to_tensor)
    hook(v1, "pil_to_tensor", Image.Image, _pil_to_tensor)
    hook(v1, "to_pil_image", DeferredTensor, _to_pil_image)
    for kind in tv_tensors.Image, tv_tensors.Video:
        hook(kind, "__new__", type, _to_tv_image)
    for recorder in pad, adjust_hue, to_grayscale:
        pillow.record(v1_pil, recorder.__name__, recorder, keeps_info=False)
    # These would be recorded further down too. For small images the way there is most of the cost.
    pillow.record(v1, "pad", pad, keeps_info=False)
    hook(v1, "normalize", DeferredTensor, _normalize)
    hook(v1, "get_dimensions", images.DeferredImage, _get_dimensions)
    both: dict[str, Function] = {
        "pad": pad,
        "adjust_hue": adjust_hue,
        "adjust_brightness": _blending(colour.brightness),
        "adjust_contrast": _blending(colour.contrast),
        "adjust_saturation": _blending(colour.saturation),
        "rgb_to_grayscale": to_grayscale,
        "gaussian_blur": gaussian_blur,
    }
    for module, ending, resize in (v1_tensor, "", resize_v1), (v2, "_image", resize_v2):
        for name, function in {**both, "resize": resize}.items():
            hook(module, name + ending, DeferredTensor, _on_tensors(function))
        hook(module, f"normalize{ending}", DeferredTensor, _normalize)


def _on_tensors(recorder: Function) -> Function:
    @functools.wraps(recorder)
    def instead(real: Function, tensor: Tensor, *arguments: Any) -> Tensor | None:
        current = recording.deferring()
        if type(tensor) is DeferredTensor and tensor.ndim == 4:
            return clip.by_frame(tensor, lambda frame: instead(real, frame, *arguments))  # type: ignore[no-any-return]
        if current and type(tensor) is DeferredTensor and (program := program_of(tensor)):  # noqa: SIM102
            if result := recorder(real, program, *arguments):
                return deferred_tensor(current, result)
        return None

    return instead


def _call(image: Program, real: Function, *arguments: object) -> tuple[Any, ...]:
    return (real, *arguments) if image.dtype else (by_pillow, real, *arguments)


def pad(
    real: Function, image: Program, padding: Any, fill: Any, padding_mode: Any
) -> Program | None:
    given = padding if type(padding) in (list, tuple) else [padding]
    if len(given) not in (1, 2, 4) or {type(side) for side in given} != {int}:
        return None
    sides: Box = (*given,) * (4 // len(given))
    if type(fill) in (list, tuple):
        # Only PIL images, and v2's constant padding, take a colour.
        if image.dtype and (real.__name__ == "pad" or padding_mode != "constant"):
            return None
        fill = tuple(fill)
    # Torch refuses to mirror more than the image.
    if image.dtype and padding_mode != "constant" and max(sides) >= min(image.shape[1:]):
        return None
    call = _call(image, real, list(sides), fill, padding_mode)
    return padded(image, sides, fill, padding_mode, call)


def _get_dimensions(real: Function, image: Image.Image) -> list[int]:
    return [len(image.getbands()), image.height, image.width]


def adjust_hue(real: Function, image: Program, factor: Any) -> Program | None:
    if image.shape[0] != 3 or not (are_real(factor) and -0.5 <= factor <= 0.5):
        return None
    kernel = colour.hue if _is_in_range(image) else _ANY_HUE
    return image.then(Op(kernel, (float(factor),), (not image.dtype,), _call(image, real, factor)))


def _is_in_range(image: Program) -> bool:
    """Whether it holds bytes, or bytes that were scaled to 0..1 and have stayed there."""
    if image.dtype in (None, torch.uint8):
        return True
    leaving = tensors.arithmetic, tensors.normalize, tensors.erase, geometry.other_resize
    ops = [op for op in image.ops() if op.kernel in leaving]
    is_scaled = len(ops) == 1 and ops[0].kernel is tensors.arithmetic
    return is_scaled and (*ops[0].shared, *set(ops[0].own[0])) in _TO_UNIT


def _blending(kernel: Kernel) -> Function:
    def recorder(real: Function, image: Program, factor: Any) -> Program | None:
        if not (are_real(factor) and factor >= 0):
            return None
        if kernel is colour.saturation and image.shape[0] == 1:  # It returns the image itself.
            return None
        return image.then(Op(kernel, (float(factor),), (False,), (real, factor)))

    return recorder


def to_grayscale(real: Function, image: Program, num_output_channels: Any) -> Program | None:
    channels, pil = num_output_channels, not image.dtype
    # The versions disagree on a tensor that is grey already. Pillow's own call makes one channel.
    if channels not in (1, 3) or (channels if pil else image.shape[0]) == 1:
        return None
    call = _call(image, real, channels)
    if channels == image.shape[0]:
        return image.then(Op(colour.desaturate, (), (pil,), call))
    return image.then(Op(colour.grey, (), (channels, pil), call), (channels, *image.shape[1:]))


def gaussian_blur(real: Function, image: Program, kernel_size: Any, sigma: Any) -> Program | None:
    if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in (kernel_size, sigma)):
        return None
    if not (are_whole(*kernel_size) and are_real(*sigma) and 0 < sigma[0] == sigma[1]):
        return None
    (width, height), call = map(int, kernel_size), (real, list(kernel_size), list(sigma))
    if not (width % 2 and height % 2 and 0 < width < 2 * image.shape[2]):
        return None
    op = Op(filters.gaussian_blur, (float(sigma[0]),), (width, height), call)
    return image.then(op) if 0 < height < 2 * image.shape[1] else None


def resize_v1(
    real: Function, image: Program, size: Any, interpolation: Any, antialias: Any
) -> Program | None:
    if interpolation not in _FILTERS[:4] or len(size) != 2 or not are_whole(*size) or min(size) < 1:
        return None
    new = int(size[0]), int(size[1])
    call = real, list(new), interpolation, antialias
    op = Op(geometry.other_resize, (), (new, interpolation, antialias, "v1"), call)
    return image.then(op, (image.shape[0], *new))


def resize_v2(
    real: Function, image: Program, size: Any, interpolation: Any, max_size: Any, antialias: Any
) -> Program | None:
    mode = getattr(interpolation, "value", interpolation)
    if mode not in _FILTERS or (mode == "lanczos" and not antialias):
        return None
    height, width = v2._geometry._compute_resized_output_size(image.shape[1:], size, max_size)
    if not are_whole(height, width) or min(height, width) < 1 or (height, width) == image.shape[1:]:
        return None
    new = int(height), int(width)
    call = real, list(new), interpolation, None, antialias
    op = Op(geometry.other_resize, (), (new, mode, antialias, "v2"), call)
    if antialias and image.dtype is torch.uint8 and mode in ("bilinear", "bicubic"):
        op = Op(geometry.resize, (), (new, mode, False), call)  # It does as Pillow does.
    return image.then(op, (image.shape[0], *new))


def _normalize(real: Function, tensor: Tensor, mean: Any, std: Any, inplace: Any) -> Tensor | None:
    """Its own code is recorded too, but takes several times as long."""
    if type(tensor) is DeferredTensor and tensor.ndim == 4:
        return clip.by_frame(tensor, lambda frame: _normalize(real, frame, mean, std, inplace))  # type: ignore[no-any-return]
    current, image = recording.deferring(), program_of(tensor)
    if not (current and image and type(tensor) is DeferredTensor) or image.dtype is torch.uint8:
        return None
    try:
        op = _normalizing(real, image.shape[0], _listed(mean), _listed(std))
    except TypeError:  # They have more dimensions.
        return None
    if op is None:
        return None
    result = image.then(op)
    if not inplace:
        return deferred_tensor(current, result)
    if not tensor._cell.own:
        return None
    tensor._cell.own = result
    return tensor


def _listed(values: Any) -> Any:
    values = values.tolist() if type(values) in (Tensor, np.ndarray) else values
    return tuple(values) if type(values) is list else values


@functools.lru_cache(maxsize=64)
def _normalizing(real: Function, channels: int, mean: Any, std: Any) -> Op | None:
    means, deviations = per_channel(channels, mean), per_channel(channels, std)
    # A deviation could round to zero in the tensor's type.
    if not (means and deviations and min(map(abs, deviations)) > 1e-6):
        return None
    return Op(tensors.normalize, (means, deviations), (), (real, means, deviations))


def _to_tensor(real: Function, image: Image.Image) -> Tensor | None:
    if (current := recording.deferring()) is None or (program := _program(current, image)) is None:
        return None
    dtype = torch.get_default_dtype()
    cast, divide = _scaling(program.shape[0], dtype)
    return deferred_tensor(current, program.converted(cast, dtype).then(divide))


@functools.cache
def _scaling(channels: int, dtype: torch.dtype) -> tuple[Op, Op]:
    cast = Op(tensors.cast, (), (dtype,), (_as_planes, dtype))
    return cast, Op(tensors.arithmetic, ((255.0,) * channels,), ("div_",), (Tensor.div, 255))


def _as_planes(pixels: Pixels, dtype: torch.dtype) -> Tensor:
    planes = torch.from_numpy(as_array(pixels).transpose(2, 0, 1))
    return planes.contiguous().to(dtype)


def _pil_to_tensor(real: Function, image: Image.Image) -> Tensor | None:
    if (current := recording.deferring()) is None or (program := _program(current, image)) is None:
        return None
    return deferred_tensor(current, program.converted(images.AS_TENSOR, torch.uint8))


def _copied_array(tensor: Tensor) -> Pixels:
    return as_array(tensor).copy()


_AS_IMAGE = Op(tensors.unchanged, (), (), (_copied_array,))


def _program(current: recording.Recording, image: Image.Image) -> Program | None:
    """An image that has its pixels becomes a new source, so that the steps that follow gain."""
    if isinstance(image, images.DeferredImage) and (program := images.program_of(image)):
        return program
    if image.mode not in ("RGB", "L") or not all(image.size) or not current.is_worthwhile():
        return None
    current.hold((array := as_array(image)).nbytes)
    return images.in_memory(array)


def _to_pil_image(real: Function, tensor: Tensor, mode: Any) -> Image.Image | None:
    current, image = recording.deferring(), program_of(tensor)
    if not (current and image and image.dtype is torch.uint8):
        return None
    if mode not in (None, "RGB" if image.shape[0] == 3 else "L"):
        return None
    return images.deferred_image(current, image.converted(_AS_IMAGE, None), {})


def _to_tv_image(
    real: Function, kind: type, data: Any, dtype: Any, device: Any, requires_grad: Any
) -> Tensor | None:
    if (dtype, device, requires_grad) != (None, None, None):
        return None
    if kind is not tv_tensors.Image:
        return (
            data.as_subclass(kind) if kind is tv_tensors.Video and clip.programs_of(data) else None
        )
    data = v1.pil_to_tensor(data) if isinstance(data, images.DeferredImage) else data
    return data.as_subclass(kind) if isinstance(data, DeferredTensor) else None


def _load_in_folder(real: Function, path: Any) -> Image.Image | None:
    """An `ImageFolder`'s errors name the sample and its file."""
    if (current := recording.current()) is None:
        return None
    name, setup = recording.name_of(path), current.setup
    return files.load_path(path, name, setup.max_pixels, setup.caches).convert("RGB")
