"""The two loaders: torch's constructor and attributes, in front of our engine."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, cast

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler
from torch.utils.data.dataloader import DataLoader as TorchLoader

from headrace._builder import Builder
from headrace._cache.folder import Cache
from headrace._config import (
    OPTIONS,
    STATEFUL_OPTIONS,
    Config,
    available_device,
    check_count,
    refuse_unknown,
)
from headrace._core import finalizers, torch_private
from headrace._core.datasets import as_dataset
from headrace._core.messages import Line
from headrace._core.seeds import generators_kept
from headrace._core.sources import keeps_state
from headrace._engine import aio
from headrace._engine.auto import AutoCount, Scaler, as_count, fixed_count
from headrace._engine.iterator import LoaderIterator
from headrace._engine.pitfalls import Pitfalls
from headrace._engine.tally import Tally
from headrace._engine.task_source import TaskSource, TorchOrder
from headrace._frameworks import accelerate, checkpoints, hugging_face, lightning
from headrace._frameworks.set_epoch import Listener
from headrace._from_loader import arguments_of
from headrace._resume import state
from headrace._resume.passes import Pass
from headrace._resume.ranks import refuse_unsplit_stream
from headrace._resume.run import Run
from headrace._resume.sampling import chain, generators_of, may_carry
from headrace._resume.task_source import SavedPosition
from headrace._stats.explain import explain, outline
from headrace._stats.summary import Stats, summarise
from headrace.samplers._ranks import find_ranks
from headrace.samplers._resumable import ResumableSampler
from headrace.streams import Stream

T_co = TypeVar("T_co", covariant=True)
Loader = TypeVar("Loader", bound="DataLoader[Any]")
_TRIAL_SAMPLES = 8


class _Own:
    """A loader's private state, under one name so that no subclass collides with it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.tally = Tally()
        path = None if isinstance(config.cache, bool) else config.cache
        self.cache = Cache(path, config.cache_bytes) if config.cache else None
        self.scaler: Scaler | None = None
        self.pitfalls = Pitfalls()
        self.kept: LoaderIterator | None = None
        self.iterators: finalizers.WeakSet[LoaderIterator] = finalizers.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Own, (self.config,)

    def config_of(self, loader: TorchLoader[Any]) -> Config:
        """All that an engine for the loader needs. Making it starts nothing."""
        config = replace(self.config.bound(loader), store=self.cache.store if self.cache else None)
        if config.decode in (None, False):
            return config
        from headrace._images.option import decoder_for  # It imports torchvision, in seconds.

        return replace(config, decoder=decoder_for(config, not self.tally.batches))


class DataLoader(torch_private.LoaderBase[T_co]):
    """`torch.utils.data.DataLoader` with a faster engine, and the same batches.

    It takes all of torch's arguments, and these keywords:
    """

    _headrace_keywords: ClassVar = [name for name in OPTIONS if name not in STATEFUL_OPTIONS]

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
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
        **options: Any,
    ) -> None:
        for name in options.keys() - self._headrace_keywords:
            if name in OPTIONS:
                raise TypeError(f"{name} is an option of StatefulDataLoader, and not of DataLoader")
            known = inspect.signature(TorchLoader).parameters
            refuse_unknown(name, [*known, *self._headrace_keywords], TypeError)
        config = Config.checked(**options)
        count = as_count(num_workers)
        super().__init__(
            as_dataset(dataset),
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            1 if isinstance(count, AutoCount) else count,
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
        if config.device is not None:
            available_device(config.device)
        own = _Own(config)
        own.config_of(self)  # This refuses what cannot work together.
        self._headrace = own
        self.num_workers = count
        self._choose_workers(is_final=False)
        # Lightning rebuilds a loader from its attributes. A subclass's own of the same name stay.
        for name in self._headrace_keywords:
            if not hasattr(type(self), name):
                vars(self).setdefault(name, getattr(config, name))
        lightning.install()

    if not TYPE_CHECKING:  # to a type checker and to `inspect`, the signature is that of `__init__`

        @functools.wraps(__init__, assigned=())
        def __new__(cls, /, *arguments, **keywords):
            lightning.name_keywords(cls.__init__, keywords)
            return super().__new__(cls)

    @classmethod
    def builder(cls, dataset: Dataset[T_co]) -> Builder[DataLoader[T_co]]:
        """Chain options, then call `build()`."""
        return Builder(cls, dataset)

    @classmethod
    def from_loader(cls: type[Loader], loader: TorchLoader[Any], **options: Any) -> Loader:
        """Make a loader with the dataset, sampler, collation and worker set-up of `loader`.

        `options` are keywords of the constructor, and take the place of the loader's own.
        """
        if isinstance(loader, DataLoader):
            options = _shared_options(loader) | options
        return cls(**arguments_of(loader, options))

    def stats(self) -> Stats:
        """Where the time has gone since the loader was made. Print it for a table and advice."""
        own = self._headrace
        return summarise(own.config_of(self), own.tally)

    def explain(self) -> str:
        """The stages, where each runs, and their bounds.

        With `decode` it also says where each step of the transform has run. Before the first
        batch, it loads a few samples of a map-style dataset to find that out.
        """
        config, lines = self._headrace.config_of(self), self._headrace.tally.lines
        if config.decoder and not (lines or config.streaming):
            lines = _trial_lines(self)
        return explain(config, lines)

    def __repr__(self) -> str:
        if "_headrace" not in vars(self):  # a debugger may ask before the constructor has run
            return super().__repr__()
        return f"{type(self).__name__}({outline(self._headrace.config_of(self))})"

    def close(self) -> None:
        """Stop all workers, and remove a temporary cache. A later `iter()` starts anew."""
        self._close_iterators()
        if self._headrace.cache:
            self._headrace.cache.close()

    def __enter__(self: Loader) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        DataLoader.close(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return aio.AsyncIterator(self)

    @property
    def _headrace_loader(self) -> DataLoader[T_co]:
        """Reaches the loader through a framework's wrapper, which lends its attributes."""
        return self

    @classmethod
    def _stateful_class(cls) -> type[StatefulDataLoader[Any]]:
        return StatefulDataLoader

    def _close_iterators(self) -> None:
        LoaderIterator.close_all(list(self._headrace.iterators))
        torch_private.drop_persistent_iterator(self)

    def _choose_workers(self, *, is_final: bool) -> Scaler | None:
        """Under "auto", set `num_workers`. Returns the scaler, if the count may go on changing.

        A fixed count is final at the first `iter()`, as ranks may be started after the constructor.
        """
        own, count = self._headrace, self.num_workers
        if not isinstance(count, AutoCount):
            return None
        if not self._count_shapes_batches():
            own.scaler = own.scaler or Scaler(own.tally)
            own.scaler.report = functools.partial(_report_count, weakref.ref(self))
            self.num_workers = own.scaler.count
            return own.scaler
        if not count.is_final:
            self.num_workers = fixed_count(own.config.bound(self), is_final)
        return None

    def _count_shapes_batches(self) -> bool:
        return True

    def _new_task_source(self) -> TaskSource:
        if isinstance(self.dataset, Stream) and not hasattr(self, "headrace_is_prepared"):
            refuse_unsplit_stream(self.dataset, find_ranks().num_replicas)
        return TorchOrder(hugging_face.quirks_of(self.dataset), self._headrace.pitfalls)

    def _new_iterator(self) -> LoaderIterator:
        """`__iter__` ends up here, unless it has a persistent iterator to rewind."""
        own = self._headrace
        if own.cache:
            own.cache.open()
        scaler = self._choose_workers(is_final=True)
        if not isinstance(self.num_workers, AutoCount):
            self.check_worker_number_rationality()
        iterator = LoaderIterator(own.config_of(self), self._new_task_source(), own.tally, scaler)
        own.iterators.add(iterator)
        iterator.rewind(torch_private.reported_length(self))
        return iterator


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` whose batches depend on `seed`, the epoch, the rank and their position alone.

    It therefore resumes exactly, random augmentations included, and replaces a worker that dies.
    An epoch that is named by `set_epoch`, here or on the sampler, is obeyed. Otherwise each
    `iter()` takes the next epoch, or goes on from a state that was loaded.

    It takes all of `DataLoader`'s arguments, and these keywords:
    """

    _headrace_keywords: ClassVar = list(OPTIONS)
    _headrace_skip = 0  # Each pass starts at this batch at the earliest.

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not self.in_order:
            raise ValueError("a run in order of arrival cannot be resumed: leave in_order out")
        self._headrace_run = Run(self._headrace.config)
        self._headrace_listener = Listener(self._headrace_run)
        # A framework may give the sampler a generator later, which is then not the user's.
        self._headrace_generators = generators_of(torch_private.index_sampler(self))
        self._connect()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass run this epoch. A loaded state of the same epoch is kept."""
        check_count("epoch", epoch, least=0)
        self._headrace_run.name_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """What has been delivered so far, whatever has been prefetched."""
        checkpoints.install()
        return state.save(self._headrace.config.bound(self), self._headrace_run)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on after the last batch that the state saw.

        An empty state is a fresh start. Iterators that were made before are closed.
        """
        config = self._headrace.config.bound(self)
        self.num_workers = state.load(state_dict, config, self._headrace_run)
        self._close_iterators()
        self._connect()

    def __iter__(self) -> Pass:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(StatefulDataLoader.__iter__)(self)  # type: ignore[no-any-return]
        self._connect()
        iterate = functools.partial(self._iterator_for_pass, super().__iter__)
        return Pass(self._headrace_run, self.dataset, self._headrace_skip, iterate)

    def __len__(self) -> int:
        whole = self._headrace.config.batches_per_epoch or super().__len__()
        return max(0, whole - self._headrace_skip)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        lightning.install()  # This may be a process that Lightning has spawned.

    def _iterator_for_pass(self, iterate: Callable[[], Any]) -> LoaderIterator:
        """With `batches_per_epoch`, the last epoch's workers go on from where they stand."""
        own, kept = self._headrace, self._headrace.kept
        if kept is not None and kept.is_reusable and cast(SavedPosition, kept.tasks).go_on():
            own.tally.begin_epoch()
            return kept
        iterator: LoaderIterator = iterate()
        own.kept = iterator if own.config.batches_per_epoch and self._keeps_workers() else None
        return iterator

    def _keeps_workers(self) -> bool:
        """New workers see changes to the dataset, as in torch. That needs an order that repeats."""
        is_stream = isinstance(self.dataset, IterableDataset)
        is_running = is_stream or may_carry(torch_private.index_sampler(self))
        return is_running or self.persistent_workers or not self.num_workers

    def _share_run(self, rebuilt: StatefulDataLoader[Any], run: Run) -> None:
        """Make this loader and a framework's copy of it stand for one run."""
        listener = self._headrace_listener
        if run is not listener.run:
            listener = listener.for_run(run)
        rebuilt._headrace.iterators = self._headrace.iterators
        for loader in self, rebuilt:
            loader._headrace_run, loader._headrace_listener = run, listener
            loader._connect()

    def _connect(self) -> None:
        """This is repeated, since a sampler may be swapped and a framework imported at any time."""
        self._headrace_listener.follow(self)
        lightning.install()
        run = self._headrace_run
        run.sampler = torch_private.index_sampler(self)
        for link in chain(run.sampler):
            if isinstance(link, ResumableSampler):
                link._share = replace(link._share, told=run.given_ranks.before(link._share.told))
        for split in self.dataset._splits() if isinstance(self.dataset, Stream) else ():
            split.told = run.given_ranks.before(run.framework_ranks)

    @classmethod
    def _stateful_class(cls) -> type[StatefulDataLoader[Any]]:
        return cls

    def _count_shapes_batches(self) -> bool:
        has_own_copies = keeps_state(self.dataset) or self.worker_init_fn is not None
        return has_own_copies or isinstance(self.dataset, IterableDataset)

    def _new_task_source(self) -> SavedPosition:
        quirks = hugging_face.quirks_of(self.dataset)
        return SavedPosition(self._headrace_run, quirks, self._headrace.pitfalls)


def _report_count(reference: weakref.ref[DataLoader[Any]], count: AutoCount) -> None:
    if (loader := reference()) is not None and isinstance(loader.num_workers, AutoCount):
        loader.num_workers = count


def _trial_lines(loader: DataLoader[Any]) -> Counter[Line]:
    """Leaves the sampler and the generators alone, and the dataset too if workers load it."""
    trial = DataLoader(
        loader.dataset,
        batch_size=None if loader.batch_sampler is None else _TRIAL_SAMPLES,
        num_workers=min(1, int(loader.num_workers)),
        collate_fn=loader.collate_fn,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
        **_shared_options(loader),
    )
    # Whatever goes wrong here is reported when the loader itself comes to it.
    with trial, generators_kept(), suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        next(iter(trial))
    return trial._headrace.tally.lines


def enable_accelerate() -> None:
    """Make `Accelerator.prepare`, `skip_first_batches` and the transformers `Trainer` use headrace.

    A headrace loader keeps its options, and a stock one becomes a `headrace.DataLoader`. Call it
    before preparing a loader. It holds for the whole process, and a second call does nothing.
    """
    accelerate.install(DataLoader, StatefulDataLoader)


def _shared_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """Those that it was given, and that both classes take."""
    given = loader._headrace.config.changed()
    return {name: value for name, value in given.items() if name not in STATEFUL_OPTIONS}


def _document(kind: Any, described: Iterable[str]) -> None:
    """Spell out `**options` for `help()`, and for Lightning, which passes on only named ones."""
    signature = inspect.signature(DataLoader.__init__)
    torchs = [
        p
        for p in signature.parameters.values()
        if p.kind is not p.VAR_KEYWORD and p.name not in OPTIONS
    ]
    ours = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=OPTIONS[name].default,
            annotation=OPTIONS[name].type,
        )
        for name in kind._headrace_keywords
    ]
    unknown = Parameter("unknown", Parameter.VAR_KEYWORD)
    kind.__init__.__signature__ = signature.replace(parameters=[*torchs, *ours, unknown])
    lines = (f"    {name}: {OPTIONS[name].metadata['help']}\n    " for name in described)
    kind.__doc__ = f"{kind.__doc__}{''.join(lines)}"


_document(DataLoader, DataLoader._headrace_keywords)
_document(StatefulDataLoader, STATEFUL_OPTIONS)
