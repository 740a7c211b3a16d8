"""Where a run stands: what has been delivered, whatever has been prefetched."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from typing import Any

from headrace._messages import Progress
from headrace._snapshots import Snapshot

# The epoch and the number of pulls, for each earlier pass over a sampler.
History = tuple[tuple[int, int], ...]


@dataclass
class Position:
    epoch: int = 0
    batches: int = 0
    errors: int = 0
    finished: bool = False  # the epoch's last batch has been delivered

    # Map-style datasets.
    sampler: Snapshot | None = None
    # None unless the sampler may carry something from one epoch to the next.
    history: History | None = None
    latest: Any = None  # the indices of the last batch
    saved_checksum: int | None = None

    # Iterable datasets.
    streams: list[Progress] = field(default_factory=list)
    turn: int = 0

    # These are not saved.
    started: bool = False  # an iterator has been made for it
    chosen: bool = False  # by `set_epoch`, so that it is not left even if finished
    restored: bool = False  # from a state, which the sampler has yet to catch up with
    pulls: int = 0

    @property
    def checksum(self) -> int | None:
        """Tells whether a replay has reached the same batch, where indices are plain values."""
        if self.latest is None:
            return self.saved_checksum
        return checksum(self.latest)

    def moved_to(self, epoch: int) -> Position:
        """The start of another epoch, with whatever the sampler or the streams take into it."""
        history = self.history
        if history is not None and self.pulls:
            history += ((self.epoch, self.pulls),)
        at_boundary = self.finished or not self.batches
        # `iter()` moves a sampler on, and its state, unlike a stream's, is loaded only to resume.
        keeps_sampler = self.finished or not (self.batches or self.started)
        return Position(
            epoch,
            sampler=self.sampler if keeps_sampler else None,
            history=history,
            streams=[Progress(snapshot=s.snapshot) for s in self.streams] if at_boundary else [],
            restored=self.restored,
        )


def checksum(indices: Any) -> int | None:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    values = indices if isinstance(indices, list | tuple) else [indices]
    if not all(isinstance(value, str) or hasattr(value, "__index__") for value in values):
        return None
    return zlib.crc32(" ".join(map(format, values)).encode())
