"""Reads a loader's attributes, and says which engine they ask for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import data

from headrace import _seeds
from headrace._fetch.datasets import is_async
from headrace._fetch.recipe import Recipe
from headrace._options import Options, parse_device

if TYPE_CHECKING:
    from headrace._decode.setup import Setup


@dataclass(frozen=True)
class Blueprint:
    """One engine, as data. Making it starts nothing."""

    recipe: Recipe
    decode: Setup | None
    device: torch.device | None
    pins: bool
    cpu_depth: int
    gpu_depth: int  # 0 without a stage
    # How many index lists are pulled ahead of the trainer.
    window: int

    @classmethod
    def of(cls, loader: data.DataLoader[Any], options: Options, positional: bool) -> Blueprint:
        _check_combination(loader, options)
        device = None if options.device is None else parse_device(options.device)
        decode = None
        if options.decode not in (None, False):
            from headrace._decode.setup import set_up  # importing torchvision takes seconds

            decode = set_up(loader, options)
            device = decode.decoding.device
        recipe = _recipe(loader, options, positional, decode)
        on_host = device is None or device.type == "cpu"
        pins = on_host and loader.pin_memory and accelerator_type() not in (None, "mps")
        if not loader.num_workers:
            return cls(recipe, decode, device, pins, 0, 0, 0)
        on_cuda = device is not None and device.type == "cuda"
        staged = pins or on_cuda or (decode is not None and decode.make_stage is not None)
        gpu_depth = options.device_prefetch_depth if staged else 0
        if options.prefetch_depth is None:
            factor = 2 if loader.prefetch_factor is None else loader.prefetch_factor
            window = cpu_depth = factor * loader.num_workers
        else:
            cpu_depth = loader.num_workers + options.prefetch_depth
            window = cpu_depth + gpu_depth
        return cls(recipe, decode, device, pins, cpu_depth, gpu_depth, window)


def _check_combination(loader: data.DataLoader[Any], options: Options) -> None:
    threaded = options.worker_type == "thread"
    if options.event_loop is not None and loader.num_workers and not threaded:
        raise ValueError(
            "a worker process cannot use the trainer's event_loop: "
            "pass worker_type='thread', or leave event_loop out"
        )
    if options.event_loop is not None and not is_async(loader.dataset):
        raise ValueError(
            "event_loop needs a dataset with `async def __getitem__` or `__aiter__`: leave it out"
        )
    if threaded and loader.multiprocessing_context is not None:
        raise ValueError("thread workers have no multiprocessing_context: leave one of the two out")
    if threaded and loader.num_workers > 1 and isinstance(loader.dataset, data.IterableDataset):
        raise ValueError(
            "get_worker_info() cannot tell threads apart, so each would yield the whole stream: "
            "pass num_workers=1, or worker_type='process'"
        )


def _recipe(
    loader: data.DataLoader[Any], options: Options, positional: bool, decode: Setup | None
) -> Recipe:
    # Torch shards DataPipes by the process group alone.
    rank, world_size = _seeds.rank_and_world() if positional or _seeds.is_distributed() else (0, 1)
    return Recipe(
        dataset=decode.dataset if decode else loader.dataset,
        collate_fn=loader.collate_fn,
        batched=loader.batch_sampler is not None,
        drop_last=loader.drop_last,
        num_workers=loader.num_workers,
        threaded=options.worker_type == "thread" and loader.num_workers > 0,
        worker_init_fn=loader.worker_init_fn,
        transform=options.transform,
        concurrency=options.item_concurrency,
        event_loop=options.event_loop,
        decoding=decode.decoding if decode else None,
        on_error=options.on_error,
        samples_all=options.on_error == "replace" and _samples_all(loader),
        positional=positional,
        rank=rank,
        world_size=world_size,
    )


def _samples_all(loader: data.DataLoader[Any]) -> bool:
    """Any other sampler may be keeping a validation split out of training."""
    if loader.batch_sampler is not None and loader.batch_size is None:
        return False
    sampler = loader.sampler
    source = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    stock = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)
    return type(sampler) in stock and source is loader.dataset


def accelerator_type() -> str | None:
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else None
