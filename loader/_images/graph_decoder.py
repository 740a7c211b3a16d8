"""A DALI graph of the user's own, fed through named inputs, and the `Decoder` that runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from headrace._config import Device, available_device
from headrace._core.context import BatchContext
from headrace._core.decoder import BatchDecoder, Keep, Send
from headrace._core.errors import FailedSample, OnError, settle
from headrace._core.messages import Line, Result, Uncollated
from headrace._core.seeds import Key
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
        return describe(self._inputs, self._outputs)

    def __repr__(self) -> str:
        return f"GraphDecoder({getattr(self._define, '__name__', self._define)})"


class _Samples(NamedTuple):
    """They are collated after the graph, since only it can tell which of them are bad."""

    samples: list[dict[Any, Any]]
    indices: list[Any]
    collate_key: Key | None


@dataclass
class GraphBatches:
    """Implements `Decoder`."""

    device: torch.device | None
    collates_in: Literal["worker", "stage", "next"]
    define: dali.Define
    inputs: list[str]
    outputs: list[str]
    collate_fn: Callable[[Any], Any]
    batched: bool
    on_error: OnError
    in_stage: bool = True
    prepares: bool = True

    def begin(self, batch: BatchContext) -> None:
        """Nothing is recorded."""

    def prepare(self, sample: Any) -> dict[Any, Any]:
        inputs = self.inputs
        if not isinstance(sample, Mapping) or not all(name in sample for name in inputs):
            has = f"the keys {list(sample)}" if isinstance(sample, Mapping) else "no keys"
            raise TypeError(
                f"the graph needs dict samples with the keys {inputs}; this one has {has}"
            )
        if clashes := [name for name in self.outputs if name in sample and name not in inputs]:
            raise ValueError(
                f"the graph's outputs {clashes} would overwrite the sample's own fields"
            )
        return {key: as_array(value) if key in inputs else value for key, value in sample.items()}

    def collate(self, batch: BatchContext, samples: list[Any]) -> Result:
        indices = list(batch.indices[: len(samples)])
        return Result(_Samples(samples, indices, batch.collate_key), len(samples))

    def close(self) -> None:
        """This half holds nothing."""

    def open_stage(self, device: torch.device | None, upload: Send, keep: Keep) -> BatchDecoder:
        return _GraphStage(self, dali.gpu_or_none(device), keep)

    def is_outdated(self) -> bool:
        return False

    def describe(self, lines: Mapping[Line, int]) -> list[str]:
        return [describe(self.inputs, self.outputs)]


def describe(inputs: list[str], outputs: list[str]) -> str:
    return f"DALI graph: stage, from {', '.join(inputs)} to {', '.join(outputs)}"


class _GraphStage:
    def __init__(self, decoder: GraphBatches, gpu: torch.device | None, keep: Keep) -> None:
        self._decoder, self._gpu, self._keep = decoder, gpu, keep
        self._graph = dali.Graph(decoder.define, gpu, None)

    def start(self, result: Result) -> Callable[[], Result]:
        samples, indices, key = result.batch
        collect = self._graph.start(self._inputs(samples))
        decoder = self._decoder

        def finish() -> Result:
            good, failures = samples, result.tolerated
            try:
                outputs = collect()
            except dali.ERRORS:
                errors = self._graph.refusals(self._inputs([sample]) for sample in samples)
                if not any(errors):
                    raise
                tried = [FailedSample(e) if e else s for s, e in zip(samples, errors, strict=True)]
                good, _, tolerated = settle(tried, indices, decoder.on_error)
                failures = (*failures, *tolerated)
                if not good:
                    return result._replace(batch=None, size=0, tolerated=failures)
                outputs = self._graph.twin().start(self._inputs(good))()
            self._keep(outputs)
            merged = self._merged(good, outputs)
            if decoder.collates_in == "next":
                batch = Uncollated(merged, key)
            else:
                batch = decoder.collate_fn(merged if decoder.batched else merged[0])
            return result._replace(batch=batch, size=len(merged), tolerated=failures)

        return finish

    def close(self) -> None:
        self._graph.close()

    def _inputs(self, samples: list[dict[Any, Any]]) -> dali.Inputs:
        return {name: [sample[name] for sample in samples] for name in self._decoder.inputs}

    def _merged(
        self, samples: list[dict[Any, Any]], outputs: dict[str, dali.Output]
    ) -> list[dict[Any, Any]]:
        """The samples, with the graph's outputs in place of its inputs."""
        columns = {name: output.tensors(self._gpu) for name, output in outputs.items()}
        return [
            {key: value for key, value in sample.items() if key not in self._decoder.inputs}
            | {name: column[row] for name, column in columns.items()}
            for row, sample in enumerate(samples)
        ]
