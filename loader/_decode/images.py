"""The `Decoder` for images: it finds what a batch's samples have put off, and has it made."""

import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from headrace._core import torch_private
from headrace._core.context import BatchContext
from headrace._core.decoder import BatchDecoder, DecodePlan, Upload
from headrace._core.messages import Result, Route, Uncollated, add_note, show
from headrace._core.seeds import seeded
from headrace._decode import deferred_tensor, lazy_image, routes
from headrace._decode.cache.renderer import CachedRenderer
from headrace._decode.cache.store import Store
from headrace._decode.codecs import dali, files
from headrace._decode.codecs.files import Warn
from headrace._decode.deferred_tensor import DeferredTensor, made, unwrapped
from headrace._decode.lazy_image import LazyImage
from headrace._decode.packing import Packed, Slot, pack
from headrace._decode.program import Program, program_of
from headrace._decode.recording import Recorder, Recording
from headrace._decode.render import Renderer
from headrace._decode.stage import ImageStage
from headrace._decode.transforms.run import pending_in
from headrace.collate._memory import empty
from headrace.collate._walk import replace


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

    def needs_stage(self, device: torch.device | None) -> bool:
        return self.insists or dali.gpu_or_none(device) is not None


@dataclass(eq=False)
class ImageBatches(Recorder):
    """Implements `Decoder`."""

    plan: DecodePlan
    settings: ImageSettings
    collate_fn: Callable[[Any], Any]
    batched: bool
    # DALI's threads where samples are loaded, unless the settings say.
    threads: int
    store: Store | None
    # Set by the stage when its graph has failed. It is in shared memory, so every worker sees it.
    _graph_failed: Tensor | None = field(default=None, init=False)
    # What the previous batch put off and did not deliver.
    _left_over: list[weakref.ref[object]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        codec = self.settings.uses_dali, self.settings.threads or self.threads
        self.renderer = CachedRenderer(*codec, self.store) if self.store else Renderer(*codec)
        self.caches = self.store is not None
        self.max_pixels = self.settings.max_pixels
        if self.plan.in_stage and not self.settings.insists:
            self._graph_failed = torch.zeros((), dtype=torch.bool, device="cpu").share_memory_()

    def source_for(self, dataset: Any) -> Any:
        return dataset

    def prepare(self, sample: Any) -> Any:
        return sample

    def collate(self, batch: BatchContext, samples: list[Any]) -> Result:
        recording = self._recording(batch)
        result = self.make(batch, samples)
        # What is still alive a whole batch later has been kept, and is not just a stale variable.
        self._fill_kept(recording.notices.append)
        self._left_over = list(recording.waiting.values())
        return result

    def make(self, batch: BatchContext, samples: list[Any]) -> Result:
        """The batch, or what the stage needs to make it."""
        recording = self._recording(batch)
        size = len(samples) if type(samples) is list else len(batch.indices)
        try:
            made = (self._pack if self.plan.in_stage else self._render)(samples, batch, recording)
        except Exception as error:
            add_note(error, f"While collating samples {show(list(batch.indices[:size]))}.")
            raise
        return Result(made, size, routes=list(recording.routes.items()), notices=recording.notices)

    def routes_of(self, batch: BatchContext, samples: list[Any]) -> Mapping[Route, int]:
        """The routes that the samples' images take, without making their batch."""
        recording = self._recording(batch)
        if self.plan.in_stage:
            self._pack_rows(samples, [], recording)
        else:
            _count([*filter(None, map(program_of, pending_in(samples)))], recording)
        return recording.routes

    def close(self) -> None:
        self._fill_kept(lambda notice: None)
        self.renderer.close()

    def open_stage(self, device: torch.device | None, upload: Upload) -> BatchDecoder:
        flag, settings = self._graph_failed, self.settings
        give_up = None if flag is None else lambda: flag.numpy().fill(True)
        return ImageStage(
            dali.gpu_or_none(device), upload, settings.threads, settings.hw_decoder_load, give_up
        )

    def is_outdated(self) -> bool:
        return False

    def describe(self, taken: Mapping[Route, int]) -> list[str]:
        return routes.describe(taken) if taken else ["no image has been decoded yet"]

    def _recording(self, batch: BatchContext) -> Recording:
        recording = Recording.of(batch)
        assert recording is not None
        return recording

    def _render(self, samples: list[Any], batch: BatchContext, recording: Recording) -> Any:
        """The batch, with its pixels made here."""
        columns: list[tuple[list[Program], Tensor]] = []

        def column(programs: list[Program]) -> Tensor:
            images = empty((len(programs), *programs[0].shape), programs[0].dtype)
            columns.append((programs, images))
            return images

        if self.collate_fn is default_collate and self.batched:
            collated = _collate(samples, column)
            self.renderer.stack(columns, recording.notices.append)
            _count([program for programs, _ in columns for program in programs], recording)
            _count(self._fill(pending_in(collated), recording.notices.append), recording)
            return unwrapped(collated)
        _count(self._fill(pending_in(samples), recording.notices.append), recording)
        samples = unwrapped(samples)
        if self.plan.collates_late:
            return Uncollated(samples, batch.collate_key)
        with seeded(batch.collate_key):
            return self.collate_fn(samples if self.batched else samples[0])

    def _pack(self, samples: list[Any], batch: BatchContext, recording: Recording) -> Any:
        """The batch's other fields, and what the stage needs to make its images."""
        columns: list[list[Program]] = []

        def column(programs: list[Program]) -> Slot:
            columns.append(programs)
            return Slot(len(columns) - 1)

        # A PIL image cannot live on a GPU.
        images = [value for value in pending_in(samples) if isinstance(value, LazyImage)]
        _count(self._fill(images, recording.notices.append), recording)
        rest: Any
        if self.plan.collates_late:
            rest = Uncollated(samples, batch.collate_key)
        else:
            rest = _collate(samples, column) if self.batched else self.collate_fn(samples[0])
        return self._pack_rows(rest, columns, recording)

    def _pack_rows(self, rest: Any, columns: list[list[Program]], recording: Recording) -> Packed:
        """The tensors in `rest` that have not been collated join further columns, by shape."""
        numbers: dict[Hashable, int] = {}

        def row(tensor: Tensor) -> Any:
            if (program := program_of(tensor) or Program.of_pixels(tensor)) is None:
                return made(tensor)
            number = numbers.setdefault((program.shape, program.dtype), len(columns))
            if number == len(columns):
                columns.append([])
            columns[number].append(program)
            return Slot(number, len(columns[number]) - 1, program.form == "tv_image")

        def join(tensor: Tensor) -> Any:
            return row(tensor) if (tuple(tensor.shape), tensor.dtype) in numbers else tensor

        rest = replace(rest, DeferredTensor, row, objects=True)
        if isinstance(rest, Uncollated):
            # Images that the dataset has looked at must reach `collate_fn` on the others' device.
            rest = replace(rest, Tensor, join, objects=True)
        recording.has_helped |= bool(columns)
        place = "stage, on the GPU" if dali.gpu_or_none(self.plan.device) else "stage"
        # A miss must give the bits of a hit, which a GPU's decoder would not.
        graph = self.settings.uses_dali and not (self._graph_failed or self.caches)
        return pack(rest, columns, recording, place, graph)

    def _fill_kept(self, warn: Warn) -> None:
        # A weak reference would stop a tensor from turning into an ordinary one.
        kept, self._left_over = [reference() for reference in self._left_over], []
        self._fill(kept, warn)

    def _fill(self, values: Sequence[object], warn: Warn) -> list[Program]:
        """Give pixels to those that have none yet, and return their programs."""
        waiting = {
            id(value): (value, program) for value in values if (program := program_of(value))
        }
        programs = [program for _, program in waiting.values()]
        rendered = self.renderer.separately(programs, warn) if programs else []
        for (value, _), pixels in zip(waiting.values(), rendered, strict=True):
            if isinstance(value, Tensor):
                deferred_tensor.fill(value, pixels)
            elif isinstance(value, Image.Image):
                lazy_image.fill(value, pixels)
        for value in values:
            if isinstance(value, LazyImage) and "_file" in vars(value):
                value.getim()  # A file that is neither RGB nor grey has no program.
        return programs


def _collate(samples: list[Any], stack: Callable[[list[Program]], object]) -> Any:
    """`default_collate`, with each column of deferred tensors or programs given to `stack`."""
    stock = torch_private.collate_rules[Tensor]

    def column(values: Sequence[Any], **rules: Any) -> Any:
        if not any(isinstance(value, (Program, DeferredTensor)) for value in values):
            return stock(values, **rules)
        programs = [
            found for value in values if (found := program_of(value) or Program.of_pixels(value))
        ]
        if len(programs) < len(values) or len({(each.shape, each.dtype) for each in programs}) > 1:
            tensors = [DeferredTensor(each) if type(each) is Program else each for each in values]
            return stock(made(tensors), **rules)  # Torch converts these, or says what is wrong.
        return stack(programs)

    rules = {**torch_private.collate_rules, Tensor: column, Program: column}
    return torch_private.collate_by_rules(samples, collate_fn_map=rules)


def _count(programs: Sequence[Program], recording: Recording) -> None:
    for program in programs:
        recording.count(program)
    recording.has_helped |= bool(programs)
