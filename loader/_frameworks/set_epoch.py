"""Passes a program's `set_epoch(n)` on a sampler or dataset on to the loaders that read it.

Setting an epoch again leaves no trace on a sampler, so the call itself must be seen. The hook is on
the class, which leaves the sampler's attributes, copies and pickles alone. Every other object of
the class gets the method that it always had.
"""

import copy
import operator
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import DataLoader

from headrace._core import context, finalizers, torch_private
from headrace._core.datasets import with_set_epoch
from headrace._core.scoped import is_own_call
from headrace._resume.run import Run
from headrace._resume.sampling import chain, is_stock


class Listener:
    """Tells a run of the calls on its loaders' samplers and datasets."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # A call on a sampler or a stream names an epoch. One on a map-style dataset does not.
        self._namers: list[object] = []
        self._datasets: list[object] = []
        self._has_heard_a_loader = False

    def follow(self, loader: DataLoader[Any]) -> None:
        index_sampler = torch_private.index_sampler(loader)
        links, streaming = chain(index_sampler), isinstance(loader.dataset, IterableDataset)
        namers = [_receiver(link) for link in links if hasattr(link, "set_epoch")]
        # Training loops call `loader.sampler.set_epoch`, so torch's own samplers gain that method.
        if not namers and is_stock(index_sampler):
            namers.append(links[-1])
        if streaming or not any(link is loader.sampler for link in links):
            namers.append(loader.sampler)  # a placeholder that torch made
        datasets = list(map(_receiver, with_set_epoch(loader.dataset)))
        self._namers = _joined(self._namers, namers, datasets if streaming else [])
        self._datasets = _joined(self._datasets, datasets)
        self._install()
        if self.run.is_new and not self._has_heard_a_loader:
            # The program may have set an epoch before there was a hook.
            for target in (*self._namers, *self._datasets):
                if isinstance(epoch := getattr(target, "epoch", None), int) and epoch:
                    self._hear_program(target, epoch)

    def for_run(self, run: Run) -> "Listener":
        listener = copy.copy(self)
        listener.run = run
        return listener

    def follows(self, target: object) -> bool:
        return any(each is target for each in (*self._namers, *self._datasets))

    def hear(self, target: object, *arguments: Any) -> None:
        if not is_own_call.get() and context.current.get() is None:
            self._hear_program(target, *arguments)
            return
        self._has_heard_a_loader = True
        is_dataset = any(each is target for each in self._datasets)
        if is_own_call.get() and is_dataset and arguments != (self.run.reading.position.epoch,):
            self.run.has_lost_epoch = True

    def _hear_program(self, target: object, *arguments: Any) -> None:
        epoch = None
        with suppress(IndexError, TypeError):  # it was given no whole number
            epoch = operator.index(arguments[0])
        if not any(each is target for each in self._namers):
            self.run.has_told_dataset = True
            self.run.dataset_epoch = epoch if len(arguments) == 1 else None
        elif epoch is not None:
            self.run.name_epoch(epoch, holds_for_unread=True)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._install()

    def _install(self) -> None:
        _listeners.add(self)
        for kind in set(map(type, (*self._namers, *self._datasets))):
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


def _joined(*groups: list[Any]) -> list[object]:
    return list({id(each): each for group in groups for each in group}.values())


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _receiver(target: Any) -> object:
    """The object whose method `target.set_epoch` is, since a wrapper may lend another's."""
    return getattr(target.set_epoch, "__self__", target)


def _heard(method: FunctionType | None) -> Callable[..., object]:
    def set_epoch(target: object, /, *arguments: Any, **keywords: Any) -> object:
        listeners = [each for each in _listeners if each.follows(target)]
        for listener in () if is_own_call.get() or context.current.get() else listeners:
            reading = listener.run.reading  # The call may make the target forget its place.
            reading.position = reading.settle().detached()
        result = method(target, *arguments, **keywords) if method else None
        for listener in listeners:
            listener.hear(target, *arguments, *keywords.values())
        return result

    return set_epoch
