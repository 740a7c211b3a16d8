"""Follows a loader into Lightning's `Trainer` or Fabric, which may swap its sampler."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any

from headrace._config import OPTIONS
from headrace._core import keys, torch_private
from headrace._core.seeds import derive
from headrace._frameworks import lightning_trainer
from headrace._frameworks.checkpoints import gathered
from headrace._frameworks.hooks import Original, wrap
from headrace._resume.ranks import claim_of
from headrace._resume.run import Run, run_of
from headrace._resume.sampling import chain, generators_of
from headrace.samplers._ranks import Claim
from headrace.samplers._resumable import ResumableSampler


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if module := sys.modules.get(f"{package}.trainer.connectors.data_connector"):
            takes = "self dataloader shuffle mode"
            wrap(module._DataConnector, "_prepare_dataloader", _prepare_for_trainer, takes)
            lightning_trainer.install(sys.modules[f"{package}.loops.fit_loop"])
    for package in ("lightning.fabric", "lightning_fabric"):
        if module := sys.modules.get(f"{package}.fabric"):
            takes = "self dataloader use_distributed_sampler"
            wrap(module.Fabric, "_setup_dataloader", _prepare_for_fabric, takes)
            wrap(module.Fabric, "save", _save_every_rank, "self path state")
            wrappers = sys.modules[f"{package}.wrappers"]
            wrap(
                wrappers, "_set_sampler_epoch", lightning_trainer.leave_unnamed, "dataloader epoch"
            )


def name_keywords(constructor: Any, given: Iterable[str]) -> None:
    """Add those of our options that were `given` to the constructor's signature.

    Lightning passes on what the signature names, and takes `**kwargs` to mean torch's keywords.
    An option that no caller has given stays out: the subclass may be passing it itself.
    """
    if constructor.__module__.startswith("headrace.") or not (ours := OPTIONS.keys() & given):
        return
    signature = inspect.signature(constructor)
    *named, last = signature.parameters.values()
    if last.kind is Parameter.VAR_KEYWORD and (missing := ours - signature.parameters.keys()):
        added = [
            Parameter(n, Parameter.KEYWORD_ONLY, default=OPTIONS[n].default)
            for n in sorted(missing)
        ]
        constructor.__signature__ = signature.replace(parameters=[*named, *added, last])


def _prepare_for_trainer(
    original: Original, connector: Any, dataloader: Any, shuffle: bool, mode: Any
) -> object:
    if not hasattr(dataloader, "_headrace") or mode == "predict":
        return original(connector, dataloader, shuffle, mode)
    strategy = connector.trainer.strategy
    if _tell_ranks(dataloader, strategy, connector._requires_distributed_sampler(dataloader)):
        rebuilt = dataloader
    else:
        rebuilt = original(connector, dataloader, shuffle, mode)
    if run := run_of(dataloader):
        _hand_over(
            dataloader, rebuilt, run if rebuilt is dataloader else run.handed_over(), strategy
        )
    return rebuilt


def _prepare_for_fabric(
    original: Original,
    fabric: Any,
    dataloader: Any,
    use_distributed_sampler: bool = True,
    *arguments: Any,
    **keywords: Any,
) -> object:
    if hasattr(dataloader, "_headrace"):
        splits = use_distributed_sampler and fabric._requires_distributed_sampler(dataloader)
        use_distributed_sampler &= not _tell_ranks(dataloader, fabric.strategy, splits)
    wrapper = original(fabric, dataloader, use_distributed_sampler, *arguments, **keywords)
    if run := run_of(dataloader):
        _hand_over(dataloader, wrapper._dataloader, run.handed_over(), fabric.strategy)
    return wrapper


def _tell_ranks(loader: Any, strategy: Any, is_to_be_split: bool) -> bool:
    """Returns whether a batch sampler of ours now splits, where Lightning could not rebuild it."""
    told = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    claim = Claim(told.get("rank"), told.get("num_replicas"))
    sampler = torch_private.index_sampler(loader)
    splits = (
        is_to_be_split and isinstance(sampler, ResumableSampler) and sampler is not loader.sampler
    )
    for link in chain(sampler):
        if isinstance(link, ResumableSampler):
            own = Claim() if splits and link._share.own.num_replicas == 1 else link._share.own
            link._share = replace(link._share, own=own, told=claim)
    if (run := run_of(loader)) and (
        claim_of(sampler) == Claim() or (is_to_be_split and not splits)
    ):
        run.framework_ranks = claim
    return splits


def _hand_over(loader: Any, rebuilt: Any, run: Run, strategy: Any) -> None:
    is_swapped = rebuilt.sampler is not loader.sampler and hasattr(rebuilt.sampler, "seed")
    shares_batches = run.framework_ranks.num_replicas not in (
        None,
        getattr(strategy, "world_size", 1),
    )
    if is_swapped or shares_batches:  # The ranks need one order, or one batch's draws.
        run.seed = strategy.broadcast(run.seed_from(loader.generator))
        run.given_seed = None if run.given_seed is None else run.seed
    if is_swapped:
        wrapped = {each: each.initial_seed() for each in generators_of(loader.sampler)}
        run.seed_order = partial(_seed_order, rebuilt.sampler, rebuilt.sampler.seed, wrapped)
    loader._share_run(rebuilt, run)


def _seed_order(swapped: Any, own_seed: int, wrapped: dict[Any, int], run: Run, _: object) -> None:
    """Lightning's sampler knows nothing of the loader's seed, and hides the one that it wraps."""
    assert run.seed is not None
    swapped.seed = own_seed if run.is_old else run.seed
    key = keys.sampler(run.seed, run.reading.position.epoch, "start")
    for generator, first_seed in () if run.is_old else wrapped.items():
        generator.manual_seed(derive(keys.sampler_generator(key, first_seed)))


def _save_every_rank(
    original: Original, fabric: Any, path: Any, state: dict[str, Any], *rest: Any, **more: Any
) -> None:
    """Only rank 0 writes what is not a model or an optimizer."""
    loaders = {key: getattr(each, "_dataloader", each) for key, each in state.items()}
    states = {key: gathered(each.state_dict()) for key, each in loaders.items() if run_of(each)}
    original(fabric, path, {**state, **states} if states else state, *rest, **more)
