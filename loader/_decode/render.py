"""Carries programs out on the CPU, where their samples were loaded."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from headrace._decode.codecs.files import File, Info, Warn
from headrace._decode.codecs.windows import WindowDecoder
from headrace._decode.kernels import geometry, tensors
from headrace._decode.kernels.kernel import Op
from headrace._decode.kernels.schedule import reshaping, run, schedule
from headrace._decode.pixels import Box, image_of, pixels_of
from headrace._decode.program import Head, Program

# Enough to spread the cost of a call to DALI, and few enough to bound the windows' memory.
_PIXELS_A_THREAD = 2**22
# Images are finished in runs of about this size, which stay in the CPU's cache.
_RUN_BYTES = 2**20
# Up to this many pixels, cropping a whole batch costs less than a call for each image.
_SMALL_PIXELS = 64 * 64


class Partial(NamedTuple):
    """An image whose remaining operations can run on a batch."""

    pixels: Tensor
    ops: Sequence[Op]

    @property
    def kind(self) -> Hashable:
        """Images of one kind can share a batch."""
        return self.pixels.shape, self.pixels.dtype, reshaping(self.ops)


class Renderer:
    def __init__(self, uses_dali: bool, threads: int) -> None:
        self.windows = WindowDecoder(uses_dali, threads)
        self._threads = threads

    def start(self, programs: Sequence[Program], ends: Sequence[int], warn: Warn) -> list[Partial]:
        """Decode each image, and run its operations up to its entry in `ends`."""
        partials = {}
        for row, pixels, done in self._windows(programs, ends, warn):
            ops, end = programs[row].ops, ends[row]
            partials[row] = Partial(run_alone(pixels, ops[done:end]), ops[max(done, end) :])
        return [partials[row] for row in range(len(programs))]

    def stack(self, columns: Sequence[tuple[Sequence[Program], Tensor]], warn: Warn) -> None:
        """Make each column's images in its batch. Views in different columns share a decode."""
        programs = [program for column, _ in columns for program in column]
        ends = [end_of_lone_ops(program, on_cpu=True) for program in programs]
        partials = iter(self.start(programs, ends, warn))
        for _, batch in columns:
            for out in batch.split(max(1, _RUN_BYTES // batch[0].nbytes)):
                part = list(itertools.islice(partials, len(out)))
                if len({each.kind for each in part}) == 1:
                    _finish(part, out)
                else:
                    for row, each in enumerate(part):
                        _finish([each], out[row : row + 1])

    def separately(self, programs: Sequence[Program], warn: Warn) -> list[Tensor]:
        """Each image in memory of its own. One that ends as a PIL image keeps its layout."""
        partials = self.start(programs, [len(each.ops) for each in programs], warn)
        return [
            pixels if each.pil else _own(pixels, each.ops)
            for each, (pixels, _) in zip(programs, partials, strict=True)
        ]

    def vouch(self, file: File, warn: Warn) -> Info | None:
        """Without a cache there is no gain in putting off a file that DALI does not decode."""
        return None

    def close(self) -> None:
        self.windows.close()

    def _windows(
        self, programs: Sequence[Program], ends: Sequence[int], warn: Warn
    ) -> Iterator[tuple[int, Tensor, int]]:
        """Each image's row, its pixels after its leading crops, and the number of those crops."""
        views: dict[File, list[tuple[int, Box, int]]] = {}
        for row, program in enumerate(programs):
            source, (box, done) = program.source, leading_crops(program, ends[row])
            if isinstance(source, File):
                views.setdefault(source, []).append((row, box, done))
            elif isinstance(source, Image.Image):
                top, left, height, width = box
                image = source.crop((left, top, left + width, top + height)) if done else source
                yield row, pixels_of(image), done
            else:
                yield row, source, 0
        jobs = [(file, _union([box for _, box, _ in each])) for file, each in views.items()]
        for part in self._parts(jobs):
            for (file, window), pixels in zip(part, self.windows.decode(part, warn), strict=True):
                for row, (top, left, height, width), done in views[file]:
                    top, left = top - window[0], left - window[1]
                    channels = programs[row].source_channels
                    yield row, pixels[:channels, top : top + height, left : left + width], done

    def _parts(self, jobs: list[tuple[File, Box]]) -> Iterator[list[tuple[File, Box]]]:
        first, pixels = 0, 0
        for end, (_, (_, _, height, width)) in enumerate(jobs, 1):
            pixels += height * width
            if end == len(jobs) or (
                pixels >= _PIXELS_A_THREAD * self._threads and end - first >= self._threads
            ):
                yield jobs[first:end]
                first, pixels = end, 0


def end_of_lone_ops(program: Program, on_cpu: bool) -> int:
    """How many of an image's operations run on it alone, before it can join a batch."""
    height, width = program.source_size
    is_small = height * width <= _SMALL_PIXELS and not isinstance(program.source, File)
    for end in range(len(program.ops), 0, -1):
        kernel = program.ops[end - 1].kernel
        if kernel.alone or (kernel.resizes and not is_small) or (kernel.pillow and on_cpu):
            return end
    return 0


def run_alone(pixels: Tensor, ops: Sequence[Op]) -> Tensor:
    """Never changes `pixels`."""
    value: Tensor | Image.Image = pixels
    for by_pillow, group in itertools.groupby(ops, lambda op: op.kernel.pillow is not None):
        if not by_pillow:  # In one run, each kernel can work in place on the one before's result.
            value = run(stacked([_as_tensor(value)]), schedule([list(group)]))[0]
            continue
        value = image_of(value) if isinstance(value, Tensor) else value
        for kernel, own, shared in group:
            assert kernel.pillow is not None
            value = kernel.pillow(value, *own, *shared)
    return _as_tensor(value)


def stacked(images: Sequence[Tensor]) -> Tensor:
    """Keeps interleaved pixels interleaved. Torch picks its fast resize by the strides."""
    interleaved = images[0].shape[0] > 1 and images[0].stride(0) == 1
    if interleaved:
        images = [image.permute(1, 2, 0) for image in images]
    batch = images[0][None] if len(images) == 1 else torch.stack(tuple(images))
    return batch.permute(0, 3, 1, 2) if interleaved else batch


def _finish(partials: Sequence[Partial], out: Tensor) -> None:
    images = stacked([each.pixels for each in partials])
    run(images, schedule([each.ops for each in partials]), out=out)


def _own(pixels: Tensor, ops: Sequence[Op]) -> Tensor:
    """A cast has made new memory already, unless a later crop has left only a part of it."""
    is_whole = pixels.is_contiguous() and pixels.nbytes == pixels.untyped_storage().nbytes()
    if is_whole and any(op.kernel is tensors.cast for op in ops):
        return pixels
    return pixels.clone(memory_format=torch.contiguous_format)


def _as_tensor(value: Tensor | Image.Image) -> Tensor:
    return value if isinstance(value, Tensor) else pixels_of(value)


def leading_crops(program: Program, end: int, after: Head | None = None) -> tuple[Box, int]:
    """The only part that is needed of the source, or of the head, and where those crops end."""
    done, size = (after.length, after.shape[1:]) if after else (0, program.source_size)
    top, left, (height, width) = 0, 0, size
    while done < end and (op := program.ops[done]).kernel is geometry.crop:
        down, across, height, width = map(int, (*op.own, *op.shared))  # type: ignore[arg-type]
        top, left, done = top + down, left + across, done + 1
    return (top, left, height, width), done


def _union(boxes: list[Box]) -> Box:
    if len(boxes) == 1:
        return boxes[0]
    top, left = min(box[0] for box in boxes), min(box[1] for box in boxes)
    bottom, right = max(box[0] + box[2] for box in boxes), max(box[1] + box[3] for box in boxes)
    return top, left, bottom - top, right - left
