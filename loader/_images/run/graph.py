"""The stage's one DALI graph: it decodes a batch of JPEGs, and takes and resizes their windows.

At an image's edge DALI repeats the last pixel, where Pillow leaves the missing ones out. So a
window gets a margin of zeros, and the result is divided by the share of the filter that lay inside.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from headrace._images.codecs import dali
from headrace._images.codecs.files import blank_jpeg
from headrace._images.codecs.windows import LEAST_WIDTH, decode_windows
from headrace._images.plan import GRAPH_FILTERS, Read

# DALI's names for `GRAPH_FILTERS`.
_FILTERS = "LINEAR", "CUBIC", "LANCZOS3"
# With a shorter side, a single pass may round too many of the pixels otherwise than Pillow's two.
_LEAST_LEAN_SIDE = 32
_NO_GAIN = np.ones((1, 1, 1), np.float32)

Numbers = NDArray[np.int32]


class Geometry(NamedTuple):
    """What the graph does to N images: it takes a window, and then resizes it in P passes."""

    windows: Numbers  # (N, 4): top, left, height, width
    widths: Numbers  # (N,): those of the files
    sizes: Numbers  # (N, P, 2)
    kept: Numbers  # (N, P, 4): the part of each result that is made
    filters: Numbers  # (N, P): positions in `GRAPH_FILTERS`
    # (N,): whether an image has one bilinear pass, whose edges are left to `mend_edges`.
    is_lean: Numbers

    @classmethod
    def of(cls, reads: Sequence[Read]) -> "Geometry":
        lean = [_is_lean(read) for read in reads]
        passes = [_passes(read, each) for read, each in zip(reads, lean, strict=True)]
        count = max(map(len, passes))
        for read, own in zip(reads, passes, strict=True):
            # An image with fewer passes than the others is resized to the size that it has.
            size = own[-1][4:6] if own else read.window[2:]
            own += [(*size, 0, 0, *size, 0)] * (count - len(own))
        table = np.array(passes, np.int32).reshape(len(reads), count, 7)
        firsts = np.array([(*read.window, read.file.width) for read in reads], np.int32)
        parts = table[..., :2], table[..., 2:6], table[..., 6], np.array(lean, np.int32)
        return cls(firsts[:, :4], firsts[:, 4], *parts)

    def rows(self, rows: slice) -> "Geometry":
        return Geometry(*(part[rows] for part in self))


def _is_lean(read: Read) -> bool:
    if len(read.resizes) != 1 or read.is_delicate:
        return False
    return read.resizes[0].mode == "bilinear" and min(read.resizes[0].kept[2:]) >= _LEAST_LEAN_SIDE


def _passes(read: Read, is_lean: bool) -> list[tuple[int, ...]]:
    """Pillow resizes one axis at a time, and rounds and clips to bytes in between."""
    passes: list[tuple[int, ...]] = []
    height, width = read.window[2:]
    for size, mode, height_first, (top, left, new_height, new_width) in read.resizes:
        chosen = GRAPH_FILTERS.index(mode)
        if is_lean:
            passes.append((*size, top, left, new_height, new_width, chosen))
        elif height_first:
            passes.append((size[0], width, top, 0, new_height, width, chosen))
            passes.append((new_height, size[1], 0, left, new_height, new_width, chosen))
        else:
            passes.append((height, size[1], 0, left, height, new_width, chosen))
            passes.append((size[0], new_width, top, 0, new_height, new_width, chosen))
        height, width = new_height, new_width
    return passes


def _margin(old: Any, new: Any, chosen: Any) -> Numbers:
    """A bilinear filter that enlarges needs none. The arguments may be arrays."""
    reach = np.ceil((chosen + 1) * np.maximum(1, old / new)) + 1  # The radii are 1, 2 and 3.
    return np.where((old == new) | ((old < new) & (chosen == 0)), 0, reach).astype(np.int32)


@lru_cache(maxsize=4096)
def _gains(old: int, new: int, chosen: int) -> NDArray[np.float32]:
    """What makes up for the margin at each place. Pillow's own filter tells."""
    margin = int(_margin(old, new, chosen))
    ones = Image.fromarray(np.pad(np.ones(old, np.float32), margin)[None])
    resample = Image.Resampling[GRAPH_FILTERS[chosen].upper()]
    shares = np.array(ones.resize((new, 1), resample, (margin, 0, margin + old, 1)), np.float32)
    return np.reciprocal(shares.ravel())


def edge_gains(read: Read) -> tuple[float, ...]:
    """For `mend_edges`: those of the first and last row, and of the first and last column."""
    if not _is_lean(read):
        return 1, 1, 1, 1
    size, _, _, (top, left, height, width) = read.resizes[0]
    down, across = _gains(read.window[2], size[0], 0), _gains(read.window[3], size[1], 0)
    return down[top], down[top + height - 1], across[left], across[left + width - 1]


def mend_edges(images: Tensor, gains: Tensor) -> None:
    """Of (N, H, W, C) images. A bilinear filter reaches the margin only from the outer pixels."""
    for lines, own in (images, gains[:, :2]), (images.transpose(1, 2), gains[:, 2:]):
        edges = lines[:, :: lines.shape[1] - 1]
        edges.copy_((edges * own[..., None, None]).add_(0.5).clamp_(max=255).to(torch.uint8))


class Layout(NamedTuple):
    """What tells one build of the graph from another."""

    passes: int
    on_gpu: bool
    hw_decoder_load: float

    def define(self, gpu: bool) -> dict[str, Any]:
        fn, types = dali.library().fn, dali.library().types

        def given(name: str) -> Any:
            return fn.external_source(name=name)

        def with_margin(images: Any, number: int) -> Any:
            """One slice, which also lets several images come from one decoded file."""
            names = "in_ids", "in_anchors", "shapes", "out_anchors", "output_size"
            return fn.multi_paste(images, **{name: given(f"{name} {number}") for name in names})

        jpeg = fn.external_source(name="jpeg", no_copy=True)
        if gpu:  # Older releases of nvJPEG cannot decode a region with libjpeg's upsampling.
            images = fn.decoders.image(
                jpeg,
                device="mixed",
                adjust_orientation=False,  # as Pillow
                jpeg_fancy_upsampling=True,  # as libjpeg
                affine=False,  # The workers need those cores too.
                hw_decoder_load=self.hw_decoder_load,
                # Without these, a larger image makes the decoder reallocate in mid-run.
                preallocate_width_hint=5980,
                preallocate_height_hint=6430,
                device_memory_padding=64 * 2**20,
                host_memory_padding=32 * 2**20,
            )
        else:
            images = decode_windows(jpeg)
        images = with_margin(images, 0)
        for number in range(self.passes):
            images = with_margin(images, number) if number else images
            place = {name: given(f"{name} {number}") for name in ("size", "roi_start", "roi_end")}
            if self.passes == 1:
                return {"images": fn.resize(images, **place)}
            # NumPy has no type for the enum, and the operator takes no other.
            kind = fn.reinterpret(given(f"filter {number}"), dtype=types.DALIDataType.INTERP_TYPE)
            images = fn.resize(images, **place, interp_type=kind, dtype=types.FLOAT)
            gains = given(f"gains {number}")
            images = fn.cast(images * (gains.gpu() if gpu else gains), dtype=types.UINT8)
        return {"images": images}

    def inputs(
        self, files: Sequence[NDArray[np.uint8]], file_of: Numbers, geometry: Geometry
    ) -> dali.Inputs:
        """`file_of` says which of `files` each image comes from."""
        inputs: dict[str, Any] = {}
        rows = np.arange(len(file_of), dtype=np.int32)
        corner, old = geometry.windows[:, :2], geometry.windows[:, 2:]
        if self.on_gpu:
            # Every input needs an entry for each image, so the spare places get a tiny file.
            spare = [np.frombuffer(blank_jpeg(16), np.uint8)] * (len(file_of) - len(files))
            inputs["jpeg"], source = [*files, *spare], file_of
        else:
            anchor, shape, narrow = corner.copy(), old.copy(), old[:, 1] < LEAST_WIDTH
            anchor[narrow, 1], shape[narrow, 1] = 0, geometry.widths[narrow]
            inputs.update(jpeg=[files[n] for n in file_of.tolist()], anchor=anchor, shape=shape)
            source, corner = rows, corner - anchor
        for number in range(max(1, self.passes)):
            margin, step = _resize_inputs(old, geometry, number) if self.passes else (0 * old, {})
            slices = {"in_ids": source, "in_anchors": corner, "shapes": old, "out_anchors": margin}
            step |= {name: each[:, None].astype(np.int32) for name, each in slices.items()}
            step["output_size"] = old + 2 * margin
            inputs |= {f"{name} {number}": value for name, value in step.items()}
            if self.passes:
                source, corner, old = rows, 0 * corner, geometry.kept[:, number, 2:]
        return inputs


def _resize_inputs(old: Numbers, geometry: Geometry, number: int) -> tuple[Numbers, dict[str, Any]]:
    """The margins that one pass needs, and its other inputs."""
    new, kept, chosen = (part[:, number] for part in geometry[2:5])
    margin = _margin(old, new, chosen[:, None])
    start = margin + kept[:, :2] * old / new
    place = {"size": kept[:, 2:], "roi_start": start, "roi_end": start + kept[:, 2:] * old / new}
    step: dict[str, Any] = {name: each.astype(np.float32) for name, each in place.items()}
    if geometry.sizes.shape[1] > 1:
        kinds = [getattr(dali.library().types, f"INTERP_{name}").value for name in _FILTERS]
        step["filter"] = np.array(kinds, np.int32)[chosen]
        columns = old, new, kept, chosen, geometry.is_lean
        step["gains"] = [*map(_pass_gains, *(column.tolist() for column in columns))]
    return margin, step


def _pass_gains(
    old: list[int], new: list[int], kept: list[int], chosen: int, is_lean: bool
) -> NDArray[np.float32]:
    """Shaped to broadcast along the one axis that the pass resizes."""
    if is_lean or old == new:
        return _NO_GAIN
    if old[0] != new[0]:
        return _gains(old[0], new[0], chosen)[kept[0] : kept[0] + kept[2], None, None].copy()
    return _gains(old[1], new[1], chosen)[None, kept[1] : kept[1] + kept[3], None].copy()
