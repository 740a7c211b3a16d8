"""What code inside a dataset can learn about the sample that is being loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import numpy as np
import torch

from headrace._core import keys
from headrace._core.errors import FailedSample
from headrace._core.seeds import Key, derive
from headrace._core.stopwatch import CPU, DECODE, FETCH, TRANSFORM, Stopwatch

Generator = TypeVar("Generator", np.random.Generator, torch.Generator)


class BatchContext:
    """A batch whose samples are being loaded. It is batch `number` of the epoch that `key` names.

    A slot is a sample's position in the batch. A lane is one of the threads or asyncio tasks that
    load samples at the same time, under `item_concurrency`.
    """

    indices: Sequence[Any] = ()
    has_losses = False  # This is set once any sample has failed.

    def __init__(
        self, key: Key, number: int, *, seeded: bool, threaded: bool, decoder: object | None
    ) -> None:
        self.key = key
        self.number = number
        # Whether the global generators follow the batch's position, as in `StatefulDataLoader`.
        self.seeded = seeded
        # Whether other threads may be drawing from the global generators at the same time.
        self.threaded = threaded
        self.decoder = decoder
        # The samples' own generators, by slot and library. Each is made when it is first used.
        self.generators: dict[tuple[int, str], np.random.Generator | torch.Generator] = {}
        self.decoder_state: object | None = None  # The decoder may keep anything here.
        # Each call adds an entry to one of these. Lanes share them, and appending is atomic.
        self.decode_seconds: list[float] = []
        # These two hold pairs of wall time and CPU time.
        self.transform_seconds: list[tuple[float, float]] = []
        self.lane_seconds: list[tuple[float, float]] = []

    @property
    def collate_key(self) -> Key | None:
        """The seed of a `collate_fn` that follows a decoder, which is the same wherever it runs."""
        return keys.collate(self.key, self.number) if self.seeded else None

    def lose(self, error: Exception) -> FailedSample:
        """Note that a sample has failed, and return what takes its place."""
        self.has_losses = True
        return FailedSample(error)

    def spare(self, slot: int, attempt: int, index: Any) -> BatchContext:
        """A batch of one, in which to load a replacement for the sample that failed at `slot`."""
        spare = BatchContext(
            keys.substitute(self.key, slot, attempt),
            self.number,
            seeded=self.seeded,
            threaded=self.threaded,
            decoder=self.decoder,
        )
        spare.indices = [index]
        spare.decode_seconds = self.decode_seconds
        return spare

    def itemise(self, watch: Stopwatch, seconds: float) -> None:
        """The batch has taken `seconds` to fetch. Book the parts that belong to other stages."""
        scale = 1.0
        if self.lane_seconds:
            in_lanes, cpu = map(sum, zip(*self.lane_seconds, strict=True))
            watch.times[CPU + FETCH] += cpu
            scale = seconds / in_lanes if in_lanes else 1.0  # Lanes run at the same time.
        if self.transform_seconds:
            wall, cpu = map(sum, zip(*self.transform_seconds, strict=True))
            watch.move(FETCH, TRANSFORM, scale * wall, cpu)
        if self.decode_seconds:
            decoding = sum(self.decode_seconds)
            watch.move(FETCH, DECODE, scale * decoding, decoding)


class SampleContext:
    """The sample of a batch that is being loaded. Its slot is `first + len(loaded)`.

    So a loop that appends each sample to `loaded` needs one context, and never has to update it.
    """

    __slots__ = ("batch", "first", "loaded")

    def __init__(self, batch: BatchContext, first: int = 0, loaded: Sized = ()) -> None:
        self.batch = batch
        self.first = first
        self.loaded = loaded

    @property
    def slot(self) -> int:
        return self.first + len(self.loaded)

    @property
    def index(self) -> Any:
        return self.batch.indices[self.slot]

    def begin(self) -> None:
        """Call before any of the sample's code runs. A second call for one sample does nothing.

        A decoder draws from the global generator, or on threads from `torch_generator`. Giving both
        the same seed keeps a `StatefulDataLoader`'s augmentations the same with threads or without.
        """
        batch, place = self.batch, (self.slot, "torch")
        if batch.seeded and batch.decoder and not (batch.threaded or place in batch.generators):
            self._generator("torch", torch.default_generator.manual_seed)

    def numpy_generator(self) -> np.random.Generator:
        return self._generator("numpy", np.random.default_rng)

    def torch_generator(self) -> torch.Generator | None:
        """The generator for the decoder's draws; None stands for the global one."""
        if not self.batch.threaded:
            return None
        return self._generator("torch", torch.Generator().manual_seed)

    def _generator(self, name: str, seeded: Callable[[int], Generator]) -> Generator:
        batch, place = self.batch, (self.slot, name)
        if place not in batch.generators:
            batch.generators[place] = seeded(derive(keys.sample(batch.key, batch.number, *place)))
        return cast(Generator, batch.generators[place])


# This is the sample that the calling thread or asyncio task is loading, if any.
current: ContextVar[SampleContext | None] = ContextVar("sample", default=None)


def sample_rng() -> np.random.Generator:
    """A NumPy generator for the sample that is being loaded.

    It depends on the loader's seed, the epoch and the sample's position, and not on the thread or
    task that loads the sample. Call it from a dataset or from the loader's `transform`.
    """
    sample = current.get()
    if sample is None:
        raise RuntimeError(
            "sample_rng() works only while a headrace loader is loading a sample: "
            "call it from the dataset or from the loader's transform"
        )
    return sample.numpy_generator()
