"""Opens images with Pillow, and picks out those that DALI may decode."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from headrace._decode.ops import Box, Size
from headrace._transport.memory import Bytes

_END_OF_IMAGE = b"\xff\xd9"


class Name(NamedTuple):
    """What an error calls an image."""

    sample: str
    path: Any = ""

    def __str__(self) -> str:
        return f"{self.sample} ({self.path})" if self.path else self.sample


class Jpeg(NamedTuple):
    """A whole, ordinary JPEG file."""

    data: Bytes
    size: Size
    name: Name


def read_bytes(source: Any) -> bytes | None:
    """The file that `source` is or names, if it is or names one."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb", buffering=0) as file:
            return file.read()
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, torch.Tensor) and source.ndim == 1 and source.dtype is torch.uint8:
        source = source.numpy()
    if isinstance(source, np.ndarray) and source.ndim == 1 and source.dtype == np.uint8:
        return source.tobytes()
    return None


def open_image(source: Any, sample: str, max_pixels: int) -> tuple[Image.Image, Name]:
    """Read no more than the header. Also returns the image's name, for errors."""
    is_path = isinstance(source, str | os.PathLike)
    path = os.fspath(source) if is_path else getattr(source, "filename", "")
    name = Name(sample, path)
    if isinstance(source, Image.Image):
        image = source
    elif (data := read_bytes(source)) is None:
        raise TypeError(
            f"{name} should be encoded bytes, a path or a PIL image, not {type(source).__name__}"
        )
    else:
        with _naming(name, empty=not data):
            image = Image.open(io.BytesIO(data))
        image.filename = path
    # Pixels that are already in memory are no danger.
    if getattr(image, "tile", None) and image.width * image.height > max_pixels:
        raise Image.DecompressionBombError(
            f"cannot decode {name}: it is {image.width}x{image.height}, "
            f"which is past max_pixels={max_pixels}"
        )
    return image, name


def as_jpeg(image: Image.Image, name: Name) -> Jpeg | None:
    """None for whatever DALI might decode otherwise than Pillow, or that is already decoded."""
    if type(image) is not JpegImageFile or not image.tile or image.fp is None:
        return None
    stored_as_rgb = image.info.get("adobe_transform") == 0 or image.layer[0][0] == ord("R")
    if image.mode not in ("RGB", "L") or stored_as_rgb or image.decoderconfig:
        return None
    image.fp.seek(0)
    data = image.fp.read()
    # DALI would not notice a cut beyond the window, so Pillow judges files that end otherwise.
    if not data.endswith(_END_OF_IMAGE):
        return None
    return Jpeg(np.frombuffer(data, np.uint8), (image.height, image.width), name)


def load_rgb(image: Image.Image, name: Name) -> Image.Image:
    with _naming(name):
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")


def load_jpeg(jpeg: Jpeg) -> Image.Image:
    with _naming(jpeg.name):
        image = Image.open(io.BytesIO(jpeg.data.data))
    return load_rgb(image, jpeg.name)


def blamed_on(sample: str, jpeg: Jpeg, error: Exception) -> OSError:
    """The error from `load_jpeg`, under another sample's name."""
    return OSError(str(error).replace(str(jpeg.name), str(jpeg.name._replace(sample=sample)), 1))


def pixels_of(image: Image.Image, window: Box) -> torch.Tensor:
    top, left, height, width = window
    if (width, height) != image.size:
        image = image.crop((left, top, left + width, top + height))
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def image_of(pixels: torch.Tensor) -> Image.Image:
    """Either layout converts quickly as it lies, and slowly into the other."""
    if len(pixels) == 3 and pixels.stride(0) == 1:
        return Image.fromarray(pixels.permute(1, 2, 0).numpy())
    planes = [Image.fromarray(plane) for plane in pixels.numpy()]
    return Image.merge("RGB" if len(planes) == 3 else "L", planes)


@contextmanager
def _naming(name: Name, empty: bool = False) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        reason = "it is empty" if empty else "it is not an image that Pillow can open"
        raise UnidentifiedImageError(f"cannot decode {name}: {reason}") from None
    except Image.DecompressionBombError as error:
        raise Image.DecompressionBombError(f"cannot decode {name}: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise OSError(f"cannot decode {name}: {error}") from error
