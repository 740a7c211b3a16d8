"""The `Decoder` for a DALI graph of the user's own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from headrace._core.context import BatchContext
from headrace._core.decoder import BatchDecoder, DecodePlan, Keep, Upload
from headrace._core.errors import FailedSample, settle
from headrace._core.messages import Line, Result, Uncollated
from headrace._core.options import OnError
from headrace._core.seeds import Key
from headrace._images.codecs import dali
from headrace._images.codecs.inputs import as_array


class _Samples(NamedTuple):
    """They are collated after the graph, since only it can tell which of them are bad."""

    samples: list[dict[Any, Any]]
    indices: list[Any]
    collate_key: Key | None


@dataclass(frozen=True)
class GraphBatches:
    """Implements `Decoder`."""

    plan: DecodePlan
    define: dali.Define
    inputs: list[str]
    outputs: list[str]
    collate_fn: Callable[[Any], Any]
    batched: bool
    on_error: OnError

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

    def open_stage(self, device: torch.device | None, upload: Upload, keep: Keep) -> BatchDecoder:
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
            if decoder.plan.collates_late:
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
