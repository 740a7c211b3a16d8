"""Keeps a loader's seed and position, and decides which epoch comes next.

An epoch that is named is obeyed. A pass whose epoch is not named takes the next one, or goes on
from a state that was loaded.
"""

from dataclasses import dataclass

import torch

from headrace._core import seeds
from headrace._core.snapshots import SavedState
from headrace._resume.positions import Position
from headrace._resume.sampling import SamplerPass


@dataclass
class Bookmark:
    """Holds one pass's position. An outdated iterator moves a bookmark that nobody reads."""

    position: Position
    sampler_pass: SamplerPass | None = None

    def settle(self) -> Position:
        """Take the states that were left to be taken on demand."""
        if self.sampler_pass:
            self.position = self.sampler_pass.complete(self.position)
        workers = tuple(worker.settled() for worker in self.position.workers)
        self.position = self.position._replace(workers=workers)
        return self.position

    def __reduce__(self) -> tuple[object, ...]:
        return Bookmark, (self.settle().detached(),)


class PositionTracker:
    # Whether the run goes on from a state of version 1 or 2, whose decoder seeded each sample.
    seeds_samples = False

    def __init__(self, seed: int | None, save_every: int = 1) -> None:
        self.given_seed = self.seed = seed
        # Workers take a stream's state once in this many batches. With 0, only at its end.
        self.save_every = save_every
        self.bookmark = Bookmark(Position())
        # Whether no epoch has been named, loaded or begun.
        self.is_new = True
        self.named_epoch: int | None = None
        self._batches_when_named = 0
        # Whether the name also holds for an iterator that exists, but has not been read.
        self.renames_unread = False
        # How many batches the next pass leaves out.
        self.skip = 0
        # Whether the program itself calls a map-style dataset's `set_epoch`, and the last argument
        # if that was one whole number.
        self.has_told_dataset = False
        self.dataset_epoch: int | None = None
        # The dataset's and the sampler's states before they were first read in this process, and
        # whether to return there if the next position holds no later ones.
        self.first_state: SavedState | None = None
        self.first_sampler_state: SavedState | None = None
        self.has_read_dataset = self.has_read_sampler = self.goes_back = False

    @property
    def position(self) -> Position:
        return self.bookmark.position

    @property
    def is_chosen(self) -> bool:
        """Whether the program has said where the next pass starts, by an epoch or by a state."""
        return self.named_epoch is not None or self.position.restored

    def seed_from(self, generator: torch.Generator | None) -> int:
        """The seed. If there is none yet, it is drawn as torch's loader draws its own."""
        if self.seed is None:
            self.seed = seeds.draw(generator)
        return self.seed

    def name_epoch(self, epoch: int, *, renames_unread: bool = False) -> None:
        self.named_epoch, self._batches_when_named = epoch, self.position.batches
        self.is_new, self.renames_unread = False, renames_unread

    def load(self, position: Position, seed: int | None) -> None:
        self.bookmark, self.seed, self.goes_back = Bookmark(position), seed, True
        self._batches_when_named = 0
        if position.restored:  # An empty state says nothing of the epoch.
            self.named_epoch, self.is_new = None, False

    def current(self) -> Position:
        """The position that a state describes."""
        # A pass that goes on after the next epoch was named still has a place to lose.
        if self.named_epoch is not None and self._batches_when_named == self.position.batches:
            return self.upcoming()
        return self.bookmark.settle()

    def upcoming(self) -> Position:
        """The position at which the next pass starts."""
        position, named = self.bookmark.settle(), self.named_epoch
        if named is None and (position.started or position.finished):
            position = position.moved_to(position.epoch + 1)
        elif named is not None and (position.started or named != position.epoch):
            position = position.moved_to(named)
        if self.skip:
            batches = position.batches + self.skip
            position = position._replace(batches=batches, restored=True, loaded_checksum=None)
        return position

    def start(self, position: Position, sampler_pass: SamplerPass | None) -> Bookmark:
        """Begin a pass. A loaded position is not used up until the pass is read."""
        bookmark = Bookmark(position._replace(started=not position.restored), sampler_pass)
        self.bookmark, self.named_epoch, self.skip, self.is_new = bookmark, None, 0, False
        return bookmark


def tracker_of(loader: object) -> PositionTracker | None:
    """The tracker of a `StatefulDataLoader`, or None for any other object."""
    tracker: PositionTracker | None = getattr(loader, "_headrace_tracker", None)
    return tracker
