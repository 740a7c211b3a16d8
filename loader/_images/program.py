"""An image whose shape is known and whose pixels are not: a source, and operations on it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from headrace._images.codecs.files import File
from headrace._images.kernels import geometry
from headrace._images.kernels.kernel import Kernel
from headrace._images.pixels import Box, Pixels, Shape, cropped, size_in_bytes


class Op(NamedTuple):
    """One recorded call, in the two forms in which it can be carried out."""

    # For a batch. Each of `own` is joined with those of the other images into one array.
    kernel: Kernel
    own: tuple[Any, ...]
    shared: tuple[Hashable, ...]
    # For one image: a function of its pixels, and the other arguments. It never works in place.
    call: tuple[Any, ...]


def crop_op(box: Box) -> Op:
    return Op(geometry.crop, box[:2], box[2:], (cropped, box))


@dataclass(eq=False, slots=True)
class Origin:
    """A file, or pixels in memory that nobody changes."""

    content: File | Pixels
    shape: Shape
    # Whether the loader has made these pixels, so that `explain()` has told of them already.
    is_cut: bool = False
    was_looked_at: bool = False
    # The latest window, and what each operation made of it. Tiles and views share those results.
    trail: tuple[Box | None, Sequence[tuple[Op, Pixels]]] = None, ()

    @property
    def nbytes(self) -> int:
        own = self.content.nbytes if isinstance(self.content, File) else size_in_bytes(self.content)
        return own + sum(size_in_bytes(pixels) for _, pixels in self.trail[1])


@dataclass(eq=False, slots=True)
class Program:
    """The result of `op` on `parent`, or else the source itself. It never changes."""

    source: Origin
    shape: Shape
    # None for a PIL image.
    dtype: torch.dtype | None = None
    parent: Program | None = None
    op: Op | None = None

    def then(self, op: Op, shape: Shape | None = None) -> Program:
        return Program(self.source, shape or self.shape, self.dtype, self, op)

    def converted(self, op: Op, dtype: torch.dtype | None) -> Program:
        return Program(self.source, self.shape, dtype, self, op)

    def crop(self, box: Box) -> Program:
        return self.then(crop_op(box), (self.shape[0], box[2], box[3]))

    def starting_at(self, head: Program, source: Origin) -> Program:
        """The same image, from a source that holds the pixels of its ancestor `head`."""
        if self is head or self.parent is None:
            return Program(source, self.shape, self.dtype)
        return Program(
            source, self.shape, self.dtype, self.parent.starting_at(head, source), self.op
        )

    def ops(self) -> list[Op]:
        ops, image = [], self
        while image.op and image.parent:
            ops.append(image.op)
            image = image.parent
        return ops[::-1]

    @property
    def nbytes(self) -> int:
        """What the dataset would be holding under torch's loader."""
        channels, height, width = self.shape
        return channels * height * width * (self.dtype.itemsize if self.dtype else 1)
