"""Reads a map-style dataset."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from headrace._core import context, keys
from headrace._core.context import BatchContext, SampleContext
from headrace._core.errors import FailedSample
from headrace._core.messages import Begin, Progress, add_note, show
from headrace._core.seeds import derive
from headrace._core.snapshots import SavedState
from headrace._fetch.config import WorkerConfig
from headrace._fetch.datasets import enter_epoch, fetches_batches
from headrace._fetch.samples import Pending, SampleLoader

_REPLACEMENT_TRIES = 16


class Indexed:
    """One epoch of a map-style dataset."""

    def __init__(self, config: WorkerConfig, loader: SampleLoader, begin: Begin) -> None:
        self._config = config
        self._loader = loader
        self._whole = config.batched and not loader.lanes and fetches_batches(config.dataset)
        self._reports = begin.progress is not None
        saved = begin.progress.saved if begin.progress and not begin.has_state else None
        # A state from an earlier epoch undoes `set_epoch`.
        needs_epoch = not begin.has_epoch or (saved and not saved.batches)
        enter_epoch(config.dataset, begin.epoch if needs_epoch else None, saved)

    def progress(self, number: int) -> Progress | None:
        """The dataset's state after batch `number`, if the trainer wants it."""
        if not self._reports:
            return None
        save = partial(SavedState.take, self._config.dataset, None, number + 1)
        return Progress(saved=save()) if self._config.num_workers else Progress(save_now=save)

    def start(self, batch: BatchContext, indices: Any) -> Pending:
        if not self._config.batched:
            batch.indices = [indices]
        elif self._whole:
            return lambda: self._fetch_whole(batch, indices)
        else:
            batch.indices = indices if type(indices) is list else list(indices)
        return self._loader.start(batch, self._config.dataset, batch.indices)

    def substitute(self, batch: BatchContext, slot: int) -> tuple[Any, Any] | None:
        """A random good sample with its index, if the sampler could have drawn any."""
        if not self._config.samples_all:
            return None
        dataset = self._config.dataset
        for attempt in range(_REPLACEMENT_TRIES):
            index = derive(keys.substitute_index(batch.key, batch.number, slot, attempt)) % len(
                dataset
            )
            spare = batch.spare(slot, attempt, index)
            (sample,) = self._loader.start(spare, dataset, [index])()
            if not isinstance(sample, FailedSample):
                return index, sample
        return None

    def close(self) -> None:
        pass

    def _fetch_whole(self, batch: BatchContext, indices: Any) -> Any:
        dataset = self._config.dataset
        batch.indices = indices if type(indices) is list else [indices]
        place = SampleContext(batch)
        context.current.set(place)
        try:
            samples = place.run(dataset.__getitems__, indices)
        except Exception as error:
            if self._config.on_error == "raise" and not self._config.decoder:
                add_note(error, f"While loading samples {show(indices)}.")
                raise
            # Only one at a time shows which of them is bad.
            batch.indices = list(indices)
            batch.generators.clear()
            return self._loader.start(batch, dataset, batch.indices)()
        decoder = self._config.decoder
        if self._config.transform is None and not (decoder and decoder.plan.prepares):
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
