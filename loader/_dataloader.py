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
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, Sampler
from torch.utils.data.dataloader import DataLoader as TorchLoader
from typing_extensions import Unpack

from headrace._builder import Builder
from headrace._core import finalizers, torch_private
from headrace._core.messages import Line
from headrace._core.options import (
    OptionKeywords,
    Options,
    available_device,
    check_count,
    refuse_unknown,
    with_options,
)
from headrace._core.seeds import generators_kept
from headrace._core.snapshots import keeps_state
from headrace._fetch.datasets import as_dataset
from headrace._from_loader import arguments_of
from headrace._images.cache.place import Cache
from headrace._integrations import accelerate, checkpoints, hugging_face, lightning, torchdata
from headrace._integrations.set_epoch import Listener
from headrace._pipeline import aio
from headrace._pipeline.auto import AutoCount, as_count, fixed_count, saved_count
from headrace._pipeline.iterator import LoaderIterator
from headrace._pipeline.pitfalls import Pitfalls
from headrace._pipeline.plan import LoaderPlan
from headrace._pipeline.scaler import Scaler
from headrace._pipeline.tally import Tally
from headrace._pipeline.task_source import TaskSource, TorchOrder
from headrace._resume import state
from headrace._resume.passes import Pass
from headrace._resume.ranks import recorded_ranks
from headrace._resume.run import Run
from headrace._resume.sampling import chain, generators_of
from headrace._resume.task_source import SavedPosition
from headrace._stats.explain import explain, outline
from headrace._stats.summary import Stats, summarise
from headrace.samplers._ranks import Claim
from headrace.samplers._resumable import ResumableSampler

T_co = TypeVar("T_co", covariant=True)
Loader = TypeVar("Loader", bound="DataLoader[Any]")

_TRIAL_SAMPLES = 8
_RUN_KEYWORDS = "seed", "snapshot_every_n_steps", "rank", "num_replicas"


class _Own:
    """A loader's private state, under one name so that no subclass collides with it."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.tally = Tally()
        path = None if isinstance(options.cache, bool) else options.cache
        self.cache = Cache(path, options.cache_bytes) if options.cache else None
        self.scaler: Scaler | None = None
        self.pitfalls = Pitfalls()
        self.iterators: finalizers.WeakSet[LoaderIterator] = finalizers.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Own, (self.options,)


class DataLoader(torch_private.LoaderBase[T_co]):
    """`torch.utils.data.DataLoader` with a faster engine, and the same batches.

    It takes all of torch's arguments, and the keywords of `OptionKeywords`.
    """

    __doc__ = f"{__doc__}\n    {OptionKeywords.__doc__}"

    @with_options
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
        **options: Unpack[OptionKeywords],
    ) -> None:
        for name in options:
            if name == "seed":
                raise TypeError("seed is StatefulDataLoader's option: here, pass a generator")
            if name not in _KEYWORDS:
                refuse_unknown(name, _KEYWORDS, TypeError)
        chosen = Options(**options)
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
        if chosen.device is not None:
            available_device(chosen.device)
        own = _Own(chosen)
        _plan(self, own)  # This refuses what cannot work together.
        self._headrace = own
        self.num_workers = count
        self._choose_workers(is_final=False)
        # Lightning rebuilds a loader from its attributes. A subclass's own of the same name stay.
        for name, value in vars(chosen).items():
            if not hasattr(type(self), name):
                vars(self).setdefault(name, value)
        lightning.install()

    if not TYPE_CHECKING:  # to a type checker and to `inspect`, the signature is that of `__init__`

        @functools.wraps(__init__, assigned=())
        def __new__(cls, /, *arguments, **keywords):
            if cls.__init__ is not DataLoader.__init__:  # whose signature is complete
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
            options = loader._headrace.options.changed() | options
        return cls(**arguments_of(loader, options))

    def stats(self) -> Stats:
        """Where the time has gone since the loader was made. Print it for a table and advice."""
        own = self._headrace
        return summarise(self, own.options, own.tally, own.cache)

    def explain(self) -> str:
        """The stages, where each runs, and their bounds.

        With `decode` it also says where each step of the transform has run. Before the first
        batch, it loads a few samples of a map-style dataset to find that out.
        """
        plan, lines = self._plan(), self._headrace.tally.lines
        if plan.config.decoder and not (lines or plan.config.streaming):
            lines = _trial_lines(self)
        return explain(self, plan, lines)

    def __repr__(self) -> str:
        if "_headrace" not in vars(self):  # a debugger may ask before the constructor has run
            return super().__repr__()
        stages = outline(self, self._plan())
        return f"{type(self).__name__}({stages})"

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
            self.num_workers = fixed_count(self.dataset, own.options, is_final)
        return None

    def _count_shapes_batches(self) -> bool:
        return True

    def _plan(self) -> LoaderPlan:
        return _plan(self, self._headrace)

    def _new_task_source(self) -> TaskSource:
        return TorchOrder(self._headrace.pitfalls)

    def _new_iterator(self) -> LoaderIterator:
        """Torch's `__iter__` ends up here, unless it has a persistent iterator to rewind."""
        own = self._headrace
        if own.cache:
            own.cache.open()
        iterator = LoaderIterator(self, own.options, self._new_task_source(), own.tally)
        own.iterators.add(iterator)
        return iterator


class StatefulDataLoader(DataLoader[T_co]):
    """A `DataLoader` whose batches depend on `seed`, the epoch, the rank and their position alone.

    It therefore resumes exactly, random augmentations included, and replaces a worker that dies.
    An epoch that is named by `set_epoch`, here or on the sampler, is obeyed. Otherwise each
    `iter()` takes the next epoch, or goes on from a state that was loaded.

    Args:
        seed: By default it is drawn from `generator` or from torch's global generator, when it is
            first needed, and a loaded state brings its own.
        snapshot_every_n_steps: With workers, how often the state of a stream or sampler is taken.
            A resume reads on from the last one, so it is exact at every batch.
        rank, num_replicas: This process's place among the data-parallel ranks. By default it is
            the framework's, the sampler's or the job's. The sampler splits the data, not these.
    """

    _headrace_skip = 0  # Each pass starts at this batch at the earliest.

    @with_options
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
        seed: int | None = None,
        snapshot_every_n_steps: int | None = 1,
        rank: int | None = None,
        num_replicas: int | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        **options: Unpack[OptionKeywords],
    ) -> None:
        arguments = dict(locals())
        of_run = {name: arguments.pop(name) for name in _RUN_KEYWORDS}
        for name in ("self", "options", "__class__"):
            del arguments[name]
        if seed is not None:
            check_count("seed", seed, least=0)
        if snapshot_every_n_steps is not None:
            check_count("snapshot_every_n_steps", snapshot_every_n_steps, least=0)
        if not in_order:
            raise ValueError("a run in order of arrival cannot be resumed: leave in_order out")
        super().__init__(**arguments, **options)
        for name, value in of_run.items():
            vars(self).setdefault(name, value)
        given_seed, every = None if seed is None else int(seed), int(snapshot_every_n_steps or 0)
        self._headrace_run = Run(given_seed, every, Claim.checked(rank, num_replicas))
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
        return state.save(self, self._headrace_run)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on after the last batch that the state saw.

        An empty state is a fresh start. Iterators that were made before are closed.
        """
        run, saved = self._headrace_run, state.own_part(state_dict)
        torchdata.refuse_its_state(saved)
        position = None
        if saved or not isinstance(saved, Mapping):
            with saved_count(self, saved):
                position = state.load(saved, self, run)
        self._close_iterators()
        run.load(position)
        if position:
            run.seed, run.is_old = saved["seed"], saved["version"] < state.VERSION
            rank, _ = recorded_ranks(run, torch_private.index_sampler(self))
            run.has_borrowed_seed = saved["rank"] != rank
        self._connect()

    def __iter__(self) -> Pass:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(StatefulDataLoader.__iter__)(self)  # type: ignore[no-any-return]
        self._connect()
        return Pass(self, self._headrace_run, self._headrace_skip, super().__iter__)

    def __len__(self) -> int:
        return max(0, super().__len__() - self._headrace_skip)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        lightning.install()  # This may be a process that Lightning has spawned.

    def _run_keywords(self) -> dict[str, Any]:
        run = self._headrace_run
        values = run.given_seed, run.save_every, *run.given_ranks
        return dict(zip(_RUN_KEYWORDS, values, strict=True))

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
        for link in chain(torch_private.index_sampler(self)):
            if isinstance(link, ResumableSampler):
                told = self._headrace_run.given_ranks.before(link._share.told)
                link._share = replace(link._share, told=told)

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
        **loader._headrace.options.changed(),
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


def _plan(loader: DataLoader[Any], own: _Own) -> LoaderPlan:
    options, decoder = own.options, None
    if options.decode not in (None, False):
        # This imports torchvision, which takes seconds.
        from headrace._images.option import decoder_for

        decoder = decoder_for(
            loader, options, own.cache.store if own.cache else None, not own.tally.batches
        )
    return LoaderPlan.of(loader, options, decoder)


_KEYWORDS = list(inspect.signature(DataLoader.__init__).parameters)[1:-1]
