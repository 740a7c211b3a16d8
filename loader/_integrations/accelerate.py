"""Makes accelerate, which rebuilds every loader as torch's, rebuild it as ours."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from headrace._integrations.hooks import wrap
from headrace._resume.sampling import chain
from headrace._resume.tracker import PositionTracker, tracker_of

# accelerate copies the attributes that its table names from the old loader to the new one's
# keywords. Adding to that table reaches callers that have already imported its functions by name.
_OWN, _TRACKER = "_headrace", "_headrace_tracker"

# One of accelerate's wrappers, which keeps the real loader as `base_dataloader`.
Prepared = Any
Original = Callable[..., Any]


def install(plain: Callable[..., object], stateful: Callable[..., Any]) -> None:
    """Make accelerate build its loaders with these two classes."""
    from accelerate import data_loader

    module: Any = data_loader
    keywords = module._PYTORCH_DATALOADER_KWARGS
    module._PYTORCH_DATALOADER_KWARGS = {**keywords, _OWN: None, _TRACKER: None}
    module.DataLoader = partial(_rebuild, plain, stateful)
    wrap(module.DataLoaderAdapter, "__init__", _adapt)
    for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
        wrap(kind, "__iter__", _iterate)
        wrap(kind, "set_epoch", _set_epoch)


def _adapt(
    original: Original,
    prepared: Prepared,
    dataset: object,
    use_stateful_dataloader: bool = False,
    **keywords: Any,
) -> None:
    from accelerate import PartialState
    from accelerate.data_loader import DataLoaderDispatcher

    own, tracker = keywords.pop(_OWN, None), keywords.pop(_TRACKER, None)
    if own is None:  # with `use_stateful_dataloader`, a stock loader is left to torchdata
        original(prepared, dataset, use_stateful_dataloader, **keywords)
        return
    if use_stateful_dataloader and tracker is None:
        raise ValueError(
            "use_stateful_dataloader=True needs a loader that can resume: "
            "prepare a headrace.StatefulDataLoader"
        )
    dispatches = issubclass(type(prepared), DataLoaderDispatcher)
    if tracker is not None and dispatches and PartialState().num_processes > 1:
        raise ValueError(
            "a StatefulDataLoader cannot resume while one process reads ahead for all the others: "
            "pass DataLoaderConfiguration(dispatch_batches=False)"
        )
    original(prepared, dataset, False, **keywords, **{_OWN: own, _TRACKER: tracker})
    prepared.use_stateful_dataloader = use_stateful_dataloader  # which `save_state` goes by


def _rebuild(
    plain: Callable[..., object], stateful: Callable[..., Any], dataset: object, **keywords: Any
) -> object:
    from accelerate.data_loader import BatchSamplerShard, SkipBatchSampler

    own, source = keywords.pop(_OWN, None), keywords.pop(_TRACKER, None)
    if own is not None:
        keywords.update(own.options.changed())
    if source is None:
        return plain(dataset, **keywords)

    tracker: PositionTracker = copy.deepcopy(source)
    name = "sampler" if keywords.get("batch_sampler") is None else "batch_sampler"
    sampler = keywords.get(name)
    if isinstance(sampler, SkipBatchSampler):
        # Augmentations follow a batch's position, so the skipped batches must still count.
        keywords[name] = sampler.batch_sampler
        tracker.skip += sampler.skip_batches
    elif isinstance(sampler, BatchSamplerShard):
        # accelerate seeds the sampler's generator at random, which a restart would not repeat.
        for link in chain(sampler):
            if isinstance(generator := getattr(link, "generator", None), torch.Generator):
                generator.manual_seed(tracker.given_seed or 0)
        _share_a_drawn_seed(tracker, keywords.get("generator"))
    every = tracker.save_every
    loader = stateful(dataset, seed=tracker.given_seed, snapshot_every_n_steps=every, **keywords)
    loader._adopt(tracker)
    return loader


def _share_a_drawn_seed(tracker: PositionTracker, generator: torch.Generator | None) -> None:
    """The ranks split one order among themselves, so all take the seed that rank 0 draws."""
    from accelerate.utils import broadcast_object_list

    if tracker.given_seed is None:
        (tracker.seed,) = broadcast_object_list([tracker.seed_from(generator)])


def _iterate(original: Original, prepared: Prepared) -> object:
    """accelerate names each epoch by its own count, which a restart or a `break` leaves behind."""
    if tracker := tracker_of(prepared.base_dataloader):
        # Passes from before `prepare` do not count, so a rank that looked at the data is in step.
        if tracker.is_chosen or "headrace_has_begun" in vars(prepared):
            prepared.iteration = tracker.upcoming().epoch
        prepared.headrace_has_begun = True
    return original(prepared)


def _set_epoch(original: Original, prepared: Prepared, epoch: int) -> None:
    """accelerate tells the samplers that it knows of. The loader tells them all."""
    if tracker_of(prepared.base_dataloader):
        prepared.iteration = epoch
        prepared.base_dataloader.set_epoch(epoch)
    else:
        original(prepared, epoch)
