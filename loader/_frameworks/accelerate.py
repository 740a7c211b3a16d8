"""Makes accelerate, which rebuilds every loader as torch's, rebuild it as ours."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils import data

from headrace._frameworks.hooks import Original, wrap
from headrace._resume.ranks import splits_itself
from headrace._resume.run import Run, run_of
from headrace._resume.sampling import chain, generators_of
from headrace.samplers._ranks import Claim, Ranks
from headrace.samplers._resumable import ResumableSampler

# accelerate copies the attributes that its table names from the old loader to the new one's
# keywords. Adding to that table reaches callers that have already imported its functions by name.
_SOURCE = "_headrace_loader"

# One of accelerate's wrappers, which keeps the real loader as `base_dataloader`.
Prepared = Any


def install(plain: Original, stateful: Original) -> None:
    """Make accelerate build its loaders with these two classes."""
    from accelerate import accelerator, data_loader

    module: Any = data_loader
    takes = "self dataset use_stateful_dataloader batch_sampler"
    wrap(module.DataLoaderAdapter, "__init__", _adapt, takes)
    for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
        wrap(kind, "__iter__", _iterate, "self")
        wrap(kind, "set_epoch", _set_epoch, "self epoch")
    takes = "optimizers schedulers dataloaders process_index"
    wrap(accelerator, "save_accelerator_state", _save, f"output_dir model_states {takes}")
    wrap(accelerator, "load_accelerator_state", _load, f"input_dir models {takes}")
    module._PYTORCH_DATALOADER_KWARGS = {**module._PYTORCH_DATALOADER_KWARGS, _SOURCE: None}
    module.DataLoader = partial(_rebuild, plain, stateful)


class WholeOrder(data.Sampler[Any]):
    """The order of a sampler that splits itself, before that split. accelerate makes its own."""

    def __init__(self, sampler: Any) -> None:
        is_torchs = type(sampler).__iter__ is data.DistributedSampler.__iter__
        if not (is_torchs or isinstance(sampler, ResumableSampler)):
            raise ValueError(
                f"{type(sampler).__name__} splits the samples among the ranks, and accelerate "
                "would split each share again: use a sampler that does not split, or do not "
                "prepare this loader"
            )
        self.sampler = sampler
        self.batch_size = getattr(sampler, "batch_size", None)
        self.drop_last = sampler.drop_last

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        sampler = self.sampler
        return sampler._count if isinstance(sampler, ResumableSampler) else len(sampler.dataset)

    def __iter__(self) -> Iterator[Any]:
        if isinstance(self.sampler, ResumableSampler):
            return self.sampler._iterate(Ranks(0, 1))
        whole: data.DistributedSampler[int] = copy.copy(self.sampler)
        whole.rank, whole.num_replicas = 0, 1
        whole.num_samples = whole.total_size = len(self)
        return iter(whole)


def _unsplit(sampler: Any) -> Any:
    """The same chain of samplers, with the whole order in place of one rank's share."""
    if splits_itself(sampler):
        return WholeOrder(sampler)
    if not any(map(splits_itself, links := chain(sampler))) or WholeOrder in map(type, links):
        return sampler
    outer = copy.copy(sampler)
    setattr(
        outer, "batch_sampler" if hasattr(outer, "batch_sampler") else "sampler", _unsplit(links[1])
    )
    return outer


def _adapt(
    original: Original,
    prepared: Prepared,
    dataset: object,
    use_stateful_dataloader: bool = False,
    **keywords: Any,
) -> None:
    from accelerate import PartialState
    from accelerate.data_loader import (
        BatchSamplerShard,
        DataLoaderDispatcher,
        SkipBatchSampler,
        SkipDataLoader,
    )

    source, has_others = keywords.pop(_SOURCE, None), PartialState().num_processes > 1
    run = run_of(source)
    for name in "sampler", "batch_sampler":
        sampler = keywords.get(name)
        if isinstance(sampler, BatchSamplerShard) or (has_others and sampler is not None):
            keywords[name] = sampler if isinstance(sampler, SkipBatchSampler) else _unsplit(sampler)
    stream: Any = getattr(source, "dataset", dataset)
    splits = stream._splits() if has_others and hasattr(type(stream), "_splits") else ()
    if any(split.own.num_replicas != 1 for split in splits):
        raise ValueError(
            "accelerate splits a stream among the ranks, and would split each share again: leave "
            "streams.split out, or do not prepare this loader"
        )
    if source is None:  # with `use_stateful_dataloader`, a stock loader is left to torchdata
        original(prepared, dataset, use_stateful_dataloader, **keywords)
        return
    if use_stateful_dataloader and run is None:
        raise ValueError(
            "use_stateful_dataloader=True needs a loader that can resume: "
            "prepare a headrace.StatefulDataLoader"
        )
    if run and has_others and issubclass(type(prepared), DataLoaderDispatcher):
        raise ValueError(
            "a StatefulDataLoader cannot resume while one process reads ahead for all the others: "
            "pass DataLoaderConfiguration(dispatch_batches=False)"
        )
    # A stream that is prepared already is rebuilt only to skip batches.
    skips = type(prepared) is SkipDataLoader or "headrace_is_prepared" in vars(source)
    original(prepared, dataset, False, **keywords, **{_SOURCE: source}, skips_stream=skips)
    if run:
        # The loader knows which batch was read ahead, so accelerate need not keep a state for each.
        prepared.state_dict = prepared.base_dataloader.state_dict
        prepared._update_state_dict = tuple
        prepared.headrace_is_saved = use_stateful_dataloader


def _rebuild(plain: Original, stateful: Original, dataset: object, **keywords: Any) -> object:
    from accelerate.data_loader import SkipBatchSampler

    source, skips_stream = keywords.pop(_SOURCE, None), keywords.pop("skips_stream", False)
    keywords.update({} if source is None else source._headrace.config.changed())
    if (run := run_of(source)) is None:
        (rebuilt := plain(dataset, **keywords)).headrace_is_prepared = True
        return rebuilt

    name = "sampler" if keywords.get("batch_sampler") is None else "batch_sampler"
    sampler, skip = keywords.get(name), 0
    if isinstance(sampler, SkipBatchSampler):
        # Augmentations follow a batch's position, so the skipped batches must still count.
        keywords[name], skip = sampler.batch_sampler, sampler.skip_batches
    # A subclass's constructor is unknown, so its other attributes are copied.
    loader: Any = copy.copy(source)
    vars(loader).update(vars(stateful(dataset, **keywords)))
    loader._headrace_skip = source._headrace_skip + skip
    if not (skips_stream or isinstance(sampler, SkipBatchSampler)):
        run, loader.headrace_is_prepared = run.handed_over(), True
        _share(run, source, loader)
    source._share_run(loader, run)
    return loader


def _share(run: Run, source: Any, loader: Any) -> None:
    """The ranks split one order among themselves, so all take the seeds of rank 0."""
    from accelerate import PartialState
    from accelerate.data_loader import BatchSamplerShard
    from accelerate.utils import broadcast_object_list

    is_chosen = run.given_seed is not None or source.generator is not None
    own = [generator.initial_seed() for generator in source._headrace_generators]
    seeds = [run.seed_from(source.generator), own[0] if own else None, torch.initial_seed()]
    shard = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    is_shard, has_others = isinstance(shard, BatchSamplerShard), PartialState().num_processes > 1
    run.seed, generator_seed, global_seed = broadcast_object_list(seeds) if has_others else seeds
    run.given_seed = None if run.given_seed is None else run.seed
    if isinstance(loader.dataset, data.IterableDataset):
        run.shares_draws = has_others or loader.dataset is not source.dataset
    elif is_shard or has_others:  # Under tensor parallelism alone, all processes are one rank.
        run.framework_ranks = (
            Claim(shard.process_index, shard.num_processes) if is_shard else Claim(0, 1)
        )
    defaults = torch.initial_seed(), None if is_chosen else global_seed
    run.seed_order = partial(_seed_order, is_shard, generator_seed, *defaults)


def _seed_order(
    is_shard: bool,
    generator_seed: int | None,
    default: int,
    shared: int | None,
    run: Run,
    sampler: Any,
) -> None:
    """accelerate seeds a generator at random, and its own sampler by `default` or `data_seed`."""
    from accelerate.data_loader import SeedableRandomSampler

    is_users = generator_seed is not None and not run.is_old
    for generator in generators_of(sampler) if is_shard else ():
        generator.manual_seed((generator_seed if is_users else run.given_seed) or 0)
    for link in chain(sampler):
        if isinstance(link, SeedableRandomSampler):
            own = vars(link).setdefault("headrace_own_seed", link.initial_seed)
            ours = run.seed if shared is None else shared
            link.initial_seed = own if run.is_old or own != default else ours


def _iterate(original: Original, prepared: Prepared) -> Iterator[object]:
    if (run := run_of(prepared.base_dataloader)) is None:
        batches: Iterator[object] = original(prepared)
        return batches
    # The order follows the seed. Sharing generators is a collective, which a look would hang in.
    prepared.rng_types = None
    return _confirmed(original(prepared), run)


def _confirmed(batches: Iterator[object], run: Run) -> Iterator[object]:
    """accelerate reads a batch ahead, so only here is it known that the program wants a second."""
    run.reads_ahead = True
    try:
        batch = next(batches, run)
    finally:
        run.reads_ahead = False
    bookmark = run.reading
    while batch is not run:
        yield batch
        run.confirm(bookmark)
        batch = next(batches, run)
    run.confirm(bookmark)


def _set_epoch(original: Original, prepared: Prepared, epoch: int) -> None:
    """accelerate names each epoch by its own count, which a restart or a `break` leaves behind."""
    if (run := run_of(prepared.base_dataloader)) is None:
        original(prepared, epoch)
    elif not run.reads_ahead:
        prepared.base_dataloader.set_epoch(epoch)


def _files(folder: str, loaders: list[Prepared], rank: int) -> Iterator[tuple[Prepared, Path]]:
    """accelerate has all ranks write one file. That name is kept for rank 0's."""
    for number, loader in enumerate(loaders):
        if getattr(loader, "headrace_is_saved", False):
            name = f"dl_state_dict{f'_{number}' if number else ''}{f'.{rank}' if rank else ''}.bin"
            yield loader, Path(folder, name)


def _save(original: Original, folder: str, *arguments: Any, **keywords: Any) -> object:
    location = original(folder, *arguments, **keywords)
    for loader, path in _files(folder, *arguments[3:5]):
        torch.save(loader.state_dict(), path)
    return location


def _load(original: Original, folder: str, *arguments: Any, **keywords: Any) -> object:
    attributes = original(folder, *arguments, **keywords)
    loaders, rank, _, _, options = arguments[3:8]
    firsts = _files(folder, loaders, 0)
    for (loader, own), (_, first) in zip(_files(folder, loaders, rank), firsts, strict=True):
        if (path := own if own.exists() else first).exists():
            loader.load_state_dict(torch.load(path, **{"weights_only": True, **(options or {})}))
    return attributes
