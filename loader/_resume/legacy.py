"""The classes that a pickled `StatefulDataLoader` or sampler of release 0.1.0 names."""

import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

from headrace._core.snapshots import SavedState
from headrace._resume import positions
from headrace._resume.tracker import Bookmark, PositionTracker


class Run(SimpleNamespace):
    """A loader's seed and position."""


class Position(SimpleNamespace):
    pass


class Heard(NamedTuple):
    epoch: int = 0
    calls: int = 0


class _Ear:
    """Stood among a sampler's attributes as its `set_epoch`, and counted the calls."""

    epoch: int | None = None
    calls = 0
    _sampler: Any = None

    def __call__(self, epoch: int, *others: object, **keywords: object) -> object:
        if (sampler := self._sampler) is None:
            return None
        method = inspect.getattr_static(type(sampler), "set_epoch")
        return method.__get__(sampler, type(sampler))(epoch, *others, **keywords)


def converted(run: Run, samplers: list[object]) -> PositionTracker:
    """Convert a run, and take the stand-ins for `set_epoch` off its loader's samplers."""
    old = run._unread or run.position
    tracker = PositionTracker(run.seed)
    tracker.skip, tracker.is_new = run.skip, False
    tracker.bookmark = Bookmark(
        positions.Position(
            old.epoch,
            old.batches,
            old.errors,
            old.finished,
            sampler=old.sampler and SavedState.of(old.sampler, old.batches),
            history=old.history,
            indices=old.latest,
            loaded_checksum=old.saved_checksum,
            workers=tuple(
                each._replace(saved=each.saved and SavedState.of(each.saved, *each[:2]))
                for each in old.streams
            ),
            turn=old.turn,
            started=old.started,
            restored=old.restored,
            sampler_reads=old.pulls,
        )
    )
    if old.chosen and not old.started:
        tracker.name_epoch(old.epoch)
    for sampler in samplers:
        if isinstance(ear := getattr(sampler, "set_epoch", None), _Ear):
            del vars(sampler)["set_epoch"]
            if ear.calls > max(0, run._heard.calls):  # it was told an epoch after the last pass
                tracker.name_epoch(getattr(ear._sampler, "epoch", ear.epoch) or 0)
    return tracker
