"""A DALI graph of the user's own, fed through named inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from headrace._core.options import Device, available_device
from headrace._images import graph_batches
from headrace._images.codecs import dali
from headrace._images.codecs.inputs import as_array, check_inputs
from headrace._images.codecs.pool import PipelinePool


class GraphDecoder:
    """Runs `define(gpu: bool) -> {name: DataNode}`, whose inputs are `external_source(name=...)`.

    As a loader's `decode`, it is fed from the dict samples' keys of those names, and its outputs
    take their place.

    Args:
        define: Builds the graph: with mixed and GPU operators if `gpu`, else with CPU operators.
        device: Where the graph runs. By default, the loader's `device` or else the CPU.
    """

    def __init__(self, define: dali.Define, *, device: Device | None = None) -> None:
        self._define = define
        self._device = None if device is None else available_device(device)
        _, outputs = dali.make_pipeline(define, gpu=dali.gpu_or_none(self._device) is not None)
        self._inputs = dali.input_names(outputs)
        self._outputs = list(outputs)
        if not self._inputs:
            raise ValueError("the graph has no input: define must use fn.external_source(name=...)")
        self._graphs = PipelinePool(
            partial(dali.Graph, define, dali.gpu_or_none(self._device), None)
        )

    def run(self, **inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
        """One batch, now. Each input has an entry for each sample."""
        check_inputs(inputs, self._inputs)
        arrays = {name: [as_array(value) for value in values] for name, values in inputs.items()}
        gpu = dali.gpu_or_none(self._device)
        with self._graphs.one() as graph:
            outputs = graph.start(arrays)()
            columns = {name: output.tensors(gpu) for name, output in outputs.items()}
            if gpu is not None:  # DALI may reuse its memory once the copies are done.
                torch.cuda.current_stream(gpu).synchronize()
        for name, rows in columns.items():
            if len(shapes := {tuple(row.shape) for row in rows}) > 1:
                raise ValueError(
                    f"output {name!r} has samples of different shapes, {sorted(shapes)}: "
                    "resize or pad them in the graph"
                )
        batches = {name: torch.stack(rows).to(self._device) for name, rows in columns.items()}
        if gpu is not None:  # The caller may use the batch on any stream.
            torch.cuda.current_stream(gpu).synchronize()
        return batches

    def explain(self) -> str:
        """What goes in and what comes out."""
        return graph_batches.describe(self._inputs, self._outputs)

    def __repr__(self) -> str:
        return f"GraphDecoder({getattr(self._define, '__name__', self._define)})"
