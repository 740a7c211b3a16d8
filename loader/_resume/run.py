"""A loader's seed and place, and the rules by which passes move that place.

A pass starts at the epoch that was named, else at the state that was loaded, else at the epoch
after the last pass that counted. A pass is a *look* until its reader comes back for a second
batch. A look counts only where nothing can fall out of step: on one rank, in a program that names
no epoch, with no state waiting and no other pass under way.
"""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from headrace._config import Config
from headrace._core import seeds
from headrace._core.sources import SavedState
from headrace._resume.positions import Lap, Position
from headrace._resume.sampling import SamplerPass
from headrace.samplers._ranks import Claim

_MOST_LOOKS = 10


@dataclass(eq=False)
class NamedEpoch:
    """One call of `set_epoch`."""

    epoch: int
    # A sampler's call also holds for an iterator that exists and has not been read, as in torch.
    holds_for_unread: bool = False


@dataclass(eq=False)
class Bookmark:
    """The position of one pass, or of a state that was loaded."""

    position: Position
    name: NamedEpoch | None = None
    is_look: bool = False
    # A look that does not count, and that nobody chose a start for. It leaves no trace.
    is_aside: bool = False
    is_loaded: bool = False
    # The pass's iterator, until it has run out.
    reader: weakref.ref[Any] | None = None
    sampler_pass: SamplerPass | None = None
    # While a framework has read a batch ahead, the position before that batch.
    held: Position | None = None

    @property
    def is_running(self) -> bool:
        return self.reader is not None and self.reader() is not None

    @property
    def weight(self) -> int:
        """How sure it is that this pass is the training loop's."""
        return self.is_running + (not self.is_look)

    def settle(self) -> Position:
        """Take the states that were left to be taken on demand."""
        if self.sampler_pass:
            self.position = self.sampler_pass.complete(self.position)
        if self.position.workers:
            workers = tuple(worker.settled() for worker in self.position.workers)
            self.position = self.position._replace(workers=workers)
        return self.position

    def __getstate__(self) -> dict[str, Any]:
        position, held = self.settle().detached(), self.held and self.held.detached()
        return vars(self) | {
            "position": position,
            "held": held,
            "reader": None,
            "sampler_pass": None,
        }


class Run:
    """A loader and the copies that a framework makes of it share one of these."""

    # Whether it goes on from a state of version 1 or 2, and so keeps that release's draws.
    is_old = False
    # Whether the seed came with another rank's state.
    has_borrowed_seed = False

    # A framework sets these. `seed_order` is called with the sampler before each pass.
    framework_ranks = Claim()
    shares_draws = False  # all ranks read one stream, and each keeps a part of it
    reads_ahead = False
    seed_order: Callable[[Run, Any], None] | None = None
    sampler: Any = None  # the loader's batch sampler, or else its sampler
    # The pass that read the sampler and the dataset last, and the one before it.
    reading: Bookmark
    before: Bookmark
    _counted: Bookmark
    _passes: tuple[Bookmark, ...]  # The one that was read last comes last.

    def __init__(self, config: Config) -> None:
        self.given_seed = self.seed = None if config.seed is None else int(config.seed)
        self.given_ranks = Claim.checked(config.rank, config.num_replicas)
        # Workers take a stream's state once in this many batches. With 0, only at its end.
        self.save_every = int(config.snapshot_every_n_steps or 0)
        self.name: NamedEpoch | None = None
        self._named_at: tuple[Bookmark, int] | None = None
        self._names_epochs = False
        self._looks = 0
        # Whether the program itself calls a map-style dataset's `set_epoch`, and the last argument
        # if that was one whole number.
        self.has_told_dataset = False
        self.dataset_epoch: int | None = None
        # Whether another loader has given the dataset another epoch.
        self.has_lost_epoch = False
        # The dataset's and the sampler's states before they were first read in this process.
        self.first_states: dict[str, SavedState | None] = {}
        size = config.batches_per_epoch
        self._first = Position(lap=Lap(int(size)) if size else None)
        self._return_to(Bookmark(self._first))

    @property
    def is_chosen(self) -> bool:
        """Whether the program has said where the next pass starts, by an epoch or by a state."""
        return self.name is not None or self._counted.is_loaded

    @property
    def is_new(self) -> bool:
        return not (self.is_chosen or self._counted.position.started)

    def seed_from(self, generator: torch.Generator | None) -> int:
        """The seed. If there is none yet, it is drawn as torch's loader draws its own."""
        if self.seed is None:
            self.seed = seeds.draw(generator)
        return self.seed

    def name_epoch(self, epoch: int, *, holds_for_unread: bool = False) -> None:
        last = self.reading
        if last.is_look and last.position.seen.batches and epoch != last.position.seen.epoch:
            self._counted = self._counted if last.is_aside else last  # It was a short epoch.
        self.name, self._names_epochs, self._looks = NamedEpoch(epoch, holds_for_unread), True, 0
        followed = self._followed()
        self._named_at = followed, followed.position.seen.batches

    def load(self, position: Position | None) -> None:
        """None is a fresh start, which says nothing of the epoch."""
        if position is not None:
            self.name = None
        start = position or self._first._replace(restored=True)
        self._return_to(Bookmark(start, is_loaded=bool(position)))
        self._named_at = self.reading, 0

    def handed_over(self) -> Run:
        """The run of a framework's loader. Earlier passes do not count, as ranks differ in them."""
        run = copy.copy(self)
        run._return_to(self._counted if self._counted.is_loaded else Bookmark(self._first))
        run._named_at = run.reading, run.reading.position.seen.batches
        run.reading = self.reading if self.reading.position.started else run.reading
        return run

    def current(self) -> Position:
        """The position that a state describes."""
        followed = self._followed()
        # A pass that goes on after the next epoch was named still has a place to lose.
        if self.name and self._named_at == (followed, followed.position.seen.batches):
            return self.upcoming()
        return followed.held or followed.settle()

    def upcoming(self) -> Position:
        """The position at which the next pass starts."""
        position = self._counted.settle()
        epoch, _, finished = position.seen
        if self.name is None and (position.started or finished):
            return self._moved(position, epoch + 1)
        if self.name and (position.started or self.name.epoch != epoch):
            return self._moved(position, self.name.epoch)
        return position

    def start(self, reader: object, skip: int, has_other_ranks: bool) -> Bookmark:
        """Begin a pass, at the earliest with batch number `skip`."""
        position, counted = self.upcoming(), self._counted
        # After a `break` the dataset stays wherever it was left. Otherwise a look is undone.
        was_cut = counted.position.started and not counted.position.finished
        if self.reading is not counted and not was_cut:
            position = position._replace(restored=True)
        if lap := position.lap:
            position = self._at_batch(lap, lap.epoch, skip) if skip > lap.batches else position
            # After a resume, the checkpoint is the earliest place that is known of its epoch.
            if not (skip or (lap.batches and lap.start)):
                position = position._replace(lap=lap._replace(start=position))
        elif skip > position.batches:
            position = position._replace(batches=skip, restored=True, is_skipped=True)
            position = position._replace(indices=None, loaded_checksum=None)
        is_inside = any(each.is_running and not each.is_look for each in self._passes[-2:])
        counts = not (self.is_chosen or self._names_epochs or has_other_ranks or is_inside)
        is_aside = not (counts or self.is_chosen)
        bookmark = Bookmark(position._replace(started=True), self.name, True, is_aside)
        bookmark.reader = weakref.ref(reader)
        if self.name and self._passes[-1].name is not self.name:
            self._passes = ()  # A pass with a new name is no part of an earlier one.
        self.take_up(bookmark, restarts=True)
        self._counted = bookmark if counts else counted
        self._looks = 0 if counts else self._looks + 1
        if self._looks == _MOST_LOOKS:
            warnings.warn(
                "next(iter(loader)) is a look at the data, and gives the same batch each time. "
                "To get one batch after another, keep the iterator.",
                RuntimeWarning,
                stacklevel=4,
            )
        return bookmark

    def take_up(self, bookmark: Bookmark, *, restarts: bool) -> None:
        """Make it the pass that reads the sampler and the dataset."""
        self.before, self.has_lost_epoch = self.reading, False
        last = self.before.settle()
        if restarts and last.started:  # Every pass has moved a sampler that carries a generator.
            bookmark.position = bookmark.position._replace(history=last.history_after)
        self.reading = bookmark
        self._follow(bookmark)

    def confirm(self, bookmark: Bookmark) -> None:
        """The pass is no look. It uses up the epoch's name, and the next pass follows it."""
        bookmark.is_look = bookmark.is_aside = False
        self._counted, self._looks = bookmark, 0
        if self.name is bookmark.name:
            self.name = None
        self._follow(bookmark)

    def end(self, bookmark: Bookmark, *, is_read_ahead: bool) -> None:
        bookmark.held = None
        if not is_read_ahead:
            self.confirm(bookmark)
            bookmark.reader = None

    def _moved(self, position: Position, epoch: int) -> Position:
        if (lap := position.lap) is None:
            return position.moved_to(epoch)
        if epoch == lap.epoch + 1 and (position.started or lap.batches) and not lap.owed:
            position = position.detached()._replace(lap=Lap(lap.size, epoch), errors=0)
        elif epoch == lap.epoch and lap.start:
            position = lap.start
        else:
            return self._at_batch(lap, epoch, 0)
        return position._replace(started=False, restored=True)

    def _at_batch(self, lap: Lap, epoch: int, batches: int) -> Position:
        """Where whole epochs of `batches_per_epoch` would have led."""
        total = epoch * lap.size + batches
        try:
            order, done = divmod(total, len(self.sampler)) if total else (0, 0)
        except (TypeError, ZeroDivisionError):
            return Position(lap=Lap(lap.size, epoch, batches, owed=total), restored=True)
        return Position(order, done, lap=Lap(lap.size, epoch, batches), restored=True)

    def _return_to(self, bookmark: Bookmark) -> None:
        self.reading = self.before = self._counted = bookmark
        self._passes = (bookmark,)

    def _follow(self, bookmark: Bookmark) -> None:
        if self._passes[-1:] != (bookmark,):
            others = [each for each in self._traces() if each is not bookmark]
            self._passes = (*others[-2:], bookmark)

    def _traces(self) -> list[Bookmark]:
        return [each for each in self._passes if each.is_running or not each.is_aside]

    def _followed(self) -> Bookmark:
        """The pass that was read last, unless it has only interrupted one that is still running."""
        *earlier, last = self._traces() or [self._counted]
        is_inside = earlier and earlier[-1].is_running and earlier[-1].weight > last.weight
        return earlier[-1] if is_inside else last


def run_of(loader: object) -> Run | None:
    """The run of a `StatefulDataLoader`, or None for any other object."""
    run: Run | None = getattr(loader, "_headrace_run", None)
    return run
