"""What code inside a dataset can learn about the sample that is being loaded."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from headrace._errors import Lost
from headrace._seeds import Key, derive

if TYPE_CHECKING:
    from headrace._decode.decoding import Decoding


class Draft:
    """A batch whose samples are being loaded."""

    indices: Sequence[Any] = ()
    has_losses = False
    seconds = cpu_seconds = 0.0

    def __init__(self, key: Key, number: int, private: bool, decoding: Decoding | None) -> None:
        self.key = key
        self.number = number
        # Whether a decoder draws from a generator of the sample's own, not the global one.
        self.private = private
        self.decoding = decoding
        self.generators: dict[tuple[int, str], Any] = {}
        self.plans: dict[Any, Any] = {}  # by decoder
        # One entry for each call. Lanes share these lists, and appending is atomic.
        self.decode_seconds: list[float] = []
        self.transform_seconds: list[float] = []
        self.lane_seconds: list[tuple[float, float]] = []

    def lose(self, error: Exception) -> Lost:
        self.has_losses = True
        return Lost(error)

    def spare(self, slot: int, attempt: int, index: Any) -> Draft:
        """A draft for one sample that is to stand in for a lost one."""
        spare = Draft((*self.key, slot, attempt), self.number, self.private, self.decoding)
        spare.indices = [index]
        spare.decode_seconds = self.decode_seconds
        return spare

    def times(self) -> tuple[float, float, float, float]:
        """Shares `seconds` out: `Result.times`, without collating."""
        seconds, cpu = self.seconds, self.cpu_seconds
        if not (self.transform_seconds or self.decode_seconds or self.lane_seconds):
            return seconds, cpu, 0.0, 0.0
        transform, decode = sum(self.transform_seconds), sum(self.decode_seconds)
        if in_lanes := sum(wall for wall, _ in self.lane_seconds):
            cpu += sum(lane_cpu for _, lane_cpu in self.lane_seconds)
            transform, decode = transform * seconds / in_lanes, decode * seconds / in_lanes
        fetch = max(0.0, seconds - transform - decode)
        share = min(1.0, cpu / seconds) if seconds else 0.0
        return fetch, share * (fetch + transform), transform, decode


class Scope:
    """Points at one sample of a draft: number `first + len(loaded)`.

    A loop that appends to `loaded` thus moves the scope along at no cost.
    """

    __slots__ = ("draft", "first", "loaded")

    def __init__(self, draft: Draft, first: int = 0, loaded: Sized = ()) -> None:
        self.draft = draft
        self.first = first
        self.loaded = loaded

    @property
    def slot(self) -> int:
        return self.first + len(self.loaded)

    @property
    def index(self) -> Any:
        return self.draft.indices[self.slot]

    def numpy_generator(self) -> np.random.Generator:
        generator: np.random.Generator = self._generator("numpy", np.random.default_rng)
        return generator

    def torch_generator(self) -> torch.Generator | None:
        """The generator for the decoder's draws; None stands for the global one."""
        if not self.draft.private:
            return None
        generator: torch.Generator = self._generator("torch", torch.Generator().manual_seed)
        return generator

    def _generator(self, name: str, seeded: Any) -> Any:
        draft, place = self.draft, (self.slot, name)
        if place not in draft.generators:
            draft.generators[place] = seeded(derive((*draft.key, draft.number, *place)))
        return draft.generators[place]


current: ContextVar[Scope | None] = ContextVar("scope", default=None)


def sample_rng() -> np.random.Generator:
    """A NumPy generator for the sample that is being loaded.

    It depends on the loader's seed, the epoch and the sample's position, and not on the thread or
    task that loads the sample. Call it from a dataset or from the loader's `transform`.
    """
    scope = current.get()
    if scope is None:
        raise RuntimeError(
            "sample_rng() works only while a headrace loader is loading a sample: "
            "call it from the dataset or from the loader's transform"
        )
    return scope.numpy_generator()
