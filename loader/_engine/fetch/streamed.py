"""Reads an iterable dataset."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from headrace._config import Config
from headrace._core import context
from headrace._core.context import BatchContext, SampleContext
from headrace._core.errors import FailedSample, Outlasting
from headrace._core.messages import Begin, Progress, add_note
from headrace._core.own_draws import awaited_by
from headrace._core.sources import END, SavedState, Source, fingerprint
from headrace._engine.fetch.samples import Pending, SampleLoader
from headrace._engine.fetch.tasks import StreamReader, TaskLanes

# A batch's fingerprint is that of its last few samples.
_CHECKED_SAMPLES = 3


class Streamed(Source[list[Any] | Exception]):
    """One pass over a stream, with a batch for each read.

    A sample's index is its position in this worker's stream.
    """

    def __init__(
        self,
        config: Config,
        loader: SampleLoader,
        begin: Begin,
        new_batch: Callable[[int], BatchContext],
    ) -> None:
        super().__init__(config.dataset)
        self._config = config
        self._loader = loader
        self._begin = begin
        self._new_batch = new_batch
        self._reader: StreamReader | None = None
        self._checksum: int | None = None
        self._has_reported_end = False
        self._target = target = begin.progress or Progress()
        self.reset(begin.epoch, target.saved)
        reached = target if target.ended else target.saved or Progress()
        self.reads, self._samples, self._ended = reached.batches, reached.samples, target.ended
        self._began_from_state = target.saved is not None

    def start(self, indices: Any) -> tuple[BatchContext, Pending] | None:
        """None at the end of the stream."""
        self._size = len(indices) if self._config.batched else 1
        target, self._target = self._target, Progress()
        self.replay(target.batches, target)
        if (items := self.read()) is END:
            return None
        if isinstance(items, Exception):
            raise items
        if self._loader.lanes and (self._reader or self._loader.prepares):
            return self._batch, self._loader.start(self._batch, items, range(len(items)))
        return self._batch, lambda: items

    def read(self) -> list[Any] | Exception:
        if self._ended:
            return END  # type: ignore[no-any-return]
        self._batch = self._new_batch(self.reads)
        return super().read()

    def progress(self) -> Progress | None:
        """How far the stream has been read, if the trainer wants to know."""
        if self._begin.progress is None:
            return None
        progress = Progress(self.reads, self._samples, self._ended, checksum=self._checksum)
        if not self.has_state or (not self._ended and self._has_flawed_state):
            return progress
        save, every = partial(self._state_at, self.reads), self._begin.save_every
        if not (self._config.num_workers or self._reader):
            return progress._replace(save_now=save)
        if self._ended:  # The tasks that were sent ahead each report the end again.
            is_due, self._has_reported_end = not self._has_reported_end, True
        else:
            is_due = every > 0 and (self.reads - 1) % every == 0
        return progress._replace(saved=save()) if is_due else progress

    def substitute(self, batch: BatchContext, slot: int) -> None:
        """Reading on would shorten the stream, and put ranks out of step."""

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    @cached_property
    def _has_flawed_state(self) -> bool:
        """This is first asked after a batch, since a dataset may make its source in `__iter__`."""
        return bool(self._begin.quirks and self._begin.quirks.state_flaw(self.holder))

    def _state_at(self, reads: int) -> SavedState | None:
        """None if a later batch has been begun, and has not been delivered."""
        return self.state(self._samples) if reads == self.reads else None

    def _open(self) -> Any:
        self.close()
        self._samples, self._ended = 0, False
        if isinstance(self._loader.lanes, TaskLanes):
            self._reader = self._loader.lanes.reader(self.holder)
            return self._reader.iterator
        if self._begin.quirks and self._config.on_error != "raise":
            return self._begin.quirks.outlast_errors(self.holder, iter(self.holder))
        return iter(self.holder)

    def _read(self, number: int) -> Any:
        batch, size, self._checksum = self._batch, self._size, None
        batch.indices = range(self._samples, self._samples + size)
        try:
            items = self._pull(batch, size)
        except Exception as error:  # It is delivered in the batch's place, so a replay passes it.
            return error
        if self._ended and self._began_from_state and self._begin.quirks:
            self._began_from_state = False
            self._begin.quirks.forget_state(self.holder)
        self._samples += len(items)
        fails = batch.has_losses and self._config.on_error == "raise"
        if not items or (self._config.drop_last and len(items) < size and not fails):
            return END
        if self._begin.progress and (not self.has_state or self._has_flawed_state):
            self._checksum = fingerprint(items[-_CHECKED_SAMPLES:])
        return items

    def _is_at(self, expected: Progress) -> bool:
        return self._samples == expected.samples and expected.checksum in (None, self._checksum)

    def _pull(self, batch: BatchContext, size: int) -> list[Any]:
        items: list[Any] = []
        place = SampleContext(batch, 0, items)
        context.current.set(place)
        iterator = self._awaited(self._reader, place) if self._reader else self.iterator
        prepares = self._loader.prepares and not self._loader.lanes
        if self._config.decoder and self._loader.lanes and not self._reader:
            iterator = iter(partial(place.run, next, iterator), _STOP)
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
        items = self.iterator.generator if isinstance(self.iterator, Outlasting) else self.iterator
        has_died = inspect.isasyncgen(items) or (inspect.isgenerator(items) and not items.gi_frame)
        if self._config.on_error != "raise" and has_died:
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
            item = anext(reader.iterator, _STOP)
            return await (awaited_by(place.run, item) if self._config.decoder else item)

        return iter(lambda: self._loader.gather(reader, pull, 1)()[0], _STOP)


class _Stop:
    """`iter(function, sentinel)` compares with `==`, which an array would answer item by item."""

    def __eq__(self, other: object) -> bool:
        return other is self


_STOP = _Stop()
