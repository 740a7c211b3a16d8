"""What `iter()` gives on a `StatefulDataLoader`."""

import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.compiler import is_dynamo_compiling

from headrace._core import torch_private
from headrace._engine.iterator import LoaderIterator
from headrace._resume.ranks import ranks_of, refuse_shared_order
from headrace._resume.run import Run
from headrace._resume.task_source import SavedPosition


class Pass(torch_private.IteratorBase):
    """One pass, with a place of its own. If another has used the loader since, it goes back there.

    A new one is made for each `iter()`, also where persistent workers keep one `LoaderIterator`.
    """

    def __init__(self, run: Run, dataset: object, skip: int, iterate: Callable[[], object]) -> None:
        self._run, self._data, self._skip = run, dataset, skip
        self._is_read_ahead = run.reads_ahead
        self._asked = 0
        self._start()
        self._iterator = cast(LoaderIterator, iterate())

    def __len__(self) -> int:
        lap = self.bookmark.position.lap
        return max(0, (lap.size if lap else len(self._iterator)) - self._skip)

    def __next__(self) -> Any:
        if is_dynamo_compiling():  # A compiled loop must not trace the engine.
            return torch.compiler.disable(self.__next__)()
        run = self._run
        if self._asked < 2 or run.reading is not self.bookmark or run.has_lost_epoch:
            self._prepare()
        if self._is_read_ahead:
            self.bookmark.held = self.bookmark.settle()
        if self.bookmark.position.lap:
            return self._next_in_lap()
        # Unlike the built-in `next`, this leaves no moment in which an interrupt loses the batch.
        return self._iterator.__next__()

    def close(self) -> None:
        self._iterator.close()

    @property
    def _owed(self) -> int:
        return lap.owed if (lap := self.bookmark.position.lap) else 0

    def _next_in_lap(self) -> Any:
        """Data that runs out starts again, in its next order."""
        bookmark, iterator = self.bookmark, self._iterator
        if owed := self._owed:
            warnings.warn(
                f"Reaching epoch {bookmark.position.seen.epoch} reads {owed} batches first, which "
                "may be slow. To go straight there, load a state.",
                RuntimeWarning,
                stacklevel=3,
            )
        while not bookmark.position.seen.finished:
            try:
                while self._owed:
                    iterator.__next__()
                return iterator.__next__()
            except StopIteration:
                last = bookmark.settle()
            if not last.batches:
                raise RuntimeError("batches_per_epoch cannot be reached: the data holds no batch")
            bookmark.position = last.moved_to(last.epoch + 1)._replace(
                errors=last.errors, started=True
            )
            self._run.take_up(bookmark, restarts=False)
            iterator.rewind(None)
        self._run.end(bookmark, is_read_ahead=self._is_read_ahead)
        raise StopIteration

    def _start(self) -> None:
        has_other_ranks = ranks_of(self._run, self._run.sampler).num_replicas > 1
        self.bookmark = self._run.start(self, self._skip, has_other_ranks)

    def _prepare(self) -> None:
        run, bookmark, iterator = self._run, self.bookmark, self._iterator
        if bookmark.reader is None:
            raise StopIteration
        if iterator.is_closed:
            return
        is_displaced, tasks = run.reading is not bookmark, cast(SavedPosition, iterator.tasks)
        name = run.name if run.name and run.name.holds_for_unread else bookmark.name
        if name and name is not bookmark.name and not (self._asked or is_displaced):
            if name.epoch == bookmark.position.seen.epoch:
                bookmark.name, bookmark.is_aside = name, False
            else:
                bookmark.reader = None
                self._start()
                iterator.rewind(iterator.reported_length)
        elif (is_displaced or run.has_lost_epoch) and tasks.take_up(bookmark):
            iterator.rewind(iterator.reported_length)
        if self._asked and not self._is_read_ahead:
            run.confirm(bookmark)
        if self._asked == 1 + self._is_read_ahead:
            # A look is let pass, since the loader may be about to go to a framework that splits it.
            refuse_shared_order(run, self._data)
        self._asked += 1
