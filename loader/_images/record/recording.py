"""What a loader keeps while it records one batch, and how deferred values get their pixels."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections.abc import Iterable, Sequence
from contextvars import Context, ContextVar
from time import perf_counter
from typing import Any, NamedTuple

import torch

from headrace._core import context
from headrace._core.context import BatchContext
from headrace._core.messages import show
from headrace._images.codecs.files import MAX_PIXELS, File, Name
from headrace._images.pixels import Box, Pixels, cropped
from headrace._images.plan import DECODED, EARLY, cut_of, split
from headrace._images.program import Origin, Program
from headrace._images.run.cpu import Renderer, Report

# Each time that a batch has taken in this much, the images that are larger than their results
# are cut down.
_MOST_HELD_BYTES = 32 * 2**20
# Once the dataset has looked at this many images and left none alone, deferring only costs time.
_MOST_LOOKS = 2
_PLUMBING = "headrace", "PIL", "torch", "numpy", "copy", "pickle"

# The recording whose `collate_fn` is running, and whether a strict `ImageDecoder`'s transform is.
collating: ContextVar[Recording | None] = ContextVar("collating", default=None)
is_strict: ContextVar[bool] = ContextVar("is_strict", default=False)


class NeedsPixels(ValueError):
    """A strict decoder's transform has looked at an image."""


class Cell:
    """What a deferred image or tensor stands for: a program, until it has its pixels."""

    __slots__ = "__weakref__", "own", "pixels"

    def __init__(self, program: Program | None) -> None:
        self.own = program
        self.pixels: Pixels | None = None

    @property
    def root(self) -> Cell:
        return self

    @property
    def program(self) -> Program | None:
        return self.own

    @property
    def is_deferred(self) -> bool:
        return self.program is not None

    def made(self) -> Pixels:
        """The pixels, which are made now if need be."""
        if self.pixels is None:
            look([self])
        assert self.pixels is not None
        return self.pixels


class View(Cell):
    """A crop of a tensor. It shares the tensor's memory, so it shows whatever happens to that."""

    __slots__ = "_base", "_box"

    def __init__(self, base: Cell, box: Box) -> None:
        super().__init__(None)
        self._base, self._box = base, box

    @property
    def root(self) -> Cell:
        return self._base.root

    @property
    def program(self) -> Program | None:
        return (program := self._base.program) and program.crop(self._box)

    def made(self) -> Pixels:
        return cropped(self._base.made(), self._box)


class Setup(NamedTuple):
    """What all of a loader's recordings have in common."""

    renderer: Renderer
    in_stage: bool = False
    caches: bool = False
    max_pixels: int = MAX_PIXELS
    # What an error calls the thing that an index stands for.
    noun: str = "sample"


class Recording:
    def __init__(self, setup: Setup, batch: BatchContext) -> None:
        self.setup = setup
        self.threaded = batch.threaded
        self.report = Report()
        self.cells: list[weakref.ref[Cell]] = []
        self.latest_jpeg: File | None = None
        # Whether calls are still recorded.
        self.defers = True
        # While the batch is collated, its `collation.Tape`.
        self.tape: Any = None
        self._seconds = batch.decode_seconds
        self._held = self._sources = self._looks = 0

    def new_cell(self, program: Program) -> Cell:
        self.cells.append(weakref.ref(cell := Cell(program)))
        return cell

    def is_worthwhile(self) -> bool:
        """Whether a further image should be deferred. On threads, timing would decide the count."""
        if self._looks >= max(_MOST_LOOKS, self._sources) and not self.threaded:
            self.defers = self.setup.caches
        return self.defers

    def hold(self, nbytes: int) -> None:
        """Call before a new source gets its first cell."""
        self._sources += 1
        self._held += nbytes
        if self._held > _MOST_HELD_BYTES:
            self._held = nbytes
            self._timed(self._cut_down)

    def look(self, cells: Sequence[Cell]) -> None:
        if is_strict.get():
            raise NeedsPixels(
                f"strict=True, but {_caller()} would run in the workers, and the decoding with it. "
                "Remove the step, or pass strict=False."
            )
        sources = {program.source for cell in cells if (program := cell.own)}
        new = [source for source in sources if not source.was_looked_at]
        if new:
            self.report.lines[EARLY, f"early, because {_caller()} needs the pixels"] += len(new)
        for source in new:
            source.was_looked_at = True
        self._looks += len(new)
        self._timed(self._look, cells, sources)
        self._held += sum(source.nbytes for source in new)

    def _look(self, cells: Sequence[Cell], sources: Iterable[Origin]) -> None:
        # Whoever looks at a part is likely to look at others, so the file is decoded whole.
        for source in () if self.setup.caches else sources:
            if isinstance(file := source.content, File) and file.image is None:
                file.image = file.decode()
                if len(cells) == 1 and (program := cells[0].own) and not program.op:
                    self.report.lines[DECODED, "decode: worker, with Pillow"] += 1
                    image, mode = file.take_image(), "RGB" if source.shape[0] == 3 else "L"
                    return _settle(cells[0], image if image.mode == mode else image.convert(mode))
        fill(cells, self.setup.renderer, self.report)

    def _cut_down(self) -> None:
        """Each image whose source is larger than its result gets its head for a source."""
        jobs = []
        for cell in filter(None, [reference() for reference in self.cells]):
            if (program := cell.own) and program.source.nbytes > program.nbytes:
                head, _ = split(program, self.setup.in_stage)
                # On threads, timing would decide which decoder makes such an image's pixels.
                is_for_graph = self.setup.in_stage and isinstance(head.source.content, File)
                if head.op and not (is_for_graph and self.threaded):
                    jobs.append((cell, program, head))
        cuts = [cut_of(head) for _, _, head in jobs]
        for index, pixels in self.setup.renderer.cut(cuts, self.report):
            cell, program, head = jobs[index]
            if cell.own is program:  # Another thread may have gone on with it.
                cell.own = program.starting_at(head, Origin(pixels, head.shape, is_cut=True))

    def _timed(self, work: Any, *arguments: object) -> None:
        began = perf_counter()
        Context().run(work, *arguments)
        self._seconds.append(perf_counter() - began)


def current() -> Recording | None:
    """None unless this thread is loading or collating for a loader that decodes images."""
    if (sample := context.current.get()) is None:
        return collating.get()
    recording = sample.batch.decoder_state
    return recording if type(recording) is Recording else None


def deferring() -> Recording | None:
    """The same, while calls are recorded. It runs for each, so it does not call `current`."""
    sample = context.current.get()
    recording = collating.get() if sample is None else sample.batch.decoder_state
    return recording if type(recording) is Recording and recording.defers else None


def look(cells: Sequence[Cell]) -> None:
    """For code that needs pixels before their batch is made, or after it."""
    if not (waiting := [*{cell.root: None for cell in cells if cell.root.own}]):
        return
    if (recording := current()) is not None:
        recording.look(waiting)
    else:
        Context().run(fill, waiting, Renderer(uses_dali=False, threads=1), Report())


@torch.inference_mode(False)  # The caller's mode need not be that in which the tensors were made.
def fill(cells: Iterable[Cell], renderer: Renderer, report: Report) -> None:
    """Give their pixels to those that have none, by the libraries' own calls."""
    waiting = [*{cell.root: program for cell in cells if (program := cell.root.own)}.items()]
    cuts = [cut_of(program, exact=True) for _, program in waiting]
    for index, pixels in renderer.cut(cuts, report, exact=True):
        _settle(waiting[index][0], pixels)


def _settle(cell: Cell, pixels: Pixels) -> None:
    if cell.pixels is None:  # Another thread may have been quicker.
        cell.pixels = pixels
    cell.own = None


def name_of(path: object) -> Name:
    """What errors call the image that is being loaded."""
    sample, recording = context.current.get(), current()
    if sample is None or recording is None:
        return Name("the image", path)
    return Name(f"{recording.setup.noun} {show(sample.index)}", path)


def warn(text: str) -> None:
    """In a loader, the trainer gives the warning, and only once."""
    if (recording := current()) is None:
        warnings.warn(text, stacklevel=4)
    else:
        recording.report.notices.append(text)


def _caller() -> str:
    """The innermost step of torchvision's, or function that is no library's plumbing."""
    frame = sys._getframe()
    while frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "torchvision" and frame.f_code.co_varnames[:1] == ("self",):
            return type(frame.f_locals["self"]).__name__
        if package != "torchvision" and package not in _PLUMBING:
            break
        frame = frame.f_back
    return f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"
