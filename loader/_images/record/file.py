"""An opened image file that Pillow has yet to decode. Where it would, this only checks the file."""

from __future__ import annotations

import io
from abc import ABCMeta
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from PIL import Image
from PIL.ImageFile import ImageFile

from headrace._images.codecs.files import File
from headrace._images.program import Origin, Program
from headrace._images.record import recording
from headrace._images.record.hooks import Alike
from headrace._images.record.image import DeferredImage, DeferredPixels, become_plain


class _AlikeFile(Alike, ABCMeta):
    """`ImageFile` is abstract, and the caches of `ABCMeta` would mix up classes that are equal."""

    __instancecheck__, __subclasscheck__ = type.__instancecheck__, type.__subclasscheck__


class DeferredFile(DeferredImage, ImageFile, metaclass=_AlikeFile):
    """This is mixed into the class of each format."""

    _plain: Any = ImageFile
    _file: File | None = None

    @property
    def im(self) -> Any:
        self.load()
        file = vars(self).get("_file")
        if file is not None and not file.is_plain_jpeg:
            # A format's class keeps more than pixels, so this takes over all of a loaded file.
            own = {"info": self.info, "filename": self.filename}
            vars(self).update(vars(file.take_image()) | own)
            become_plain(self)
        return DeferredImage.im.fget(self)  # type: ignore[attr-defined]

    @im.setter
    def im(self, core: Any) -> None:
        DeferredImage.im.fset(self, core)  # type: ignore[attr-defined]

    def load(self) -> Any:
        if isinstance(self, DeferredFile) and self._file is None:
            self._read()
        return DeferredPixels(self) if isinstance(self, DeferredFile) else self.load()

    def _read(self) -> None:
        current, file = recording.deferring(), None
        if current is not None and self.fp is not None and not self.decoderconfig:
            name = recording.name_of(self.filename or getattr(self.fp, "name", ""))
            file = current.setup.renderer.admit(self, name, current.report)
        if current is None or file is None:
            # Pillow decodes it at once, so an error comes where the dataset expects it.
            become_plain(self)
            return
        latest = current.latest_jpeg
        if latest is not None and latest.is_same(file):
            file = latest  # The dataset opens the file once for each view.
        current.latest_jpeg = file if file.is_plain_jpeg else None
        current.hold(file.nbytes)
        if not file.is_plain_jpeg:  # A TIFF reads its tags from the file, until it is loaded.
            Image.Image.getexif(self)
        elif isinstance(file.content, bytes):
            file.opened[:] = [twin := object.__new__(self._plain)]
            vars(twin).update(vars(self), info={}, fp=io.BytesIO(file.content))
        if self._exclusive_fp and self.fp:
            self.fp.close()
        self.fp, self.tile, self.readonly = None, [], 0
        self._file = file
        if self.mode in ("RGB", "L"):
            self._cell = current.new_cell(program_in(file, self.mode))


def program_in(file: File, mode: str) -> Program:
    """Any file can be had in RGB, and a grey one in grey."""
    shape = len(mode), file.height, file.width
    return Program(Origin(file, shape), shape)


@cache
def defer_format(name: str) -> None:
    factory, accepts = Image.OPEN[name]
    Image.register_open(name, partial(_open, factory), accepts)


def _open(factory: Callable[..., ImageFile], *arguments: Any) -> ImageFile:
    image, current = factory(*arguments), recording.deferring()
    if current and (current.setup.caches or image.format == "JPEG") and current.is_worthwhile():
        image.__class__ = _deferred_class(type(image))
    return image


@cache
def _deferred_class(plain: type[ImageFile]) -> type[Any]:
    """A format's own properties, and its `seek`, need the file as Pillow would have it."""

    def from_plain(name: str) -> property:
        def get(image: DeferredFile) -> Any:
            if image._file is None:
                become_plain(image)
            else:
                image.getim()
            return getattr(image, name)

        return property(get)

    names = ["seek", *(name for name, value in vars(plain).items() if isinstance(value, property))]
    members = {name: from_plain(name) for name in names if name not in vars(DeferredFile)}
    return _AlikeFile(plain.__name__, (DeferredFile, plain), {**members, "_plain": plain})
