"""Builds a loader from chained calls. Each option is checked by the call that gives it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeVar

import torch

from headrace._core.options import (
    CacheOption,
    Device,
    OnError,
    Options,
    WorkerType,
    check_count,
    refuse_unknown,
)
from headrace._fetch.datasets import with_set_epoch
from headrace._pipeline.auto import as_count

Loader = TypeVar("Loader", covariant=True)
Stateful = TypeVar("Stateful", covariant=True)


class _HasStatefulClass(Protocol[Stateful]):
    @classmethod
    def _stateful_class(cls) -> type[Stateful]:
        """The class to build in place of this one when the loader must be able to resume."""


class Builder(Generic[Loader]):
    """Collects options, from `DataLoader.builder(dataset)` until `build` makes the loader.

    Each method sets the loader's keyword of the same name. It returns a new builder, and leaves
    this one as it was.
    """

    def __init__(
        self, make: type[Loader], dataset: object, given: Mapping[str, Any] | None = None
    ) -> None:
        self._make = make
        self._dataset = dataset
        self._given = given or {}

    def batch_size(self, size: int | None) -> Builder[Loader]:
        """`None` turns batching off."""
        if size is not None:
            check_count("batch_size", size, least=1)
        return self._with(batch_size=None if size is None else int(size))

    def shuffle(self, on: bool = True) -> Builder[Loader]:
        return self._flag("shuffle", on)

    def drop_last(self, on: bool = True) -> Builder[Loader]:
        return self._flag("drop_last", on)

    def sampler(self, sampler: Iterable[Any] | None) -> Builder[Loader]:
        return self._instance("sampler", sampler, Iterable)

    def batch_sampler(self, sampler: Iterable[Any] | None) -> Builder[Loader]:
        return self._instance("batch_sampler", sampler, Iterable)

    def generator(self, generator: torch.Generator | None) -> Builder[Loader]:
        return self._instance("generator", generator, torch.Generator)

    def collate_fn(self, collate: Callable[[Any], Any] | None) -> Builder[Loader]:
        return self._instance("collate_fn", collate, Callable)

    def transform(self, transform: Callable[[Any, Any], Any] | None) -> Builder[Loader]:
        return self._option(transform=transform)

    def decode(self, decode: Any = True) -> Builder[Loader]:
        return self._option(decode=decode)

    def cache(self, cache: CacheOption = True) -> Builder[Loader]:
        return self._option(cache=cache)

    def cache_bytes(self, limit: int | None) -> Builder[Loader]:
        return self._option(cache_bytes=limit)

    def num_workers(self, count: int | Literal["auto"]) -> Builder[Loader]:
        check_count("num_workers", as_count(count), least=0)
        return self._with(num_workers=count)

    def worker_type(self, kind: WorkerType) -> Builder[Loader]:
        return self._option(worker_type=kind)

    def worker_init_fn(self, initialise: Callable[[int], None] | None) -> Builder[Loader]:
        return self._instance("worker_init_fn", initialise, Callable)

    def multiprocessing_context(self, context: str | BaseContext | None) -> Builder[Loader]:
        if isinstance(context, str):
            torch.multiprocessing.get_context(context)  # This refuses an unknown name.
            return self._with(multiprocessing_context=context)
        return self._instance("multiprocessing_context", context, BaseContext)

    def persistent_workers(self, on: bool = True) -> Builder[Loader]:
        """Unlike in the constructor, this is on by default if there are workers."""
        return self._flag("persistent_workers", on)

    def item_concurrency(self, count: int) -> Builder[Loader]:
        return self._option(item_concurrency=count)

    def event_loop(self, loop: asyncio.AbstractEventLoop | None) -> Builder[Loader]:
        return self._option(event_loop=loop)

    def prefetch_depth(self, depth: int | None) -> Builder[Loader]:
        """Unlike in the constructor, this is 2 by default, unless `prefetch_factor` is given."""
        return self._option(prefetch_depth=depth)

    def prefetch_factor(self, factor: int) -> Builder[Loader]:
        check_count("prefetch_factor", factor, least=1)
        return self._with(prefetch_factor=factor)

    def device_prefetch_depth(self, depth: int) -> Builder[Loader]:
        return self._option(device_prefetch_depth=depth)

    def pin_memory(self, on: bool = True) -> Builder[Loader]:
        return self._flag("pin_memory", on)

    def device(self, device: Device | None) -> Builder[Loader]:
        return self._option(device=device)

    def in_order(self, on: bool = True) -> Builder[Loader]:
        return self._flag("in_order", on)

    def timeout(self, seconds: float) -> Builder[Loader]:
        if not (isinstance(seconds, int | float) and seconds >= 0):
            raise ValueError(f"timeout must be a number of seconds, or 0 for none, not {seconds!r}")
        return self._with(timeout=seconds)

    def on_error(self, action: OnError) -> Builder[Loader]:
        return self._option(on_error=action)

    def max_errors(self, count: int) -> Builder[Loader]:
        return self._option(max_errors=count)

    def stateful(
        self: Builder[_HasStatefulClass[Stateful]],
        *,
        seed: int | None = None,
        snapshot_every_n_steps: int | None = 1,
        rank: int | None = None,
        num_replicas: int | None = None,
    ) -> Builder[Stateful]:
        """Build a `StatefulDataLoader`."""
        counts = {"seed": seed, "rank": rank, "num_replicas": num_replicas}
        for name, value in {**counts, "snapshot_every_n_steps": snapshot_every_n_steps}.items():
            if value is not None:
                check_count(name, value, least=0)
        # Defaults are left out, since a subclass's constructor may not take them.
        stale = {*counts, "snapshot_every_n_steps"}
        given = {name: value for name, value in self._given.items() if name not in stale}
        given |= {name: value for name, value in counts.items() if value is not None}
        if snapshot_every_n_steps != 1:
            given["snapshot_every_n_steps"] = snapshot_every_n_steps
        return Builder(self._make._stateful_class(), self._dataset, given)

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

    if not TYPE_CHECKING:  # Type checkers should still report unknown methods.

        def __getattr__(self, name):
            known = (method for method in dir(Builder) if not method.startswith("_"))
            refuse_unknown(name, known, AttributeError)

    def _with(self, **given: object) -> Builder[Loader]:
        return Builder(self._make, self._dataset, {**self._given, **given})

    def _option(self, **given: Any) -> Builder[Loader]:
        Options(**given)
        return self._with(**given)

    def _flag(self, name: str, on: bool) -> Builder[Loader]:
        if not isinstance(on, bool):
            raise ValueError(f"{name} must be True or False, not {on!r}")
        return self._with(**{name: on})

    def _instance(self, name: str, value: object, kind: Any) -> Builder[Loader]:
        if value is not None and not isinstance(value, kind):
            raise ValueError(f"{name} must be None or of type {kind.__name__}, not {value!r}")
        return self._with(**{name: value})
