"""Hears what a framework or a training loop tells the sampler with `set_epoch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from headrace import _torch
from headrace._resume.sampling import chain, is_stock, may_carry
from headrace._snapshots import keeps_state


class Heard(NamedTuple):
    epoch: int = 0
    calls: int = 0  # by which the same epoch can be heard twice


class _Ear:
    """Stands as a sampler's `set_epoch`. It calls that of the sampler's class, if there is one."""

    epoch: int | None = None  # kept here only for a sampler that keeps none
    calls = 0

    def __init__(self, sampler: Any = None) -> None:
        self._sampler = sampler

    def __call__(self, epoch: int, *others: Any, **keywords: Any) -> Any:
        self.calls += 1
        if self._sampler is not None:
            return type(self._sampler).set_epoch(self._sampler, epoch, *others, **keywords)
        self.epoch = epoch
        return None


def listen_for_epochs(loader: DataLoader[Any]) -> None:
    """Listen where frameworks call. A sampler of the user's class gains no method that it lacks."""
    sampler = _torch.index_sampler(loader)
    links = chain(sampler)
    deaf = []
    if not (may_carry(sampler) or any(hasattr(link, "set_epoch") for link in links)):
        deaf.append(links[-1])
    is_unused = not any(link is loader.sampler for link in links)
    if is_unused or isinstance(loader.dataset, IterableDataset):
        deaf.append(loader.sampler)  # torch's placeholder
    for link in deaf:
        if hasattr(link, "__dict__"):
            vars(link).setdefault("set_epoch", _Ear())
    keeper = _keeper(loader)
    # The state of a user's sampler may be all of its attributes.
    is_safe = hasattr(keeper, "__dict__") and (is_stock(keeper) or not keeps_state(keeper))
    if is_safe and hasattr(type(keeper), "set_epoch"):
        vars(keeper).setdefault("set_epoch", _Ear(keeper))


def heard(loader: DataLoader[Any]) -> Heard:
    ears = _ears(loader)
    told = (each.epoch for each in (*ears, _keeper(loader)) if each is not None)
    epoch = next((epoch for epoch in told if epoch is not None), 0)
    return Heard(int(epoch), sum(ear.calls for ear in ears))


@contextmanager
def unheard(loader: DataLoader[Any]) -> Iterator[None]:
    """For the loader's own calls, which another loader over this sampler must not take as told."""
    before = [(ear, ear.epoch, ear.calls) for ear in _ears(loader)]
    try:
        yield
    finally:
        for ear, epoch, calls in before:
            ear.epoch, ear.calls = epoch, calls


def _ears(loader: DataLoader[Any]) -> list[_Ear]:
    links = *chain(_torch.index_sampler(loader)), loader.sampler
    methods = (getattr(link, "set_epoch", None) for link in links)
    return [method for method in methods if isinstance(method, _Ear)]


def _keeper(loader: DataLoader[Any]) -> Any:
    """The sampler, if any, that keeps its epoch as torch's does."""
    for link in chain(_torch.index_sampler(loader)):
        if hasattr(link, "set_epoch") and isinstance(getattr(link, "epoch", None), int):
            return link
    return None
