"""Warns of set-ups that run without an error, and train on the wrong data. It changes no batch."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data

from headrace._config import Config
from headrace._core.messages import Result
from headrace.samplers._resumable import ResumableSampler

# How many values of an array or a sequence are compared.
_COMPARED = 256


class Pitfalls:
    """One loader's checks. Each gives its warning at most once."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        # The order of the pass that is running, and that of the last whole one.
        self._order: object = None
        self._last_order: object = None
        # What the first two batches of workers 0 and 1 held.
        self._openings: tuple[list[object], list[object]] = ([], [])
        self.compares_workers = False

    def begin(self, config: Config) -> None:
        is_unchecked = min(map(len, self._openings)) < 2
        is_split = config.streaming and config.num_workers > 1
        self.compares_workers = is_unchecked and is_split
        if self.compares_workers:
            self._openings = ([], [])

    def end(self) -> None:
        self._last_order = self._order

    def check_order(self, config: Config) -> None:
        """For a loader that leaves `set_epoch` to the program."""
        sampler, self._order = _sampler_of(config), None
        # Evaluation runs without gradients, and a fixed order does it no harm.
        if not (_shuffles_by_epoch(sampler) and torch.is_grad_enabled()):
            return
        self._order = sampler.seed, sampler.epoch
        if self._order == self._last_order:
            self._warn(
                f"{type(sampler).__name__} repeats the order of its last pass. Call "
                "sampler.set_epoch(epoch) before each epoch, or use StatefulDataLoader, which does "
                "that. If the order does not matter, pass shuffle=False to the sampler."
            )

    def compare(self, worker: int, result: Result) -> None:
        """Call with each result while `compares_workers` is true."""
        if worker > 1 or len(opening := self._openings[worker]) == 2:
            return
        opening.append(None if result.ended else _outline(result.batch))
        if result.ended and len(opening) == 1:
            opening.append(None)
        first, second = self._openings
        self.compares_workers = len(first) + len(second) < 4
        # A stream that gives one batch over and over, as in a benchmark, shows nothing.
        if not self.compares_workers and first == second and first[0] != first[1]:
            self._warn(
                "Workers 0 and 1 gave the same batches, so every sample comes once for each "
                "worker. In the dataset's __iter__, yield only the share of "
                "torch.utils.data.get_worker_info().id, or pass num_workers=1."
            )

    def _warn(self, text: str) -> None:
        if text not in self._given:
            self._given.add(text)
            warnings.warn(text, RuntimeWarning, stacklevel=2)


def _sampler_of(config: Config) -> Any:
    """The sampler that chooses the indices, looking through torch's own batching only."""
    batches = config.index_sampler
    return batches.sampler if type(batches) is data.BatchSampler else batches


def _shuffles_by_epoch(sampler: object) -> bool:
    """A subclass with an `__iter__` of its own may get its order from elsewhere."""
    if isinstance(sampler, ResumableSampler) and sampler._counts_epochs:
        return False
    if not (isinstance(sampler, data.DistributedSampler) and getattr(sampler, "shuffle", False)):
        return False
    return type(sampler).__iter__.__module__.startswith(("torch.", "headrace."))


def _outline(value: object) -> object:
    """Some of what a batch holds. An object of an unknown kind equals no other."""
    if isinstance(value, np.ndarray):
        return repr(value.flat[:: value.size // _COMPARED + 1].tolist())
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta:
            return object()
        return repr(value.flatten()[:: value.numel() // _COMPARED + 1].tolist())
    if isinstance(value, Mapping):
        return _outline(list(value.values()))
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value[:: len(value) // _COMPARED + 1]]
    return hash(value) if isinstance(value, str | bytes | int | float | None) else object()
