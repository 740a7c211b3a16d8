"""Builds a loader from chained calls. Each option is checked by the call that gives it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from multiprocessing.context import BaseContext
from typing import Any, Generic, Protocol, TypeVar

import torch

from headrace._config import (
    OPTIONS,
    STATEFUL_OPTIONS,
    Check,
    count,
    instance,
    must_be,
    optional,
    refuse_unknown,
)
from headrace._core.datasets import with_set_epoch
from headrace._engine.auto import as_count

Loader = TypeVar("Loader", covariant=True)
Stateful = TypeVar("Stateful", covariant=True)


def _check_context(name: str, context: object) -> None:
    if isinstance(context, str):
        torch.multiprocessing.get_context(context)  # This refuses an unknown name.
    else:
        instance(BaseContext)(name, context)


_FLAGS = "shuffle", "drop_last", "persistent_workers", "pin_memory", "in_order"
# Torch checks its own keywords only in the constructor, if at all.
_CHECKS: dict[str, Check] = {
    **dict.fromkeys(_FLAGS, must_be("True or False", lambda value: isinstance(value, bool))),
    **dict.fromkeys(("sampler", "batch_sampler"), instance(Iterable)),
    **dict.fromkeys(("collate_fn", "worker_init_fn"), instance(Callable)),
    "batch_size": optional(count(1)),
    "generator": instance(torch.Generator),
    "num_workers": lambda name, value: count(0)(name, as_count(value)),
    "multiprocessing_context": _check_context,
    "prefetch_factor": count(1),
    "timeout": must_be("a number of seconds", lambda v: isinstance(v, int | float) and v >= 0),
    **{n: each.metadata["check"] for n, each in OPTIONS.items() if n not in STATEFUL_OPTIONS},
}


class _HasStatefulClass(Protocol[Stateful]):
    @classmethod
    def _stateful_class(cls) -> type[Stateful]:
        """The class to build in place of this one when the loader must be able to resume."""


class Builder(Generic[Loader]):
    """Collects options, from `DataLoader.builder(dataset)` until `build` makes the loader.

    It has a method for each of the loader's keywords, which returns a new builder. One for a flag,
    `decode` or `cache` turns that on when it is given no value.
    """

    def __init__(
        self, make: type[Loader], dataset: object, given: Mapping[str, Any] | None = None
    ) -> None:
        self._make = make
        self._dataset = dataset
        self._given = given or {}

    def __getattr__(self, name: str) -> Callable[..., Builder[Loader]]:
        if name not in _CHECKS:
            refuse_unknown(name, [*_CHECKS, "build", "stateful"], AttributeError)
        setter = partial(self._with, name)
        return (lambda on=True: setter(on)) if name in (*_FLAGS, "decode", "cache") else setter

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_CHECKS]

    def stateful(self: Builder[_HasStatefulClass[Stateful]], **options: Any) -> Builder[Stateful]:
        """Build a `StatefulDataLoader`, with the keywords that only it takes."""
        for name, value in options.items():
            if name not in STATEFUL_OPTIONS:
                refuse_unknown(name, STATEFUL_OPTIONS, TypeError)
            OPTIONS[name].metadata["check"](name, value)
        given = {n: value for n, value in self._given.items() if n not in STATEFUL_OPTIONS}
        return Builder(self._make._stateful_class(), self._dataset, given | options)

    def build(self) -> Loader:
        """Make the loader. Options that exclude each other are refused here."""
        # Only a `StatefulDataLoader` passes the epoch on to workers that persist.
        goes_stale = with_set_epoch(self._dataset) and not hasattr(self._make, "set_epoch")
        defaults = {
            "prefetch_depth": None if "prefetch_factor" in self._given else 2,
            "persistent_workers": self._given.get("num_workers", 0) != 0 and not goes_stale,
        }
        make: Callable[..., Loader] = self._make
        return make(self._dataset, **{**defaults, **self._given})

    def _with(self, name: str, value: Any) -> Builder[Loader]:
        _CHECKS[name](name, value)
        value = int(value) if name == "batch_size" and value else value  # Torch refuses NumPy's.
        return Builder(self._make, self._dataset, {**self._given, name: value})
