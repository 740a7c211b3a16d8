"""Puts together the engine that a blueprint describes."""

import math
import warnings
import weakref
from typing import Any

from torch.utils import data

from headrace import _lifetime
from headrace._engine.blueprint import Blueprint, accelerator_type
from headrace._engine.cuda import Pinning, Upload
from headrace._engine.finisher import Finisher
from headrace._engine.sources import Inline, Prefetching
from headrace._engine.stage import Stage
from headrace._engine.transfer import Transfer
from headrace._stats.tally import Tally
from headrace._workers.crew import Crew
from headrace._workers.pool import Pool
from headrace._workers.processes import ProcessCrew
from headrace._workers.schedule import FirstFree, Rotation, Schedule
from headrace._workers.threads import ThreadCrew
from headrace._workers.watch import Watch

# Beyond those in flight, how many batches of each worker the trainer may keep without a copy.
_KEPT_BATCHES = 3


def check(blueprint: Blueprint, loader: data.DataLoader[Any]) -> None:
    """Raise and warn where torch's `iter()` does. Programs filter on its warnings' first words."""
    if loader.timeout and not loader.num_workers:
        raise AssertionError("timeout needs workers: pass num_workers > 0, or timeout=0")
    if loader.num_workers and not blueprint.window:
        raise AssertionError("prefetch_factor must be greater than 0")
    loader.check_worker_number_rationality()
    if not loader.pin_memory:
        return
    if loader.pin_memory_device:
        warnings.warn("pin_memory_device is deprecated, and has no effect", stacklevel=2)
    reason = {None: "no accelerator is found", "mps": "not supported on MPS"}.get(
        accelerator_type()
    )
    if reason:
        text = f"'pin_memory' argument is set as true but {reason}, so batches are not pinned"
        warnings.warn(text, stacklevel=2)


def start(
    blueprint: Blueprint,
    loader: data.DataLoader[Any],
    seeds: tuple[int, int | None],
    tally: Tally,
    owner: object,
) -> tuple[Inline | Prefetching, Transfer]:
    """Start the engine. It stops when `owner`, which keeps the recipe, is collected.

    The user's objects may refer to `owner`, as a `collate_fn` that is a method of the loader does.
    An engine that is being watched holds on to them only where its threads need them.
    """
    recipe = blueprint.recipe
    tally.set_layout(recipe.num_workers, blueprint.cpu_depth, blueprint.gpu_depth)
    tally.streaming = recipe.streaming
    source: Inline | Prefetching
    if not recipe.num_workers:
        finisher = _finisher(blueprint)
        source = Inline(recipe, finisher)
        if source.needs_stopping:
            _lifetime.watch(owner, source)
        return source, finisher.transfer

    crew: Crew
    if recipe.threaded:
        crew = ThreadCrew(recipe)
    else:
        buffers = math.ceil(blueprint.window / recipe.num_workers) + _KEPT_BATCHES
        crew = ProcessCrew(recipe, loader.multiprocessing_context, seeds, buffers)
    schedule = _schedule(blueprint, loader)
    pool = Pool(crew, recipe.num_workers, blueprint.cpu_depth, loader.in_order, schedule)
    source = Prefetching(pool, Watch(pool, weakref.proxy(recipe), loader.timeout), tally)
    _lifetime.watch(owner, source)
    try:
        for worker in range(recipe.num_workers):
            crew.start(worker)
        # Only now, since neither a thread nor a CUDA context should exist before a fork.
        finisher = _finisher(blueprint)
        if isinstance(schedule, FirstFree):
            source.add_collector()
        if blueprint.gpu_depth:
            source.add_stage(Stage(pool, finisher, blueprint.gpu_depth))
    except BaseException:
        _lifetime.shut_down(source)
        raise
    return source, finisher.transfer


def _schedule(blueprint: Blueprint, loader: data.DataLoader[Any]) -> Schedule:
    recipe = blueprint.recipe
    if recipe.positional and not recipe.streaming:
        # Lanes need enough batches in hand to stay full.
        spare = math.ceil((recipe.concurrency - 1) / (loader.batch_size or 1))
        return FirstFree(1 + spare)
    return Rotation(None if loader.in_order else blueprint.cpu_depth)


def _finisher(blueprint: Blueprint) -> Finisher:
    device, decode = blueprint.device, blueprint.decode
    transfer: Transfer
    if device is not None and device.type == "cuda":
        transfer = Upload(device)
    else:
        transfer = Pinning() if blueprint.pins else Transfer(device)
    stage = decode.make_stage(transfer.device) if decode and decode.make_stage else None
    return Finisher(transfer, stage)
