"""What a loader with `decode` keeps while it loads the samples of one batch."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from time import perf_counter
from types import FrameType
from typing import Literal

from torch import Tensor

from headrace._core import context
from headrace._core.context import BatchContext
from headrace._core.messages import Route, show
from headrace._decode.codecs.files import File, Name
from headrace._decode.program import Program
from headrace._decode.render import Renderer, end_of_lone_ops
from headrace._decode.routes import BY_DATASET, route

# The step of a transform whose own code is running, if any.
running_step: ContextVar[object] = ContextVar("running_step", default=None)
# How the image that such a step last looked at was decoded.
latest_decoder: ContextVar[str] = ContextVar("latest_decoder", default="with Pillow")

_LARGE_PIXELS = 512 * 512
_PLUMBING = "headrace", "PIL", "torch", "numpy", "copy", "pickle"


class Recorder:
    """A decoder under which images are put off."""

    renderer: Renderer
    max_pixels: int
    caches: bool
    # What an error calls the thing that an index stands for.
    noun = "sample"


class Recording:
    def __init__(self, recorder: Recorder, batch: BatchContext) -> None:
        self.recorder = recorder
        self.caches, self.threaded = recorder.caches, batch.threaded
        self.latest_jpeg: File | None = None
        self._seconds = batch.decode_seconds
        # The lazy images and deferred tensors that have no pixels yet, by their ids.
        self.waiting: dict[int, weakref.ref[object]] = {}
        # What libraries would work out again for each image.
        self.tables: dict[object, object] = {}
        self.routes: Counter[Route] = Counter()
        self.notices: list[str] = []
        # Whether any work on an image has been taken over.
        self.has_helped = False
        # For each sample on a thread, what it has done to the generators.
        self._generator_uses: dict[int, set[str]] = {}

    @classmethod
    def of(cls, batch: BatchContext) -> Recording | None:
        if batch.decoder_state is None and isinstance(batch.decoder, Recorder):
            batch.decoder_state = cls(batch.decoder, batch)
        return batch.decoder_state if isinstance(batch.decoder_state, Recording) else None

    def note_generator(self, use: Literal["set", "bypassed"]) -> None:
        """The current sample has set torch's global generator, or its steps have bypassed it."""
        sample = context.current.get()
        assert sample is not None
        uses = self._generator_uses.setdefault(sample.slot, set())
        uses.add(use)
        if len(uses) > 1:
            raise RuntimeError(
                "the dataset sets torch's random state, as is done to crop an image and its mask "
                "alike. Threads share that state, so with decode the transform draws from another "
                "generator, and the crops would differ. Use process workers without "
                "item_concurrency, or give the image and its mask to one v2 transform."
            )

    def count(self, program: Program, done: int = 0, rest: str = "worker") -> None:
        """Note the route of an image that is decoded here, with its batch."""
        self.routes[route(f"worker, {self._decoded_by(program)}", program.marks, done, rest)] += 1

    def count_early(self, programs: Sequence[Program], decoded_by: str = "") -> None:
        """Note that someone needs these images' pixels before their batch is made."""
        for program in programs:
            how = decoded_by or self._decoded_by(program)
            if running_step.get() is None:
                why = f"early, because {_caller()} needs the pixels"
                self.routes[route(f"worker, {how}, {why}", program.marks)] += 1
            else:  # A step's look is part of the route that the image goes on to take.
                latest_decoder.set(how)

    def render_early(self, programs: Sequence[Program]) -> list[Tensor]:
        began = perf_counter()
        rendered = self.recorder.renderer.separately(programs, self.notices.append)
        self._seconds.append(perf_counter() - began)
        self.count_early(programs)
        self.has_helped |= any(program.ops for program in programs)
        return rendered

    def shrink(self, program: Program) -> None:
        """Make a large image small now if Pillow decodes it, or a batch would hold them all."""
        source, (height, width) = program.source, program.source_size
        if height * width <= _LARGE_PIXELS or (isinstance(source, File) and source.is_plain_jpeg):
            return
        if end := program.end_of_step(end_of_lone_ops(program, on_cpu=False)):
            began = perf_counter()
            ((pixels, _),) = self.recorder.renderer.start([program], [end], self.notices.append)
            program.decoded_by = self._decoded_by(program)
            program.advance(pixels.clone(), end)  # A view would keep the whole image.
            self._seconds.append(perf_counter() - began)

    def _decoded_by(self, program: Program) -> str:
        if isinstance(program.source, File) and not program.decoded_by:
            return f"with {self.recorder.renderer.windows.library_for(program.source)}"
        return program.decoded_by or BY_DATASET


def current() -> Recording | None:
    """None unless this thread is loading a sample for a loader that decodes images."""
    sample = context.current.get()
    return None if sample is None else Recording.of(sample.batch)


def name_of(path: object) -> Name:
    """What errors call the image that is being loaded."""
    sample = context.current.get()
    if sample is None or not isinstance(sample.batch.decoder, Recorder):
        return Name("the image", path)
    return Name(f"{sample.batch.decoder.noun} {show(sample.index)}", path)


def warn(text: str) -> None:
    """In a loader, the trainer gives the warning, and only once."""
    if (recording := current()) is None:
        warnings.warn(text, stacklevel=4)
    else:
        recording.notices.append(text)


def render_now(programs: Sequence[Program]) -> list[Tensor]:
    """For code that needs pixels before their batch is made, or after it."""
    if (recording := current()) is None:
        return Renderer(uses_dali=False, threads=1).separately(programs, warnings.warn)
    return recording.render_early(programs)


def _caller() -> str:
    """The innermost function that is neither ours, Pillow's, torch's nor NumPy's."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    return f"{frame.f_code.co_name} ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})"
