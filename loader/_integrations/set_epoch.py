"""Passes a program's `sampler.set_epoch(n)` on to the `StatefulDataLoader`s that read the sampler.

Setting an epoch again leaves no trace on a sampler, so the call itself must be seen. The hook is on
the class, which leaves the sampler's attributes, copies and pickles alone. Every other object of
the class gets the method that it always had.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import DataLoader

from headrace._core import finalizers, torch_private
from headrace._core.own_calls import is_own_call
from headrace._fetch.datasets import with_set_epoch
from headrace._resume.sampling import chain, is_stock
from headrace._resume.tracker import PositionTracker


class Listener:
    """Tells one loader's tracker of the calls on that loader's samplers and map-style dataset."""

    def __init__(self, tracker: PositionTracker) -> None:
        self.tracker = tracker
        self._samplers: list[object] = []
        self._datasets: list[object] = []
        self.has_heard_a_loader = False

    def follow(self, loader: DataLoader[Any]) -> None:
        index_sampler = torch_private.index_sampler(loader)
        links, streaming = chain(index_sampler), isinstance(loader.dataset, IterableDataset)
        samplers = [_receiver(link) for link in links if hasattr(link, "set_epoch")]
        # Training loops call `loader.sampler.set_epoch`, so torch's own samplers gain that method.
        if not samplers and is_stock(index_sampler):
            samplers.append(links[-1])
        if streaming or not any(link is loader.sampler for link in links):
            samplers.append(loader.sampler)  # a placeholder that torch made
        self._samplers = samplers
        self._datasets = [] if streaming else list(map(_receiver, with_set_epoch(loader.dataset)))
        self._install()
        if self.tracker.is_new and not self.has_heard_a_loader:
            # The program may have set an epoch before there was a hook.
            for target in (*self._samplers, *self._datasets):
                if isinstance(epoch := getattr(target, "epoch", None), int) and epoch:
                    self.hear(target, epoch)

    def follows(self, target: object) -> bool:
        return any(each is target for each in (*self._samplers, *self._datasets))

    def hear(self, target: object, *arguments: Any) -> None:
        epoch = None
        with suppress(IndexError, TypeError):  # it was given no whole number
            epoch = operator.index(arguments[0])
        if not any(sampler is target for sampler in self._samplers):
            self.tracker.has_told_dataset = True
            self.tracker.dataset_epoch = epoch if len(arguments) == 1 else None
        elif epoch is not None:
            self.tracker.name_epoch(epoch, renames_unread=True)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._install()

    def _install(self) -> None:
        _listeners.add(self)
        for kind in set(map(type, (*self._samplers, *self._datasets))):
            owner = next((base for base in kind.__mro__ if "set_epoch" in vars(base)), kind)
            method = vars(owner).get("set_epoch")
            if isinstance(method, FunctionType) or (method is None and _is_torchs(owner)):
                owner.set_epoch = _Hook(method)  # type: ignore[attr-defined]


_listeners: finalizers.WeakSet[Listener] = finalizers.WeakSet()


class _Hook:
    """A descriptor that stands for a class's `set_epoch`, or for its lack of one."""

    def __init__(self, method: FunctionType | None) -> None:
        self._method = method
        self._heard = _heard(method)

    def __get__(self, instance: object, kind: type) -> Callable[..., object]:
        if any(listener.follows(instance) for listener in _listeners):
            return MethodType(self._heard, instance)
        if self._method is None:
            raise AttributeError(f"{kind.__name__!r} object has no attribute 'set_epoch'")
        return self._method.__get__(instance, kind)

    def __reduce__(self) -> tuple[object, ...]:
        """Libraries such as cloudpickle store a class with its methods. They get the original."""
        return operator.getitem, ([self._method], 0)


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _receiver(target: Any) -> object:
    """The object whose method `target.set_epoch` is, since a wrapper may lend another's."""
    return getattr(target.set_epoch, "__self__", target)


def _heard(method: FunctionType | None) -> Callable[..., object]:
    def set_epoch(target: object, /, *arguments: Any, **keywords: Any) -> object:
        result = method(target, *arguments, **keywords) if method else None
        for listener in (each for each in _listeners if each.follows(target)):
            if is_own_call.get():
                listener.has_heard_a_loader = True
            else:
                listener.hear(target, *arguments, *keywords.values())
        return result

    return set_epoch
