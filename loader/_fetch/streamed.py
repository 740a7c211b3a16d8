"""Reads an iterable dataset."""

import inspect
from collections.abc import Iterator
from typing import Any

from headrace import _scope
from headrace._errors import Lost
from headrace._fetch.hugging_face import has_shuffle_buffer
from headrace._fetch.recipe import Recipe
from headrace._fetch.samples import Pending, SampleLoader
from headrace._fetch.tasks import StreamReader, TaskLanes
from headrace._messages import Begin, Progress, add_note
from headrace._scope import Draft, Scope
from headrace._snapshots import restore, snapshot


class Streamed:
    """One pass over a stream. A sample's index is its position in this worker's stream."""

    def __init__(self, recipe: Recipe, loader: SampleLoader, begin: Begin) -> None:
        self._recipe = recipe
        self._loader = loader
        self._reader: StreamReader | None = None
        self._epoch = begin.epoch
        self._trusted = recipe.positional and not has_shuffle_buffer(recipe.dataset)
        saved = begin.progress
        # Nobody waits for a worker whose stream has ended, so it may get here an epoch late, and
        # the dataset may keep its epoch in shared memory.
        self._sets_epoch = recipe.positional and not saved.ended
        self._iterator = restore(recipe.dataset, saved.snapshot, self._open)
        self.batches, self._position, self._ended, _ = (
            saved if saved.snapshot or saved.ended else Progress()
        )
        # A state from the end of the previous epoch may leave nothing of that epoch to read.
        self._may_be_spent = saved.snapshot is not None and not saved.batches

    @property
    def progress(self) -> Progress | None:
        if not self._recipe.positional:
            return None
        state = snapshot(self._recipe.dataset, self._iterator) if self._trusted else None
        return Progress(self.batches, self._position, self._ended, state)

    def start(self, draft: Draft, indices: Any) -> Pending | None:
        """None at the end of the stream."""
        if self._ended:
            return None
        size = len(indices) if self._recipe.batched else 1
        draft.indices = range(self._position, self._position + size)
        self.batches += 1
        items = self._pull(draft, size)
        if not items and self._may_be_spent:
            self.close()
            self._iterator, self._ended = self._open(), False
            items = self._pull(draft, size)
        self._may_be_spent = False
        self._position += len(items)
        fails = draft.has_losses and self._recipe.on_error == "raise"
        if not items or (self._recipe.drop_last and len(items) < size and not fails):
            return None
        if self._loader.lanes and (self._reader or self._loader.prepares):
            return self._loader.start(draft, items, range(len(items)))
        return lambda: items

    def substitute(self, draft: Draft, slot: int) -> None:
        """Reading on would shorten the stream, and put ranks out of step."""

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _open(self) -> Any:
        if self._sets_epoch and hasattr(self._recipe.dataset, "set_epoch"):
            self._recipe.dataset.set_epoch(self._epoch)
        if isinstance(self._loader.lanes, TaskLanes):
            self._reader = self._loader.lanes.reader(self._recipe.dataset)
            return self._reader.iterator
        return iter(self._recipe.dataset)

    def _pull(self, draft: Draft, size: int) -> list[Any]:
        items: list[Any] = []
        scope = Scope(draft, 0, items)
        _scope.current.set(scope)
        iterator = self._awaited(self._reader, scope) if self._reader else self._iterator
        prepares = self._loader.prepares and not self._loader.lanes
        while len(items) < size and not (draft.has_losses and self._recipe.on_error == "raise"):
            try:
                if prepares:
                    items.append(self._loader.prepare(scope, next(iterator)))
                    continue
                for _ in range(size - len(items)):
                    items.append(next(iterator))
            except StopIteration:
                self._ended = True
                break
            except Exception as error:
                items.append(self._lose(draft, error, len(items)))
        return items

    def _lose(self, draft: Draft, error: Exception, slot: int) -> Lost:
        if self._recipe.on_error != "raise" and (
            inspect.isgenerator(self._iterator) or inspect.isasyncgen(self._iterator)
        ):
            # Going on would look like success, with the rest of the stream missing.
            add_note(
                error,
                f"While loading sample {draft.indices[slot]}. An error ends a generator, so "
                "on_error cannot go past it: do what may fail in the loader's transform.",
            )
            raise error
        return draft.lose(error)

    def _awaited(self, reader: StreamReader, scope: Scope) -> Iterator[Any]:
        async def pull(_: int) -> Any:
            _scope.current.set(scope)
            return await anext(reader.iterator, _END)

        return iter(lambda: self._loader.gather(reader, pull, 1)()[0], _END)


class _End:
    """`iter(function, sentinel)` compares with `==`, which an array would answer item by item."""

    def __eq__(self, other: object) -> bool:
        return other is self


_END = _End()
