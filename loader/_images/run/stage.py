"""Runs a plan in the device stage: one DALI graph, one upload, and kernels on whole groups."""

import io
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from headrace._core.decoder import Keep, Send
from headrace._core.messages import Result
from headrace._images.codecs import dali
from headrace._images.codecs.windows import refusal_warnings
from headrace._images.pixels import Array, as_array, as_image, cropped
from headrace._images.plan import GRAPH_FILTERS
from headrace._images.run.calls import run_calls
from headrace._images.run.graph import Layout, mend_edges
from headrace._images.run.packing import Encoded, FromGraph, Packed, Span
from headrace._images.run.tape import filled, replay
from headrace.collate._walk import replace

# How many images of a graph's first batch are also made on the CPU.
_CHECKED_IMAGES = 4
# The mean distance, in levels, past which that is more than rounding. DALI allows its decoder 1.
_MOST_DISTANCE = 2.0

Jpegs = list[NDArray[np.uint8]]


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
        upload: Send,
        keep: Keep,
        threads: int | None,
        hw_decoder_load: float,
        give_up: Callable[[], None] | None,
    ) -> None:
        self._gpu, self._upload, self._keep = gpu, upload, keep
        self._threads, self._hw_decoder_load = threads, hw_decoder_load
        self._give_up = give_up
        self._graphs: dict[Layout, dali.Graph] = {}
        self._checked: set[Layout] = set()
        self._failure: str | None = None

    def start(self, result: Result) -> Callable[[], Result]:
        packed: Packed = result.batch
        decode = self._start_graph(packed) if packed.encoded else None

        def finish() -> Result:
            parameters = self._upload(packed.parameters)
            decoded, problems = decode(parameters) if decode else ([], [])
            batch = _assemble(packed, parameters, decoded)
            if not problems:
                return result._replace(batch=batch)
            lines = [
                ((rank, text.replace("DALI", "Pillow, because DALI failed")), images)
                for (rank, text), images in result.lines
            ]
            return result._replace(batch=batch, lines=lines, notices=(*result.notices, *problems))

        return finish

    def close(self) -> None:
        for graph in self._graphs.values():
            graph.close()

    def _start_graph(self, packed: Packed) -> Callable[[Tensor], tuple[list[Tensor], list[str]]]:
        """The function gives each group's (N, H, W, 3) images, and why Pillow made them if so."""
        encoded = packed.encoded
        assert encoded is not None
        data = encoded.files.numpy()
        jpegs = [data[start:end] for start, end in itertools.pairwise(encoded.offsets.tolist())]
        groups = [g for each in packed.plan for g in each.groups if isinstance(g.pixels, FromGraph)]
        shapes = [(*group.rows.shape, *group.shape[1:], 3) for group in groups]
        sizes = [int(np.prod(shape)) for shape in shapes]
        layout = Layout(encoded.geometry.sizes.shape[1], bool(self._gpu), self._hw_decoder_load)
        if layout not in self._graphs:
            self._graphs[layout] = dali.Graph(layout.define, self._gpu, self._threads)
        collect = None
        if self._failure is None:
            inputs = layout.inputs(jpegs, encoded.file_of, encoded.geometry)
            collect = self._graphs[layout].start(inputs)

        def split(flat: Tensor) -> list[Tensor]:
            return [*map(Tensor.view, flat.split(sizes), shapes)]

        def by_graph(output: dali.Output, parameters: Tensor) -> list[Tensor]:
            self._keep(output)
            decoded = split(output.flat(sum(sizes), torch.uint8, self._gpu))
            for images, group in zip(decoded, groups, strict=True):
                if gains := group.pixels.edge_gains:
                    mend_edges(images, gains.within(parameters))
            if layout not in self._checked:
                _check([image for images in decoded for image in images], encoded, jpegs)
                self._checked.add(layout)
            return decoded

        def finish(parameters: Tensor) -> tuple[list[Tensor], list[str]]:
            problems = []
            if collect is not None and self._failure is None:
                try:
                    return by_graph(collect()["images"], parameters), []
                except GraphFailed as error:
                    self._failure = str(error)
                except dali.ERRORS as error:
                    problems = self._after_refusal(layout, encoded, jpegs, error)
            if self._failure is not None:
                problems = [self._after_failure(self._failure)]
            rows = range(len(encoded.file_of))
            flat = np.concatenate([_with_pillow(encoded, jpegs, row).ravel() for row in rows])
            return split(self._upload(torch.from_numpy(flat))), problems

        return finish

    def _after_refusal(
        self, layout: Layout, encoded: Encoded, jpegs: Jpegs, error: Exception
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


def _assemble(packed: Packed, parameters: Tensor, decoded: list[Tensor]) -> object:
    def tensor(span: Span) -> Tensor:
        return span.within(parameters)

    from_graph, columns = iter(decoded), []
    for shape, dtype, groups in packed.plan:
        columns.append(out := torch.empty(shape, dtype=dtype, device=parameters.device))
        for rows, (channels, _, _), pixels, calls in groups:
            images = next(from_graph) if isinstance(pixels, FromGraph) else tensor(pixels)
            images = images[..., :channels].permute(0, 3, 1, 2)
            if len(groups) == 1:
                run_calls(images, calls, tensor, out)
            else:
                out.index_copy_(0, tensor(rows), run_calls(images, calls, tensor))
    results: list[Any] = [None] * packed.first_step
    replay(replace(packed.steps, Span, tensor), columns, results)
    return filled(packed.rest, results)


def _check(images: list[Tensor], encoded: Encoded, jpegs: Jpegs) -> None:
    for row in set(np.linspace(0, len(images) - 1, _CHECKED_IMAGES, dtype=int).tolist()):
        expected = torch.from_numpy(_with_pillow(encoded, jpegs, row))
        if (distance := (images[row].cpu().float() - expected).abs().mean()) > _MOST_DISTANCE:
            name = encoded.names[encoded.file_of[row]]
            raise GraphFailed(f"its pixels for {name} are {distance:.1f}/255 from Pillow's")


def _with_pillow(encoded: Encoded, jpegs: Jpegs, row: int) -> Array:
    """What the graph should give for one image."""
    window, _, sizes, kept, filters, _ = (part[row].tolist() for part in encoded.geometry)
    image = Image.open(io.BytesIO(jpegs[encoded.file_of[row]].tobytes())).convert("RGB")
    image = as_image(cropped(image, window))
    for size, box, chosen in zip(sizes, kept, filters, strict=True):
        resized = image.resize(size[::-1], Image.Resampling[GRAPH_FILTERS[chosen].upper()])
        image = as_image(cropped(resized, box))
    return as_array(image)
