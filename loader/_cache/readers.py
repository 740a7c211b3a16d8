"""Has Pillow and OpenCV look their decoding up in the cache, for a dataset that is unchanged.

Outside a sample of a loader with `cache`, each hook only calls the original.
"""

import copy
import functools
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image, ImageFile
from xxhash import xxh3_128_digest

from headrace._cache import identity, memo, opened, values
from headrace._cache.code import environment
from headrace._cache.store import key_of
from headrace._core import context

Function = Callable[..., Any]
# The formats that are slow to decode, and that keep nothing but plain values beside their pixels.
_FORMATS = "JPEG", "PNG", "WEBP", "AVIF"
_hooked: set[str] = set()


def install() -> None:
    """Call it before each batch, since a dataset may import OpenCV at any time."""
    if "PIL" not in _hooked:
        _hooked.add("PIL")
        Image.init()
        for kind in ImageFile.ImageFile.__subclasses__():
            if kind.format in _FORMATS and kind.__module__.startswith("PIL."):
                _wrap(kind, "load", _load)
    if "cv2" not in _hooked and hasattr(cv2 := sys.modules.get("cv2"), "imdecode"):
        _hooked.add("cv2")
        _wrap(cv2, "imread", _imread)
        _wrap(cv2, "imdecode", _imdecode)


def _wrap(owner: Any, name: str, instead: Function) -> None:
    original, is_inherited = getattr(owner, name), name not in vars(owner)

    @functools.wraps(original)
    def hook(*arguments: Any, **keywords: Any) -> Any:
        real = getattr(owner.__base__, name) if is_inherited else original
        if instead is _imread and arguments:
            opened.note(arguments[0])  # Python does not see OpenCV open a file.
        if (visit := memo.current()) is None or not arguments:
            return real(*arguments, **keywords)
        return instead(
            visit, functools.partial(real, *arguments, **keywords), *arguments, **keywords
        )

    hook.__module__ = getattr(owner, "__module__", owner.__name__)
    setattr(owner, name, hook)


def _imread(visit: memo.Visit, call: Function, path: Any, *rest: Any, **more: Any) -> Any:
    flags = (*rest, *more.values())
    if not (isinstance(path, str | os.PathLike) and os.path.isfile(path) and _are_flags(flags)):
        return call()
    if not os.access(path, os.R_OK):  # OpenCV returns None for it.
        return call()
    return visit.call("OpenCV", ("imread", environment(), flags), [os.fspath(path)], call)


def _imdecode(visit: memo.Visit, call: Function, data: Any, *rest: Any, **more: Any) -> Any:
    flags = (*rest, *more.values())
    if type(data) is not np.ndarray or not (data.flags.c_contiguous and _are_flags(flags)):
        return call()
    file = data.dtype.str, data.shape, xxh3_128_digest(data.data)
    return visit.call("OpenCV", ("imdecode", environment(), flags, file), [], call)


def _are_flags(arguments: tuple[object, ...]) -> bool:
    return all(type(each) is int for each in arguments)


def _load(visit: memo.Visit, call: Function, image: Any) -> Any:
    """An entry holds the pixels, and each attribute that loading them has changed."""
    sample = context.current.get()
    has_decoder = sample and sample.batch.decoder  # That has entries of its own.
    if has_decoder or image._im is not None or type(image).format not in _FORMATS:
        return call()
    if not (digest := _digest(visit, image.fp)) or getattr(image, "n_frames", 1) > 1:
        return call()
    how = image.mode, image.size, image.tile, image.decoderconfig, ImageFile.LOAD_TRUNCATED_IMAGES
    data = visit.store.read(key := key_of("load", environment(), digest, how))
    visit.count("Pillow", is_hit=data is not None)
    if data is not None:
        return _restore(image, *values.decode(data))
    before = {
        name: copy.copy(each) if type(each) in (dict, list) else each
        for name, each in vars(image).items()
    }
    access = call()
    changed = {
        name: each
        for name, each in vars(image).items()
        if name not in ("_im", "info") and (name not in before or before[name] != each)
    }
    info = {
        key: each for key, each in image.info.items() if before["info"].get(key, before) != each
    }
    has_room = visit.store.has_room(key, image.width * image.height * len(image.getbands()))
    if has_room and image.fp is None and "palette" not in changed:
        with suppress(TypeError):  # It has kept something that is no plain value.
            visit.write(
                key, values.encode((changed, info, np.frombuffer(image.tobytes(), np.uint8)))
            )
    return access


def _restore(image: Any, changed: dict[str, Any], info: dict[Any, Any], pixels: Any) -> Any:
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    vars(image).update(changed)
    image.info.update(info)
    image.im = Image.frombytes(image.mode, image.size, pixels.data).im
    return Image.Image.load(image)


def _digest(visit: memo.Visit, file: Any) -> bytes | None:
    if type(file) is io.BytesIO:
        return None if file.closed else xxh3_128_digest(file.getvalue())
    with suppress(ValueError):  # It is closed, and Pillow will say so.
        if (descriptor := identity.descriptor_of(file)) is not None:
            return visit.digest_of(descriptor)
    return None
