"""Reads a map-style dataset."""

from collections.abc import Sequence
from typing import Any

from headrace import _scope
from headrace._errors import Lost
from headrace._fetch.datasets import fetches_batches
from headrace._fetch.recipe import Recipe
from headrace._fetch.samples import Pending, SampleLoader
from headrace._messages import add_note, show
from headrace._scope import Draft, Scope
from headrace._seeds import derive

_REPLACEMENT_TRIES = 16


class Indexed:
    progress = None

    def __init__(self, recipe: Recipe, loader: SampleLoader) -> None:
        self._recipe = recipe
        self._loader = loader
        self._whole = recipe.batched and not loader.lanes and fetches_batches(recipe.dataset)

    def start(self, draft: Draft, indices: Any) -> Pending:
        if not self._recipe.batched:
            draft.indices = [indices]
        elif self._whole:
            return lambda: self._fetch_whole(draft, indices)
        else:
            draft.indices = indices if type(indices) is list else list(indices)
        return self._loader.start(draft, self._recipe.dataset, draft.indices)

    def substitute(self, draft: Draft, slot: int) -> tuple[Any, Any] | None:
        """A random good sample with its index, if the sampler could have drawn any."""
        if not self._recipe.samples_all:
            return None
        dataset = self._recipe.dataset
        for attempt in range(_REPLACEMENT_TRIES):
            index = derive((*draft.key, draft.number, slot, attempt)) % len(dataset)
            spare = draft.spare(slot, attempt, index)
            (sample,) = self._loader.start(spare, dataset, [index])()
            if not isinstance(sample, Lost):
                return index, sample
        return None

    def close(self) -> None:
        pass

    def _fetch_whole(self, draft: Draft, indices: Any) -> Any:
        dataset = self._recipe.dataset
        draft.indices = indices if type(indices) is list else [indices]
        _scope.current.set(Scope(draft))
        try:
            samples = dataset.__getitems__(indices)
        except Exception as error:
            if self._recipe.on_error == "raise" and not self._recipe.decoding:
                add_note(error, f"While loading samples {show(indices)}.")
                raise
            # Only one at a time shows which of them is bad.
            draft.indices = list(indices)
            return self._loader.start(draft, dataset, draft.indices)()
        if not self._loader.prepares:
            return samples
        if not isinstance(samples, Sequence) or len(samples) != len(indices):
            raise TypeError(
                "transform and decode need a list with one sample for each index from __getitems__"
            )
        draft.indices = list(indices)
        return [self._loader.prepare(Scope(draft, n), sample) for n, sample in enumerate(samples)]
