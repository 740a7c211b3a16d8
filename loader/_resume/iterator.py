"""The iterator of a `StatefulDataLoader`."""

import weakref
from typing import Any

from torch.utils.data.dataloader import DataLoader

from headrace._pipeline.iterator import LoaderIterator
from headrace._resume.task_source import SavedPosition


class StatefulIterator(LoaderIterator):
    """Heeds a sampler's `set_epoch` up to the first `next()`, as torch does without workers."""

    _tasks: SavedPosition

    def _is_outdated(self) -> bool:
        return super()._is_outdated() or self._tasks.needs_new_workers()

    def _begin(self, loader: DataLoader[Any]) -> None:
        super()._begin(loader)
        # The reference is weak, since a loader holds its persistent iterator.
        self._unread: weakref.ref[DataLoader[Any]] | None = weakref.ref(loader)

    def _next(self) -> Any:
        if self._unread is not None:
            if (
                self._tasks.is_renamed()
                and not self._closed
                and (loader := self._unread()) is not None
            ):
                self.rewind(loader)
            self._unread = None
        return super()._next()
