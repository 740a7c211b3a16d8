"""Opens image files with Pillow, with errors that name them."""

import contextvars
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from xxhash import xxh3_128_digest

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

    # Its bytes or, while the cache is likely to spare us from reading them, its path.
    content: bytes | str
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
        return len(self.content) + (4 * self.height * self.width if self.image else 0)

    @cached_property
    def digest(self) -> bytes:
        return xxh3_128_digest(self.data)

    @property
    def data(self) -> bytes:
        if isinstance(path := self.content, str):
            data = Path(path).read_bytes()
            if xxh3_128_digest(data) != self.digest:
                raise OSError(f"{self.name} has changed while its batch was being loaded")
            self.content = data
            return data
        return path

    def is_same(self, other: "File") -> bool:
        if self.name != other.name:
            return False
        are_read = isinstance(self.content, bytes) and isinstance(other.content, bytes)
        return self.content == other.content if are_read else self.digest == other.digest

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


def open_header(data: bytes | BinaryIO, name: Name) -> Image.Image:
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    with naming(
        name, empty=not (data if isinstance(data, bytes) else os.fstat(file.fileno()).st_size)
    ):
        image = Image.open(file)
    vars(image)["filename"] = name.path or ""
    return image


def load_path(path: Any, name: Name, max_pixels: int, is_lazy: bool) -> Image.Image:
    """One read of the whole file is quickest, unless a cache may spare all but its header."""
    with open(path, "rb", buffering=-1 if is_lazy else 0) as file:
        image = open_header(file if is_lazy else file.read(), name)
        load(image, name, max_pixels)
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
