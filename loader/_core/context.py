"""What code inside a dataset can learn about the sample that is being loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np
import torch

from headrace._core import keys
from headrace._core.errors import FailedSample
from headrace._core.own_draws import call_with_own_draws
from headrace._core.seeds import Key, derive, seeded
from headrace._core.stopwatch import CPU, DECODE, FETCH, TRANSFORM, Stopwatch

T = TypeVar("T")
Generator = TypeVar("Generator", np.random.Generator, torch.Generator)


class BatchContext:
    """A batch whose samples are being loaded. It is batch `number` of the epoch that `key` names.

    A slot is a sample's position in the batch. A lane is one of the threads or asyncio tasks that
    load samples at the same time, under `item_concurrency`.
    """

    indices: Sequence[Any] = ()
    has_losses = False  # This is set once any sample has failed.
    is_old = False  # as in `Begin`
    visit: Any = None  # With a cache, the batch's `Visit` to it.

    def __init__(
        self,
        key: Key,
        number: int,
        *,
        seeded: bool,
        threaded: bool,
        decoder: Any,
        seeds_samples: bool = False,
    ) -> None:
        self.key = key
        self.number = number
        # Whether the global generators follow the batch's position, as in `StatefulDataLoader`.
        self.seeded = seeded
        # Whether other threads may be drawing from the global generators at the same time.
        self.threaded = threaded
        self.decoder = decoder
        # Whether each sample that a decoder transforms has torch draws of its own.
        self.seeds_samples = seeds_samples
        # The samples' own generators, by slot and library. Each is made when it is first used.
        self.generators: dict[tuple[int, str], np.random.Generator | torch.Generator] = {}
        # Each call adds an entry to one of these. Lanes share them, and appending is atomic.
        self.decode_seconds: list[float] = []
        # These two hold pairs of wall time and CPU time.
        self.transform_seconds: list[tuple[float, float]] = []
        self.lane_seconds: list[tuple[float, float]] = []
        self.decoder_state: object = decoder.begin(self) if decoder else None

    @property
    def collate_key(self) -> Key | None:
        """The seed of a `collate_fn` that cannot go on from its samples' draws."""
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
            seeds_samples=self.seeds_samples,
        )
        spare.indices, spare.decoder_state = [index], self.decoder_state
        spare.visit = self.visit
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

    __slots__ = ("batch", "chunk", "first", "loaded")

    def __init__(self, batch: BatchContext, first: int = 0, loaded: Sized = ()) -> None:
        self.batch = batch
        self.first = first
        self.loaded = loaded
        self.chunk: Callable[[], np.random.Generator] | None = None  # as in `in_chunk`

    @property
    def slot(self) -> int:
        return self.first + len(self.loaded)

    @property
    def index(self) -> Any:
        return self.batch.indices[self.slot]

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call some of the sample's code. With a decoder, no thread disturbs its torch draws."""
        batch = self.batch
        if batch.decoder and batch.threaded:
            return call_with_own_draws(self._torch_generator, not self.slot, function, *arguments)
        if batch.decoder and batch.seeds_samples:
            self._generator("torch", torch.default_generator.manual_seed)
        return function(*arguments)

    def numpy_generator(self) -> np.random.Generator:
        return self.chunk() if self.chunk else self._generator("numpy", np.random.default_rng)

    def _torch_generator(self) -> torch.Generator:
        """Samples that are loaded in turn share one, which draws as a worker process would."""
        return self._generator("torch", _seeded_generator, shared=not self.batch.seeds_samples)

    def _generator(
        self, name: str, make: Callable[[int], Generator], shared: bool = False
    ) -> Generator:
        batch, place = self.batch, (-1 if shared else self.slot, name)
        if place not in batch.generators:
            key = batch.key, batch.number
            batch.generators[place] = make(
                derive(keys.batch(*key) if shared else keys.sample(*key, *place))
            )
        return cast(Generator, batch.generators[place])


def _seeded_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


# This is the sample that the calling thread or asyncio task is loading, if any.
current: ContextVar[SampleContext | None] = ContextVar("sample", default=None)


@contextmanager
def in_chunk(key: Key) -> Iterator[None]:
    """For samples that a resume may read during a later batch. All their draws follow `key`."""
    sample = current.get()
    if sample is None or sample.batch.is_old:
        with seeded(key):
            yield
        return
    outer = sample.chunk
    sample.chunk = cache(lambda: np.random.default_rng(derive((*key, "numpy"))))
    try:
        with seeded(key):
            yield
    finally:
        sample.chunk = outer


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
