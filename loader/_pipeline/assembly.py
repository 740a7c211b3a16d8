"""Puts together the engine that a plan describes."""

import math
import warnings
import weakref
from typing import Any

from torch.utils.data.dataloader import DataLoader

from headrace._core import lifetime
from headrace._pipeline.auto import AutoCount
from headrace._pipeline.engines import Engine, Inline, Prefetching
from headrace._pipeline.plan import LoaderPlan, accelerator_type
from headrace._pipeline.scaler import Scaler
from headrace._pipeline.tally import Tally
from headrace._pipeline.task_source import TaskSource
from headrace._workers.group import WorkerGroup
from headrace._workers.pool import Pool
from headrace._workers.processes import ProcessWorkers
from headrace._workers.supervisor import Supervisor
from headrace._workers.threads import ThreadWorkers

# Beyond those in flight, how many batches of each worker the trainer may keep without a copy.
_KEPT_BATCHES = 3


def check(plan: LoaderPlan, loader: DataLoader[Any]) -> None:
    """Raise and warn where torch's `iter()` does. Programs filter on its warnings' first words."""
    if loader.timeout and not loader.num_workers:
        raise AssertionError("timeout needs workers: pass num_workers > 0, or timeout=0")
    if loader.num_workers and not plan.window:
        raise AssertionError("prefetch_factor must be greater than 0")
    if not isinstance(loader.num_workers, AutoCount):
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


def build(
    plan: LoaderPlan,
    loader: DataLoader[Any],
    tasks: TaskSource,
    tally: Tally,
    scaler: Scaler | None,
    owner: object,
) -> Engine:
    """An engine that is yet to be started. It stops when `owner` is collected.

    `owner` must keep the plan. The user's objects in it may refer back to `owner`, as a
    `collate_fn` that is a method of the loader does, so the engine holds them weakly where it can.
    """
    config = plan.config
    startup = tasks.open(loader, config)
    tally.set_layout(config.num_workers, plan.cpu_depth, plan.gpu_depth)
    if not config.num_workers:
        inline = Inline(config, startup, tally.loop)
        if inline.needs_stopping or plan.device is not None:
            lifetime.watch(owner, inline)
        return inline

    workers: WorkerGroup
    if config.threaded:
        workers = ThreadWorkers(config, startup)
    else:
        fewest = 1 if scaler else config.num_workers
        window = plan.window - plan.depth_per_worker * (config.num_workers - fewest)
        buffers = math.ceil(window / fewest) + _KEPT_BATCHES
        workers = ProcessWorkers(config, loader.multiprocessing_context, startup, buffers)
    schedule = tasks.schedule(loader, plan)
    pool = Pool(workers, config.num_workers, plan.cpu_depth, loader.in_order, schedule)
    supervisor = Supervisor(pool, weakref.proxy(config), loader.timeout, tasks.can_retry)
    engine = Prefetching(pool, supervisor, tally, scaler)
    lifetime.watch(owner, engine)
    return engine
