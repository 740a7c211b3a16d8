"""The stage's half of decoding images: one DALI graph, one copy, and kernels on whole batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision import tv_tensors

from headrace._core.decoder import Upload
from headrace._core.messages import Result, Route
from headrace._decode.codecs import dali, files
from headrace._decode.codecs.files import File
from headrace._decode.codecs.stage_graph import FILTERS, Layout
from headrace._decode.codecs.windows import refusal_warnings, with_pillow
from headrace._decode.kernels import resize
from headrace._decode.kernels.schedule import run
from headrace._decode.packing import Column, Encoded, Packed, Slot
from headrace._decode.render import stacked
from headrace.collate._walk import replace

# How many images of a graph's first batch are also made on the CPU.
_CHECKED_IMAGES = 4
# The mean distance, in levels, past which that is more than rounding. DALI allows its decoder 1.
_MOST_DISTANCE = 2.0


class GraphFailed(RuntimeError):
    """The graph cannot be trusted on this machine."""


class ImageStage:
    """Implements `BatchDecoder`.

    Args:
        give_up: Tells the workers to decode from now on. Without it, a failed graph is an error.
    """

    def __init__(
        self,
        gpu: torch.device | None,
        upload: Upload,
        threads: int | None,
        hw_decoder_load: float,
        give_up: Callable[[], None] | None,
    ) -> None:
        self._gpu, self._upload, self._threads = gpu, upload, threads
        self._hw_decoder_load = hw_decoder_load
        self._give_up = give_up
        self._graphs: dict[Layout, dali.Graph] = {}
        self._checked: set[Layout] = set()
        self._failure: str | None = None
        self._in_use: dali.Output | None = None

    def start(self, result: Result) -> Callable[[], Result]:
        packed: Packed = result.batch
        decode = self._start_graph(packed.encoded) if packed.encoded else None

        def finish() -> Result:
            flat, problems = decode() if decode else (None, [])
            batch = self._assemble(packed, flat)
            if not problems:
                return result._replace(batch=batch)
            routes = [(_by_pillow(route), images) for route, images in result.routes]
            return result._replace(batch=batch, routes=routes, notices=(*result.notices, *problems))

        return finish

    def release(self) -> None:
        self._in_use = None

    def close(self) -> None:
        for graph in self._graphs.values():
            graph.close()

    def _start_graph(self, encoded: Encoded) -> Callable[[], tuple[Tensor, list[str]]]:
        """The function gives the images' bytes in a row, and why Pillow made them if it did."""
        data = encoded.files.numpy()
        jpegs = [data[start:end] for start, end in itertools.pairwise(encoded.offsets.tolist())]
        shares_files = len(jpegs) < len(encoded.file_of)
        layout = Layout(encoded.geometry.sizes.shape[1], shares_files, self._hw_decoder_load)
        if layout not in self._graphs:
            self._graphs[layout] = dali.Graph(layout.define, self._gpu, self._threads)
        collect = None
        if self._failure is None:
            collect = self._graphs[layout].start(
                layout.inputs(jpegs, encoded.file_of, encoded.geometry)
            )

        def finish() -> tuple[Tensor, list[str]]:
            problems = []
            if collect is not None and self._failure is None:
                try:
                    return self._checked_copy(collect()["images"], layout, encoded, jpegs), []
                except GraphFailed as error:
                    self._failure = str(error)
                except dali.ERRORS as error:
                    problems = self._after_refusal(layout, encoded, jpegs, error)
            if self._failure is not None:
                problems = [self._after_failure(self._failure)]
            images = [_with_pillow(encoded, jpegs, row) for row in range(len(encoded.file_of))]
            return self._upload(torch.cat(images)), problems

        return finish

    def _checked_copy(
        self, output: dali.Output, layout: Layout, encoded: Encoded, jpegs: list[NDArray[np.uint8]]
    ) -> Tensor:
        ends = np.cumsum(3 * encoded.geometry.windows[:, -1, 2:].prod(1, dtype=np.int64))
        self._in_use = output
        flat = output.flat(int(ends[-1]), torch.uint8, self._gpu)
        if layout not in self._checked:
            for row in set(np.linspace(0, len(ends) - 1, _CHECKED_IMAGES, dtype=int).tolist()):
                expected = _with_pillow(encoded, jpegs, row)
                made = flat[ends[row] - len(expected) : ends[row]].cpu()
                if (distance := (made.float() - expected).abs().mean()) > _MOST_DISTANCE:
                    name = encoded.names[encoded.file_of[row]]
                    raise GraphFailed(f"its pixels for {name} are {distance:.1f}/255 from Pillow's")
            self._checked.add(layout)
        return flat

    def _after_refusal(
        self, layout: Layout, encoded: Encoded, jpegs: list[NDArray[np.uint8]], error: Exception
    ) -> list[str]:
        _, rows = np.unique(encoded.file_of, return_index=True)
        alone = np.zeros(1, np.int32)
        errors = self._graphs[layout].refusals(
            layout.inputs([jpeg], alone, encoded.geometry.rows(slice(row, row + 1)))
            for jpeg, row in zip(jpegs, rows.tolist(), strict=True)
        )
        if all(errors) and layout not in self._checked:
            self._failure = dali.cause(error)
        return refusal_warnings(encoded.names, errors, error)

    def _after_failure(self, cause: str) -> str:
        text = f"DALI failed on {self._gpu or 'the CPU'}: {cause}. Run `python -m headrace check`."
        if self._give_up is None:
            raise RuntimeError(f'{text} With backend="auto", the workers would decode instead.')
        self._give_up()
        return f"{text} The workers decode instead, which is slower."

    def _assemble(self, packed: Packed, flat: Tensor | None) -> Any:
        sizes = [
            3 * g.from_graph * g.shape[1] * g.shape[2] for c in packed.columns for g in c.groups
        ]
        parts = iter(() if flat is None else flat.split(sizes))
        columns = [self._column(column, parts) for column in packed.columns]

        def filled(slot: Slot) -> Tensor:
            images = columns[slot.column] if slot.row is None else columns[slot.column][slot.row]
            return images.as_subclass(tv_tensors.Image) if slot.tv_image else images

        return replace(packed.rest, Slot, filled, objects=True)

    def _column(self, column: Column, parts: Iterator[Tensor]) -> Tensor:
        finished = []
        for (channels, height, width), from_graph, pixels, calls in column.groups:
            part = next(parts, None)
            sources = [] if pixels is None else [self._upload(pixels)]
            if part is not None and from_graph:
                sources.insert(0, part.view(from_graph, height, width, 3)[..., :channels])
            finished.append(run(_joined(sources).permute(0, 3, 1, 2), calls, self._upload))
        images = _joined(finished)
        if column.order is not None:
            images = images.index_select(0, self._upload(torch.from_numpy(column.order)))
        return images.contiguous()


def _joined(batches: Sequence[Tensor]) -> Tensor:
    return batches[0] if len(batches) == 1 else torch.cat(tuple(batches))


def _with_pillow(encoded: Encoded, jpegs: list[NDArray[np.uint8]], row: int) -> Tensor:
    """The bytes that the graph should give for one image."""
    number = encoded.file_of[row]
    windows, sizes, filters, height_first = (part[row].tolist() for part in encoded.geometry)
    jpeg = File(jpegs[number].tobytes(), 0, 0, files.Name(encoded.names[number]))
    pixels = with_pillow(jpeg, windows[0])
    for size, chosen, first, window in zip(sizes, filters, height_first, windows[1:], strict=True):
        top, left, height, width = window
        resized = resize.resize.run(stacked([pixels]), tuple(size), list(FILTERS)[chosen], first)
        pixels = resized[0, :, top : top + height, left : left + width]
    return pixels.permute(1, 2, 0).flatten()


def _by_pillow(route: Route) -> Route:
    if not route[0].startswith("decode: stage"):
        return route
    return ("decode: stage, with Pillow on the CPU, because DALI failed", *route[1:])
