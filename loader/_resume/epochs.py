"""Which epoch comes next. Frameworks tell the sampler, not the loader, and each in its own way."""

from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from headrace import _torch
from headrace._resume.position import Position
from headrace._resume.sampling import chain, may_carry


class Run:
    """A loader's seed and position."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.position = Position()
        self.skip = 0  # batches that the next `iter()` leaves out
        self.has_delivered = False  # since the loader was made, or a state was loaded
        self._seen = 0  # the sampler's epoch, when last looked at
        self._next_count: int | None = None
        self._unread: Position | None = None  # a loaded position, until a batch is asked for

    def move(self, position: Position, loader: DataLoader[Any]) -> None:
        self.position = position
        self._seen = samplers_epoch(loader)
        self._unread = None

    def at_epoch(self, epoch: int) -> Position:
        position = self.position
        if position.started or position.epoch != epoch:
            position = position.moved_to(epoch)
        position.chosen = True
        return position

    def upcoming(self, loader: DataLoader[Any]) -> Position:
        told, position = samplers_epoch(loader), self.position
        # Fabric and accelerate count from 0 again after a restart, so one more means "the next".
        counts_on, self._next_count = told == self._next_count, told + 1
        if self._unread is not None and not _is_cut_short(self._unread, told):
            return _copy(self._unread)  # Lightning may drop its first iterator unread
        if told != self._seen and not counts_on:
            position = self.at_epoch(told)
        elif position.started or (position.finished and not position.chosen):
            position = position.moved_to(position.epoch + 1)
        if self.skip:
            position = replace(position, batches=position.batches + self.skip, restored=True)
            position.sampler = position.latest = position.saved_checksum = None
            self.skip = 0
        return position

    def start(self, position: Position, loader: DataLoader[Any]) -> None:
        self.move(position, loader)
        if position.restored:
            self._unread = _copy(position)
        position.started, position.restored = True, False

    def first_read(self, loader: DataLoader[Any], *, told_since_iter: bool) -> bool:
        """Whether to begin again, at another epoch.

        Given an end-of-epoch checkpoint, Lightning loads no state, and names the epoch only after
        it has called `iter()`.
        """
        loaded, self._unread = self._unread, None
        if not told_since_iter:
            return False
        told = self._seen = samplers_epoch(loader)
        self._next_count = told + 1
        if told == self.position.epoch or (loaded and not _is_cut_short(loaded, told)):
            return False
        self.position = self.at_epoch(told)
        return True


class EpochNote:
    """The `set_epoch` of a sampler that had none: it keeps what a framework says."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


def listen_for_epochs(loader: DataLoader[Any]) -> None:
    """Put an `EpochNote` where frameworks look, though never on a sampler of the user's class."""
    sampler = _torch.index_sampler(loader)
    links = chain(sampler)
    listeners = []
    if not (may_carry(sampler) or any(hasattr(link, "set_epoch") for link in links)):
        listeners.append(links[-1])
    is_unused = not any(link is loader.sampler for link in links)
    if is_unused or isinstance(loader.dataset, IterableDataset):
        listeners.append(loader.sampler)  # torch's placeholder
    for listener in listeners:
        if hasattr(listener, "__dict__"):
            listener.set_epoch = EpochNote()


def notes(loader: DataLoader[Any]) -> list[EpochNote]:
    links = *chain(_torch.index_sampler(loader)), loader.sampler
    methods = (getattr(link, "set_epoch", None) for link in links)
    return [method for method in methods if isinstance(method, EpochNote)]


def samplers_epoch(loader: DataLoader[Any]) -> int:
    """What `set_epoch` last told a note, or else a sampler that keeps it as torch's does."""
    for note in notes(loader):
        if note.epoch is not None:
            return int(note.epoch)
    for link in chain(_torch.index_sampler(loader)):
        if hasattr(link, "set_epoch") and isinstance(getattr(link, "epoch", None), int):
            return int(link.epoch)
    return 0


def _is_cut_short(loaded: Position, told: int) -> bool:
    """Whether the trainer counts an epoch as over, in which the loader has batches left."""
    return loaded.batches > 0 and told > loaded.epoch


def _copy(position: Position) -> Position:
    return replace(position, streams=list(position.streams))
