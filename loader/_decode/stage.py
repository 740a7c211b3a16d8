"""Decoding in the trainer's process: on the GPU, or with the same code on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from headrace._decode import batches, dali
from headrace._decode.decoding import Decoding, Finished, fill_decoded
from headrace._decode.jpegs import Jpegs
from headrace._decode.placeholder import Placeholder
from headrace._errors import Lost
from headrace._messages import Uncollated

_CPU = torch.device("cpu")


class DecodeStage(ABC):
    """Call `start` for each batch, and in the same order what it returns, then `release`."""

    def __init__(self, decoding: Decoding, device: torch.device | None) -> None:
        self._decoding = decoding
        self._gpu = dali.gpu_or_none(device)
        self._read: Uncollated | None = None

    @abstractmethod
    def start(self, batch: Uncollated) -> Callable[[], Finished]: ...

    @abstractmethod
    def close(self) -> None: ...

    def release(self) -> None:
        """DALI may have its outputs back: the stream that read them has finished."""
        self._read = None

    def _complete(self, decoded: Uncollated) -> Finished:
        self._read = decoded
        return self._decoding.complete(decoded, self._gpu or _CPU)


class ImageStage(DecodeStage):
    _graph: Jpegs | None = None

    def start(self, batch: Uncollated) -> Callable[[], Finished]:
        found = [batches.placeholders(sample) for sample in batch.samples]
        images = [image for images in found for image in images]
        if not images:  # the worker has decoded them, and only `collate_fn` is left
            return lambda: (batch, len(batch.samples), [])
        self._graph = self._graph or Jpegs(self._gpu, images[0].threads, resizes=True)
        decoded = self._graph.start(images)
        return lambda: self._complete(fill_decoded(batch, found, decoded()))

    def close(self) -> None:
        if self._graph:
            self._graph.close()


class GraphStage(DecodeStage):
    def __init__(
        self, decoding: Decoding, device: torch.device | None, define: dali.Define, names: list[str]
    ) -> None:
        super().__init__(decoding, device)
        self._names = names
        self._graph = dali.Graph(define, self._gpu, None)

    def start(self, batch: Uncollated) -> Callable[[], Finished]:
        collect = self._graph.start(self._inputs(batch.samples))

        def finish() -> Finished:
            try:
                samples = self._merged(batch.samples, collect())
            except (RuntimeError, TypeError, ValueError) as error:
                samples = self._one_by_one(batch.samples, error)
            return self._complete(Uncollated(samples, batch.indices))

        return finish

    def close(self) -> None:
        self._graph.close()

    def _inputs(self, samples: list[Any]) -> dict[str, list[Any]]:
        return {name: [sample[name] for sample in samples] for name in self._names}

    def _merged(self, samples: list[Any], outputs: dali.Outputs) -> list[Any]:
        merged = []
        for row, sample in enumerate(samples):
            kept = {key: value for key, value in sample.items() if key not in self._names}
            merged.append(kept | {name: Placeholder(rows[row]) for name, rows in outputs.items()})
        return merged

    def _one_by_one(self, samples: list[Any], batch_error: Exception) -> list[Any]:
        """DALI does not say which sample it refused."""
        results: list[Any] = []
        graph = self._graph.twin()
        for sample in samples:
            try:
                results += self._merged([sample], graph.start(self._inputs([sample]))())
            except (RuntimeError, TypeError, ValueError) as error:
                results.append(Lost(error))
        graph.close()
        if not any(isinstance(result, Lost) for result in results):
            raise batch_error
        return results
