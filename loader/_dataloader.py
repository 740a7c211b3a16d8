"""The loader: torch's constructor and attributes, in front of our engine."""

from __future__ import annotations

import asyncio
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch.utils.data import Dataset, Sampler

from headrace import _lifetime, _torch
from headrace._engine import aio
from headrace._engine.blueprint import Blueprint
from headrace._engine.feed import Feed, TorchFeed
from headrace._engine.iterator import LoaderIterator
from headrace._fetch.datasets import as_dataset
from headrace._options import Device, OnError, Options, WorkerType, available_device, refuse_unknown
from headrace._signatures import name_keywords
from headrace._stats.explain import explain, outline
from headrace._stats.summary import Stats, summarise
from headrace._stats.tally import Tally

if TYPE_CHECKING:
    from headrace._builder import Builder

T_co = TypeVar("T_co", covariant=True)
Loader = TypeVar("Loader", bound="DataLoader[Any]")


class _Own:
    """A loader's private state, under one name so that no subclass collides with it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.tally = Tally()
        self.iterators: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Own, (self.options,)


class DataLoader(_torch.LoaderBase[T_co]):
    """`torch.utils.data.DataLoader` with a faster engine, and the same batches.

    It takes all of torch's arguments, and these:

    Args:
        prefetch_depth: The CPU queue. At most `num_workers + prefetch_depth` batches are being
            loaded or waiting. It overrides `prefetch_factor`.
        device_prefetch_depth: The GPU queue. At most this many batches are in or past the decode
            and transfer stage.
        item_concurrency: Samples in flight in each worker, on threads or as asyncio tasks.
        worker_type: `"process"` or `"thread"`.
        transform: Called as `transform(index, sample)` where the sample is loaded.
        decode: `True` to take over an `ImageFolder`'s decoding and transform; or a torchvision
            transform, `ImageDecoder` or `GraphDecoder` for a dataset of encoded images or paths.
        device: Deliver batches on this device.
        event_loop: Await an async dataset on this running loop, instead of the loader's own.
        on_error: `"raise"`, `"skip"` or `"replace"` a sample that fails.
        max_errors: How many samples may be skipped or replaced in an epoch.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        prefetch_depth: int | None = None,
        device_prefetch_depth: int = 2,
        item_concurrency: int = 1,
        worker_type: WorkerType = "process",
        transform: Callable[[Any, Any], Any] | None = None,
        decode: Any = None,
        device: Device | None = None,
        event_loop: asyncio.AbstractEventLoop | None = None,
        on_error: OnError = "raise",
        max_errors: int = 100,
        **unknown: NoReturn,
    ) -> None:
        for name in unknown:
            if name == "seed":
                raise TypeError("seed is StatefulDataLoader's option: here, pass a generator")
            refuse_unknown(name, _KEYWORDS, TypeError)
        options = Options(
            prefetch_depth=prefetch_depth,
            device_prefetch_depth=device_prefetch_depth,
            item_concurrency=item_concurrency,
            worker_type=worker_type,
            transform=transform,
            decode=decode,
            device=device,
            event_loop=event_loop,
            on_error=on_error,
            max_errors=max_errors,
        )
        super().__init__(
            as_dataset(dataset),
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if device is not None:
            available_device(device)
        Blueprint.of(self, options, positional=False)  # refuses what cannot work together
        self._headrace = _Own(options)
        # Lightning rebuilds a loader from its attributes. A subclass's own of the same name stay.
        for name, value in vars(options).items():
            if not hasattr(type(self), name):
                vars(self).setdefault(name, value)

    if not TYPE_CHECKING:  # to a type checker and to `inspect`, the signature is that of `__init__`

        @functools.wraps(__init__, assigned=())
        def __new__(cls, /, *arguments, **keywords):
            name_keywords(cls.__init__, keywords)
            return super().__new__(cls)

    @classmethod
    def builder(cls, dataset: Dataset[T_co]) -> Builder[DataLoader[T_co]]:
        """Chain options, then call `build()`."""
        from headrace._builder import Builder  # which builds this class

        return Builder(cls, dataset)

    def stats(self) -> Stats:
        """Where the time has gone since the loader was made. Print it for a table and advice."""
        return summarise(self._headrace.tally, self._headrace.options)

    def explain(self) -> str:
        """The stages, where each runs, and their bounds."""
        return explain(self, self._headrace.options, self._new_feed().positional)

    def __repr__(self) -> str:
        if "_headrace" not in vars(self):  # a debugger may ask before the constructor has run
            return super().__repr__()
        stages = outline(self, self._headrace.options, self._new_feed().positional)
        return f"{type(self).__name__}({stages})"

    def close(self) -> None:
        """Stop all workers and free their memory. A later `iter()` starts new ones."""
        _lifetime.shut_down(*(iterator.detach() for iterator in list(self._headrace.iterators)))
        _torch.drop_persistent_iterator(self)

    def __enter__(self: Loader) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        DataLoader.close(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return aio.AsyncIterator(self)

    def _new_feed(self) -> Feed:
        return TorchFeed()

    def _new_iterator(self) -> LoaderIterator:
        own = self._headrace
        iterator = LoaderIterator(self, own.options, self._new_feed(), own.tally)
        own.iterators.add(iterator)
        return iterator


_KEYWORDS = list(inspect.signature(DataLoader.__init__).parameters)[1:-1]
