"""Where a run stands. Only delivered batches count, whatever has been prefetched."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

from headrace._core.messages import Progress
from headrace._core.sources import SavedState

# For each earlier pass over a sampler: its epoch, and how many times the sampler was read.
History = tuple[tuple[int, int], ...]


class Lap(NamedTuple):
    """An epoch of `batches_per_epoch`. The position beside it counts passes over the data."""

    size: int
    epoch: int = 0
    batches: int = 0
    # The batches to read and throw away first, where only that leads to the epoch.
    owed: int = 0
    start: Position | None = None  # where it began; this is not saved

    def advanced(self) -> Lap:
        owes = self.owed > 0
        return self._replace(batches=self.batches + (not owes), owed=self.owed - owes)


class Seen(NamedTuple):
    """A position as the program counts it."""

    epoch: int
    batches: int
    finished: bool


class Position(NamedTuple):
    epoch: int = 0
    batches: int = 0
    errors: int = 0  # samples that `on_error` has let pass in this epoch
    finished: bool = False  # the epoch's last batch has been delivered

    sampler: SavedState | None = None
    # Kept only for a sampler whose order may depend on its earlier passes.
    history: History | None = None
    # The indices of the last batch, or else their checksum from a loaded state.
    indices: Any = None
    loaded_checksum: int | None = None

    # One entry for each worker, if the dataset is a stream or keeps a state.
    workers: tuple[Progress, ...] = ()
    turn: int = 0  # the worker whose batch is next

    lap: Lap | None = None
    # The rest is not saved.
    started: bool = False  # it is that of a pass, and not of a loaded state
    restored: bool = False  # the sampler and the dataset have yet to be put there
    is_skipped: bool = False  # its batches were left out, and may be more than the epoch has
    sampler_reads: int = 0  # in this epoch, with those for batches that were only prefetched

    @property
    def checksum(self) -> int | None:
        """Tells whether a replay has reached the same batch."""
        return self.loaded_checksum if self.indices is None else checksum(self.indices)

    @property
    def seen(self) -> Seen:
        if lap := self.lap:
            return Seen(lap.epoch, lap.batches, lap.batches >= lap.size)
        return Seen(self.epoch, self.batches, self.finished)

    @property
    def is_midway(self) -> bool:
        return self.batches > 0 and not self.finished

    @property
    def history_after(self) -> History | None:
        if self.history is None or not self.sampler_reads:
            return self.history
        return *self.history, (self.epoch, self.sampler_reads)

    def detached(self) -> Position:
        """Without its ties to a running dataset, so that it can be copied or pickled."""
        return self._replace(workers=tuple(each._replace(save_now=None) for each in self.workers))

    def moved_to(self, epoch: int) -> Position:
        """The start of another epoch, with the states that are carried over into it."""
        # A state from the middle of a pass would make the new epoch start in its middle.
        sampler_is_midway = not self.finished and (self.batches or self.started)
        stream_is_midway = not self.finished and any(worker.batches for worker in self.workers)
        workers = tuple(Progress(saved=_carried_over(worker.saved)) for worker in self.workers)
        return Position(
            epoch,
            sampler=None if sampler_is_midway else _carried_over(self.sampler),
            history=self.history_after,
            workers=() if stream_is_midway else workers,
            lap=self.lap,
            restored=self.restored,
        )


def checksum(indices: Any) -> int | None:
    """The CRC-32 of a batch's indices. None unless they are integers or strings."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    values = indices if isinstance(indices, list | tuple) else [indices]
    if not all(isinstance(value, str) or hasattr(value, "__index__") for value in values):
        return None
    return zlib.crc32(" ".join(map(format, values)).encode())


def _carried_over(saved: SavedState | None) -> SavedState | None:
    return saved and SavedState(saved.frozen)
