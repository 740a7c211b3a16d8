"""What stands in a sample for an image that the loader has yet to make."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from headrace import _torch
from headrace._decode.files import Jpeg
from headrace._decode.ops import Op


class NotAnImageYet(TypeError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` goes on working."""


_NOT_YET = (
    "this is a placeholder, not an image: with decode on, pixels exist only once the batch is "
    "made. Move this step into the decoder's transform, or into the loader's collate_fn. "
    "There, it is filled in only within sequences, mappings, dataclasses and plain attributes."
)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise NotAnImageYet(_NOT_YET)


class _Explained(type):
    """Torchvision's v1 steps never touch a value of the wrong type: they only print the type."""

    def __repr__(cls) -> str:
        return f"<class Placeholder: {_NOT_YET}>"


class Placeholder(metaclass=_Explained):
    """A file or pixels, and the operations that are still to run on them."""

    __slots__ = ("in_trainer", "program", "source", "threads", "tv_image")

    def __init__(
        self,
        source: Jpeg | torch.Tensor,
        program: Sequence[Op] = (),
        tv_image: bool = False,
        in_trainer: bool = False,
        threads: int | None = None,
    ) -> None:
        self.source: Any = source
        self.program = program
        self.tv_image = tv_image  # whether the transform ends in a `tv_tensors.Image`
        self.in_trainer = in_trainer  # whether its decoder asks for the stage even on the CPU
        self.threads = threads

    def __repr__(self) -> str:
        return "<placeholder for an image that headrace will decode>"

    def __reduce__(self) -> tuple[Any, ...]:
        source = self.source
        if isinstance(source, Jpeg):
            # As a tensor, the file reaches DALI in shared memory, with no copy in the trainer.
            source = torch.from_numpy(source.data.copy()), *source[1:]
        return _rebuild, (source, self.program, self.tv_image, self.in_trainer, self.threads)

    __getattr__ = __getitem__ = __setitem__ = __array__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse
    __torch_function__: Any = classmethod(_refuse)


def _rebuild(source: Any, *rest: Any) -> Placeholder:
    if isinstance(source, tuple):
        source = Jpeg(source[0].numpy(), *source[1:])
    return Placeholder(source, *rest)


_torch.on_flatten(Placeholder, _refuse)
