"""Reads a map-style dataset."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.utils.data import Dataset

from headrace._config import Config
from headrace._core import context, keys
from headrace._core.context import BatchContext, SampleContext
from headrace._core.datasets import enter_epoch, fetches_batches
from headrace._core.errors import FailedSample
from headrace._core.messages import Begin, Progress, add_note, show
from headrace._core.seeds import derive
from headrace._core.sources import SavedState, Source
from headrace._engine.fetch.samples import Pending, SampleLoader

_REPLACEMENT_TRIES = 16


class Indexed(Source[Any]):
    """One epoch of a map-style dataset. Tasks say what to read, so it is never replayed."""

    def __init__(self, config: Config, loader: SampleLoader, begin: Begin) -> None:
        super().__init__(dataset := config.dataset)
        self._config = config
        self._loader = loader
        self._whole = config.batched and not loader.lanes and fetches_batches(dataset)
        getitem = getattr(type(dataset), "__getitem__", Dataset.__getitem__)
        has_batches_only = getitem is Dataset.__getitem__ and fetches_batches(dataset)
        self._samples = _OneByOne(dataset) if has_batches_only else dataset
        self._reports = begin.progress is not None
        saved = begin.progress.saved if begin.progress and not begin.has_state else None
        # A state from an earlier epoch undoes `set_epoch`.
        needs_epoch = not begin.has_epoch or (saved and not saved.batches)
        self.reset(begin.epoch if needs_epoch else None, saved)

    def progress(self) -> Progress | None:
        """The dataset's state after the latest batch, if the trainer wants it."""
        if not self._reports:
            return None
        # Without workers, the program may change the dataset before it asks for a state.
        save_now = None if self._config.num_workers else partial(self._state_at, self.reads)
        return Progress(saved=self.state(), save_now=save_now)

    def start(self, batch: BatchContext, indices: Any) -> Pending:
        self.reads = batch.number + 1
        if not self._config.batched:
            batch.indices = [indices]
        elif self._whole:
            return lambda: self._fetch_whole(batch, indices)
        else:
            batch.indices = indices if type(indices) is list else list(indices)
        return self._loader.start(batch, self._samples, batch.indices)

    def substitute(self, batch: BatchContext, slot: int) -> tuple[Any, Any] | None:
        """A random good sample with its index, if the sampler could have drawn any."""
        if not self._config.samples_all:
            return None
        for attempt in range(_REPLACEMENT_TRIES):
            key = keys.substitute_index(batch.key, batch.number, slot, attempt)
            index = derive(key) % len(self.holder)
            spare = batch.spare(slot, attempt, index)
            (sample,) = self._loader.start(spare, self._samples, [index])()
            if not isinstance(sample, FailedSample):
                return index, sample
        return None

    def close(self) -> None:
        pass

    def _set_epoch(self) -> None:
        enter_epoch(self.holder, self.epoch)

    def _open(self) -> None:
        pass

    def _state_at(self, reads: int) -> SavedState | None:
        return self.state() if reads == self.reads else None

    def _fetch_whole(self, batch: BatchContext, indices: Any) -> Any:
        batch.indices = indices if type(indices) is list else [indices]
        place = SampleContext(batch)
        context.current.set(place)
        try:
            samples = place.run(self.holder.__getitems__, indices)
        except Exception as error:
            if self._config.on_error == "raise" and not self._config.decoder:
                add_note(error, f"While loading samples {show(indices)}.")
                raise
            # Only one at a time shows which of them is bad.
            batch.indices = list(indices)
            batch.generators.clear()
            return self._loader.start(batch, self._samples, batch.indices)()
        decoder = self._config.decoder
        if self._config.transform is None and not (decoder and decoder.prepares):
            return samples
        if not isinstance(samples, Sequence) or len(samples) != len(indices):
            raise TypeError(
                "transform and decode need a list with one sample for each index from __getitems__"
            )
        batch.indices = list(indices)
        return [
            self._loader.prepare(SampleContext(batch, n), sample)
            for n, sample in enumerate(samples)
        ]


class _OneByOne:
    """Single samples of a dataset that has only `__getitems__`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        (sample,) = self._dataset.__getitems__([index])
        return sample
