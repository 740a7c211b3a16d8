"""Which epoch comes next. Frameworks tell the sampler, not the loader, and each in its own way."""

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from headrace._resume.listening import Heard, heard, listen_for_epochs
from headrace._resume.position import Position


class Run:
    """A loader's seed and position."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.position = Position()
        self.skip = 0  # batches that the next `iter()` leaves out
        self.has_delivered = False  # since the loader was made, or a state was loaded
        self._heard = Heard()  # when last looked at
        self._was_named = False  # whether anyone gave the current pass its epoch
        # Fabric and accelerate count from 0 again after a restart. While their count is not the
        # epoch, this is the number that means "the next".
        self._next_count: int | None = None
        self._unread: Position | None = None  # a loaded position, until a batch is asked for

    def catch_up(self, loader: DataLoader[Any]) -> None:
        self._heard = heard(loader)

    def expect_a_call(self) -> None:
        """The epoch will be told before the next `iter()`, perhaps to a sampler that is new."""
        self._heard = self._heard._replace(calls=-1)

    def move(self, position: Position, loader: DataLoader[Any]) -> None:
        self.position = position
        self.catch_up(loader)
        self._unread = None

    def at_epoch(self, epoch: int) -> Position:
        position = self.position
        if position.started or position.epoch != epoch:
            position = position.moved_to(epoch)
        position.chosen = True
        return position

    def upcoming(self, loader: DataLoader[Any]) -> Position:
        now = heard(loader)
        told, is_told = now.epoch, now != self._heard
        position = self._choose(told, is_told)
        self._was_named = is_told
        if is_told or not self.position.started:
            self._next_count = None if told == position.epoch else told + 1
        return position

    def start(self, position: Position, loader: DataLoader[Any]) -> None:
        listen_for_epochs(loader)  # the sampler may have been swapped
        self.move(position, loader)
        if position.restored:
            self._unread = _copy(position)
        position.started, position.restored = True, False

    def first_read(self, loader: DataLoader[Any]) -> bool:
        """Whether to begin again, at another epoch.

        Given an end-of-epoch checkpoint, Lightning loads no state, and names the epoch only after
        it has called `iter()`.
        """
        loaded, self._unread = self._unread, None
        if (now := heard(loader)) == self._heard:
            return False
        told, self._heard = now.epoch, now
        self._next_count, self._was_named = None, True
        if told == self.position.epoch or (loaded and not _is_cut_short(loaded, told)):
            return False
        self.position = self.at_epoch(told)
        return True

    def _choose(self, told: int, is_told: bool) -> Position:
        if self._unread is not None and not _is_cut_short(self._unread, told):
            return _copy(self._unread)  # Lightning may drop its first iterator unread
        position = self.position
        # The same number again undoes a look at the data. After more than a look it means "the
        # next", since accelerate repeats its number after a `break`.
        was_a_look = position.started and (not self._was_named or position.batches <= 1)
        undoes = is_told and was_a_look and self._next_count is None
        counts_on = self._next_count in (told, told + 1)
        if undoes or (told != self._heard.epoch and not counts_on):
            position = self.at_epoch(told)
        elif position.started or (position.finished and not position.chosen):
            position = position.moved_to(position.epoch + 1)
        if self.skip:
            position = replace(position, batches=position.batches + self.skip, restored=True)
            position.sampler = position.latest = position.saved_checksum = None
            self.skip = 0
        return position


def _is_cut_short(loaded: Position, told: int) -> bool:
    """Whether the trainer counts an epoch as over, in which the loader has batches left."""
    return loaded.batches > 0 and told > loaded.epoch


def _copy(position: Position) -> Position:
    return replace(position, streams=list(position.streams))
