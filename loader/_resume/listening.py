"""Hears what a framework or a training loop tells the sampler with `set_epoch`."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from headrace import _torch
from headrace._resume.sampling import chain, is_stock, may_carry
from headrace._snapshots import keeps_state


class _Heard(int):
    """An epoch that the loader has seen. `set_epoch` replaces it, even with an equal number."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class Listener:
    def __init__(self) -> None:
        self.epoch = 0  # the sampler's, when last looked at

    def is_told(self, loader: DataLoader[Any]) -> bool:
        """Whether the sampler has been given an epoch since `catch_up`."""
        if (keeper := _keeper(loader)) is None:
            return False
        replaced = isinstance(self.epoch, _Heard) and not isinstance(keeper.epoch, _Heard)
        return replaced or bool(keeper.epoch != self.epoch)

    def catch_up(self, loader: DataLoader[Any]) -> None:
        self.epoch = samplers_epoch(loader)
        keeper = _keeper(loader)
        if keeper is None:
            self.epoch = _Heard(self.epoch)
        elif is_stock(keeper) or _is_safe_to_mark(keeper):
            self.epoch = keeper.epoch = _Heard(self.epoch)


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
    keeper = _keeper(loader)
    return 0 if keeper is None else int(keeper.epoch)


def _keeper(loader: DataLoader[Any]) -> Any:
    """A note that has been told an epoch, or else a sampler that keeps it as torch's does."""
    for note in notes(loader):
        if note.epoch is not None:
            return note
    for link in chain(_torch.index_sampler(loader)):
        if hasattr(link, "set_epoch") and isinstance(getattr(link, "epoch", None), int):
            return link
    return None


def _is_safe_to_mark(keeper: Any) -> bool:
    # In a state that the user saves, `_Heard` would not load with `weights_only`.
    return "epoch" in getattr(keeper, "__dict__", ()) and not keeps_state(keeper)
