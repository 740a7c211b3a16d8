"""An opened image file that Pillow has yet to decode. Where it would, this only checks the file."""

from __future__ import annotations

import io
from functools import cache
from typing import Any

from PIL import Image
from PIL.ImageFile import ImageFile

from headrace._decode import recording
from headrace._decode.codecs import jpeg
from headrace._decode.codecs.files import File
from headrace._decode.lazy_image import LazyImage, LazyPixels, become_plain
from headrace._decode.program import Program, program_of


class LazyFile(LazyImage, ImageFile):
    """`make_lazy` mixes this into the class of each format."""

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
        return LazyImage.im.fget(self)  # type: ignore[attr-defined]

    @im.setter
    def im(self, core: Any) -> None:
        become_plain(self)
        self.im = core

    def load(self) -> Any:
        if isinstance(self, LazyFile) and self._file is None:
            self._read()
        return LazyPixels(self) if isinstance(self, LazyFile) else self.load()

    def convert(self, mode: str | None = None, *others: Any, **named: Any) -> Any:
        """Only RGB and grey files have a program, but any can be made RGB without its pixels."""
        self.load()
        file = vars(self).get("_file")
        is_simple = mode == "RGB" and not (others or named or "transparency" in self.info)
        if is_simple and file is not None and program_of(self) is None:
            return LazyImage(Program.of_file(file, "RGB"), self.info)
        return LazyImage.convert(self, mode, *others, **named)

    def _read(self) -> None:
        current, file = recording.current(), None
        if current is not None and self.fp is not None and not self.decoderconfig:
            name = recording.name_of(self.filename or getattr(self.fp, "name", ""))
            self.fp.seek(0)
            file = self._checked(File(self.fp.read(), self.height, self.width, name), current)
        if file is None:
            # Pillow decodes it at once, so an error comes where the dataset expects it.
            become_plain(self)
            return
        if self._exclusive_fp and self.fp:
            self.fp.close()
        if not file.is_plain_jpeg:  # A TIFF reads its tags from the file, until it is loaded.
            self.fp = io.BytesIO(file.data)
            Image.Image.getexif(self)
        self.fp, self.tile, self.readonly = None, [], 0
        self._file = file
        if self.mode in ("RGB", "L"):
            self._program = Program.of_file(file, self.mode)

    def _checked(self, file: File, current: recording.Recording) -> File | None:
        latest = current.latest_jpeg
        if latest is not None and (latest.name, latest.data) == (file.name, file.data):
            return latest  # The dataset opens the file once for each view.
        if jpeg.is_plain(self, file.data):
            file.is_plain_jpeg = True
            current.latest_jpeg = file
            return file
        if (added := current.recorder.renderer.vouch(file, current.notices.append)) is None:
            return None
        self.info.update(added.items())
        return file


def make_lazy(image: ImageFile) -> None:
    image.__class__ = _lazy_class(type(image))


@cache
def _lazy_class(plain: type[ImageFile]) -> type[LazyFile]:
    """A format's own properties, and its `seek`, need the file as Pillow would have it."""

    def from_plain(name: str) -> property:
        def get(image: LazyFile) -> Any:
            if image._file is None:
                become_plain(image)
            else:
                image.getim()
            return getattr(image, name)

        return property(get)

    names = ["seek", *(name for name, value in vars(plain).items() if isinstance(value, property))]
    members = {name: from_plain(name) for name in names if name not in vars(LazyFile)}
    return type(plain.__name__, (LazyFile, plain), {**members, "_plain": plain})
