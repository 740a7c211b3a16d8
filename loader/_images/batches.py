"""The `Decoder` for images: it records a batch's samples and their collation, and runs the plan."""

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torchvision import tv_tensors

from headrace._cache.store import Store
from headrace._core.context import BatchContext
from headrace._core.decoder import BatchDecoder, Keep, Send
from headrace._core.messages import Line, Result, Uncollated, add_note, show
from headrace._core.scoped import call_with
from headrace._core.seeds import seeded
from headrace._images.codecs import dali, files
from headrace._images.plan import describe, make_plan, outline
from headrace._images.program import Program
from headrace._images.record import clip, collation, methods, pillow, shortcuts, tensor, torchvision
from headrace._images.record.collation import Tape
from headrace._images.record.image import DeferredImage
from headrace._images.record.recording import Cell, Recording, Setup, collating, fill
from headrace._images.record.tensor import DeferredTensor
from headrace._images.run.cached import CachedRenderer
from headrace._images.run.cpu import Renderer, Report
from headrace._images.run.packing import Packed, pack
from headrace._images.run.stage import ImageStage
from headrace._images.run.tape import Slot
from headrace.collate._walk import find, replace


@dataclass(frozen=True)
class ImageSettings:
    """What the options of a loader's `ImageDecoder`s add up to."""

    uses_dali: bool
    # Whether a stage whose graph fails is an error, as with `backend="dali"`.
    insists: bool = False
    threads: int | None = None
    max_pixels: int = files.MAX_PIXELS
    hw_decoder_load: float = 0.65

    @classmethod
    def combined(cls, each: Sequence["ImageSettings"]) -> "ImageSettings":
        if not each:
            return cls(dali.is_installed_or_warn(), max_pixels=sys.maxsize)  # Pillow has its own.
        return cls(
            any(one.uses_dali for one in each),
            any(one.insists for one in each),
            next((one.threads for one in each if one.threads), None),
            max(one.max_pixels for one in each),
            each[0].hw_decoder_load,
        )


@cache
def _install_hooks() -> None:
    tensor.recorders += collation.record, clip.record, methods.record
    for module in pillow, torchvision, collation, shortcuts:
        module.install()


@dataclass(eq=False)
class ImageBatches:
    """Implements `Decoder`."""

    device: torch.device | None
    settings: ImageSettings
    collate_fn: Callable[[Any], Any]
    batched: bool = True
    # DALI's threads where samples are loaded, unless the settings say.
    threads: int = 1
    store: Store | None = None
    noun: str = "sample"
    collates_in: Literal["worker", "stage", "next"] = "worker"
    prepares: bool = False
    # Set by the stage when its graph has failed. It is in shared memory, so every worker sees it.
    _graph_failed: Tensor | None = field(default=None, init=False)
    _previous_cells: list[weakref.ref[Cell]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.in_stage = self.settings.insists or dali.gpu_or_none(self.device) is not None
        codec = self.settings.uses_dali, self.settings.threads or self.threads
        self._renderer = CachedRenderer(*codec, self.store) if self.store else Renderer(*codec)
        if self.in_stage and not self.settings.insists:
            self._graph_failed = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()
        self._install()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._install()  # A spawned worker starts without the hooks.

    def begin(self, batch: BatchContext) -> Recording:
        options = self.in_stage, bool(self.store), self.settings.max_pixels, self.noun
        return Recording(Setup(self._renderer, *options), batch)

    def prepare(self, sample: Any) -> Any:
        return sample

    def collate(self, batch: BatchContext, samples: list[Any]) -> Result:
        recording = batch.decoder_state
        assert isinstance(recording, Recording)
        size = len(samples) if type(samples) is list else len(batch.indices)
        recording.tape = tape = Tape(recording)
        try:
            collated: Any = Uncollated(samples, batch.collate_key)
            if self.collates_in == "worker":
                with seeded(batch.collate_key if batch.seeds_samples else None):
                    given = samples if self.batched else samples[0]
                    collated = call_with(collating, recording, self.collate_fn, given)
            made = self._finish(collated, tape, recording.report)
        except Exception as error:
            add_note(error, f"While collating samples {show(list(batch.indices[:size]))}.")
            raise
        # What is still alive a whole batch later has been kept, and is not just a stale variable.
        self._fill_kept()
        self._previous_cells, recording.tape = recording.cells, None
        lines, notices = +recording.report.lines, recording.report.notices
        return Result(made, size, lines=list(lines.items()), notices=notices)

    def close(self) -> None:
        self._fill_kept()
        self._renderer.close()

    def open_stage(self, device: torch.device | None, upload: Send, keep: Keep) -> BatchDecoder:
        flag, options = self._graph_failed, (self.settings.threads, self.settings.hw_decoder_load)
        give_up = None if flag is None else lambda: flag.numpy().fill(True)
        return ImageStage(dali.gpu_or_none(device), upload, keep, *options, give_up)

    def is_outdated(self) -> bool:
        return False

    def describe(self, lines: Mapping[Line, int]) -> list[str]:
        return describe(lines) or ["no image has been decoded yet"]

    def _install(self) -> None:
        _install_hooks()
        if self.store:
            pillow.install_for_cache()

    def _finish(self, batch: Any, tape: Tape, report: Report) -> Any:
        """The batch, or else what the stage needs to make it."""
        found = find(batch, (DeferredImage, DeferredTensor), objects=True)
        # A PIL image cannot live on a GPU.
        here = [each for each in found if isinstance(each, DeferredImage) or not self.in_stage]
        fill([each._cell for each in here if each._cell], self._renderer, report)
        for image in here:
            if isinstance(image, DeferredImage):
                image.getim()
        if self.in_stage:
            return self._pack(batch, tape, report)
        return replace(batch, DeferredTensor, tensor.real, objects=True) if found else batch

    def _pack(self, batch: Any, tape: Tape, report: Report) -> Packed:
        """Images that have not been stacked make further columns, by their shapes."""
        columns: dict[Hashable, tuple[int, list[Program]]] = {}

        def row_for(value: Tensor, program: Program) -> Slot:
            if (kind := (program.shape, program.dtype)) in columns:
                columns[kind][1].append(program)
            else:
                columns[kind] = tape.add_column(programs := [program]), programs
            number, programs = columns[kind]
            return Slot(number, len(programs) - 1, isinstance(value, tv_tensors.Image))

        def slot_for(value: DeferredTensor) -> object:
            if program := tensor.program_of(value):
                return row_for(value, program)
            return tape.slot_of(value) or tensor.real(value)

        def joined(value: Tensor) -> object:
            program = (value.shape, value.dtype) in columns and collation.in_memory(value)
            return row_for(value, program) if program else value

        batch = replace(batch, DeferredTensor, slot_for, objects=True)
        if isinstance(batch, Uncollated):
            # Images that the dataset has looked at must reach `collate_fn` on the others' device.
            batch = replace(batch, Tensor, joined, objects=True)
        # A miss must give the bits of a hit, which a GPU's decoder would not.
        graph = self.settings.uses_dali and not (self._graph_failed or self.store)
        plan = make_plan(tape.columns, in_stage=True, graph=graph)
        place = "stage, on the GPU" if dali.gpu_or_none(self.device) else "stage"
        report.lines.update(outline(plan, place))
        return pack(batch, plan, tape.steps, len(tape.results), self._renderer, report)

    def _fill_kept(self) -> None:
        """A dataset that keeps an image must not hold its file, or pay for it in every epoch."""
        cells, self._previous_cells = [reference() for reference in self._previous_cells], []
        kept = [cell for cell in cells if cell and (program := cell.own) and _is_kept(program)]
        fill(kept, self._renderer, Report())


def _is_kept(program: Program) -> bool:
    """A file that nobody has used yet is only waiting, as in a stream's shuffle buffer."""
    content = program.source.content
    return bool(program.op) or not isinstance(content, files.File) or content.was_used
