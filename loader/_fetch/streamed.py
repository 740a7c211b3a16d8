"""Reads an iterable dataset."""

import inspect
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

from headrace._core import context
from headrace._core.context import BatchContext, SampleContext
from headrace._core.errors import FailedSample
from headrace._core.messages import Begin, Progress, add_note
from headrace._core.own_draws import awaited_by
from headrace._core.snapshots import SavedState, keeps_state, restore
from headrace._fetch.config import WorkerConfig
from headrace._fetch.samples import Pending, SampleLoader
from headrace._fetch.tasks import StreamReader, TaskLanes


class Streamed:
    """One pass over a stream. A sample's index is its position in this worker's stream."""

    def __init__(self, config: WorkerConfig, loader: SampleLoader, begin: Begin) -> None:
        self._config = config
        self._loader = loader
        self._reader: StreamReader | None = None
        self._epoch = begin.epoch
        self._reports = begin.progress is not None
        self._save_every = begin.save_every
        self._quirks = begin.quirks
        self._has_reported_end = False
        target = begin.progress or Progress()
        saved = target.saved
        self._iterator = restore(config.dataset, saved and saved.thaw(), self._open)
        reached = target if target.ended else saved or Progress()
        self.batches, self.samples, self._ended = reached.batches, reached.samples, target.ended
        # A state from the end of an earlier epoch may leave nothing of that epoch to read.
        self._may_be_spent = saved is not None and not saved.batches
        self._began_from_state = saved is not None

    def progress(self) -> Progress | None:
        """How far the stream has been read, if the trainer wants to know."""
        if not self._reports:
            return None
        progress = Progress(self.batches, self.samples, self._ended)
        if not (keeps_state(self._config.dataset) or keeps_state(self._iterator)):
            return progress
        if not self._ended and self._has_flawed_state:
            return progress
        save, every = partial(self._save, self.batches), self._save_every
        if not (self._config.num_workers or self._reader):
            return progress._replace(save_now=save)
        if self._ended:  # The tasks that were sent ahead each report the end again.
            is_due, self._has_reported_end = not self._has_reported_end, True
        else:
            is_due = every > 0 and (self.batches - 1) % every == 0
        return progress._replace(saved=save()) if is_due else progress

    def start(self, batch: BatchContext, indices: Any) -> Pending | None:
        """None at the end of the stream."""
        if self._ended:
            return None
        size = len(indices) if self._config.batched else 1
        batch.indices = range(self.samples, self.samples + size)
        self.batches += 1
        items = self._pull(batch, size)
        if self._ended and self._began_from_state and self._quirks:
            self._quirks.forget_state(self._config.dataset)
        if not items and self._may_be_spent:
            self.close()
            self._iterator, self._ended = self._open(), False
            items = self._pull(batch, size)
        self._may_be_spent = False
        self.samples += len(items)
        fails = batch.has_losses and self._config.on_error == "raise"
        if not items or (self._config.drop_last and len(items) < size and not fails):
            return None
        if self._loader.lanes and (self._reader or self._loader.prepares):
            return self._loader.start(batch, items, range(len(items)))
        return lambda: items

    def substitute(self, batch: BatchContext, slot: int) -> None:
        """Reading on would shorten the stream, and put ranks out of step."""

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    @cached_property
    def _has_flawed_state(self) -> bool:
        """This is first asked after a batch, since a dataset may make its source in `__iter__`."""
        return bool(self._quirks and self._quirks.state_flaw(self._config.dataset))

    def _save(self, batches: int) -> SavedState | None:
        if batches != self.batches:  # a later batch was begun, and has not been delivered
            return None
        return SavedState.take(self._config.dataset, self._iterator, batches, self.samples)

    def _open(self) -> Any:
        if self._epoch is not None and hasattr(self._config.dataset, "set_epoch"):
            self._config.dataset.set_epoch(self._epoch)
        if isinstance(self._loader.lanes, TaskLanes):
            self._reader = self._loader.lanes.reader(self._config.dataset)
            return self._reader.iterator
        return iter(self._config.dataset)

    def _pull(self, batch: BatchContext, size: int) -> list[Any]:
        items: list[Any] = []
        place = SampleContext(batch, 0, items)
        context.current.set(place)
        iterator = self._awaited(self._reader, place) if self._reader else self._iterator
        prepares = self._loader.prepares and not self._loader.lanes
        if self._config.decoder and self._loader.lanes and not self._reader:
            iterator = iter(partial(place.run, next, iterator), _END)
        while len(items) < size and not (batch.has_losses and self._config.on_error == "raise"):
            try:
                if prepares:
                    items.append(self._loader.prepare(place, place.run(next, iterator)))
                    continue
                for _ in range(size - len(items)):
                    items.append(next(iterator))
            except StopIteration:
                self._ended = True
                break
            except Exception as error:
                items.append(self._lose(batch, error, len(items)))
        return items

    def _lose(self, batch: BatchContext, error: Exception, slot: int) -> FailedSample:
        if self._config.on_error != "raise" and (
            inspect.isgenerator(self._iterator) or inspect.isasyncgen(self._iterator)
        ):
            # Going on would look like success, with the rest of the stream missing.
            add_note(
                error,
                f"While loading sample {batch.indices[slot]}. An error ends a generator, so "
                "on_error cannot go past it: do what may fail in the loader's transform.",
            )
            raise error
        return batch.lose(error)

    def _awaited(self, reader: StreamReader, place: SampleContext) -> Iterator[Any]:
        async def pull(_: int) -> Any:
            context.current.set(place)
            item = anext(reader.iterator, _END)
            return await (awaited_by(place.run, item) if self._config.decoder else item)

        return iter(lambda: self._loader.gather(reader, pull, 1)()[0], _END)


class _End:
    """`iter(function, sentinel)` compares with `==`, which an array would answer item by item."""

    def __eq__(self, other: object) -> bool:
        return other is self


_END = _End()
