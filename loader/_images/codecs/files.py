"""Opens image files with Pillow, with errors that name them."""

import contextvars
import hashlib
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

# Pillow refuses an image past this many pixels by default.
MAX_PIXELS = 178_956_970

# Entries of a PIL image's `info` that JSON can hold.
Info = dict[str, str | int]
# Takes the text of a warning for the user.
Warn = Callable[[str], None]


class Name(NamedTuple):
    """What an error or a warning calls an image."""

    sample: str
    path: object = ""

    def __str__(self) -> str:
        return f"{self.sample} ({self.path})" if self.path else self.sample


@dataclass(eq=False)
class File:
    """An image file that is known to be sound. Views of one image share one of these."""

    data: bytes
    height: int
    width: int
    name: Name
    # Whether DALI decodes it as Pillow does.
    is_plain_jpeg: bool = False
    # Whether a batch has needed its pixels.
    was_used: bool = False
    # The decoded image, if it is kept. It must not be changed.
    image: Image.Image | None = None
    # The file as Pillow has opened it, which spares the first decode from parsing it again.
    opened: list[Image.Image] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return len(self.data) + (4 * self.height * self.width if self.image else 0)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    def decode(self) -> Image.Image:
        if (image := self.image) is None:
            with naming(self.name):
                image = self._open()
                image.load()
        return image

    def take_image(self) -> Image.Image:
        """The same, for a caller who may change it."""
        image, self.image = self.decode(), None
        return image

    def try_loading(self) -> Info | None:
        """What loading adds to `info`. None if it fails, or changes any more than that."""
        try:
            header, image = self._open(), self._open()
            if getattr(image, "is_animated", False):
                return None
            image.load()
            # The base class's method does not load the file.
            turns = {
                Image.Image.getexif(each).get(ExifTags.Base.Orientation) for each in (header, image)
            }
        except Exception:
            return None
        added = {key: value for key, value in image.info.items() if header.info.get(key) != value}
        is_simple = all(type(key) is str and type(added[key]) in (str, int) for key in added)
        if (
            not is_simple
            or len(turns) > 1
            or (image.mode, image.size) != (header.mode, header.size)
        ):
            return None
        self.image = image
        return added  # type: ignore[return-value]

    def _open(self) -> Image.Image:
        with suppress(IndexError):
            return self.opened.pop()
        # Without a sample to work for, the hooks on Pillow do nothing.
        return contextvars.Context().run(Image.open, io.BytesIO(self.data))


def is_record(source: object) -> bool:
    """Whether this is how Hugging Face's datasets hold a file that they have not decoded."""
    return isinstance(source, Mapping) and source.keys() == {"bytes", "path"}


def read_bytes(source: Any) -> bytes | None:
    """The file that `source` is or names, if it is or names one."""
    if is_record(source):
        source = source["path"] if source["bytes"] is None else source["bytes"]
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


def path_of(source: object) -> object:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.get("path") if isinstance(source, Mapping) else getattr(source, "filename", "")


def open_header(data: bytes, name: Name) -> Image.Image:
    with naming(name, empty=not data):
        image = Image.open(io.BytesIO(data))
    vars(image)["filename"] = name.path or ""
    return image


def load(image: Image.Image, name: Name, max_pixels: int) -> None:
    """Raise now for a file that is bad or too large. Pixels that are in memory are no danger."""
    if getattr(image, "tile", None) and image.width * image.height > max_pixels:
        raise Image.DecompressionBombError(
            f"cannot decode {name}: it is {image.width}x{image.height}, "
            f"which is past max_pixels={max_pixels}"
        )
    with naming(name):
        image.load()


@cache
def blank_jpeg(side: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (side, side), "grey").save(file, "JPEG")
    return file.getvalue()


@contextmanager
def naming(name: Name, empty: bool = False) -> Iterator[None]:
    """Put the image's name into Pillow's errors."""
    try:
        yield
    except UnidentifiedImageError:
        reason = "it is empty" if empty else "it is not an image that Pillow can open"
        raise UnidentifiedImageError(f"cannot decode {name}: {reason}") from None
    except Image.DecompressionBombError as error:
        raise Image.DecompressionBombError(f"cannot decode {name}: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise OSError(f"cannot decode {name}: {error}") from error
