"""Reads a loader's attributes, and says which engine they ask for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import DataLoader

from headrace._core.decoder import Decoder
from headrace._core.options import Options, parse_device
from headrace._fetch.config import WorkerConfig
from headrace._fetch.datasets import is_async


@dataclass(frozen=True)
class LoaderPlan:
    """One engine, as data. Making it starts nothing."""

    config: WorkerConfig
    device: torch.device | None
    pins: bool
    cpu_depth: int
    gpu_depth: int  # 0 without a stage
    # How many index lists are pulled ahead of the trainer.
    window: int
    # How much `cpu_depth` and `window` grow with each further worker.
    depth_per_worker: int = 1

    @classmethod
    def of(
        cls,
        loader: DataLoader[Any],
        options: Options,
        decoder: Decoder | None,
    ) -> LoaderPlan:
        _check_combination(loader, options)
        device = None if options.device is None else parse_device(options.device)
        if decoder:
            device = decoder.plan.device
        config = _config(loader, options, decoder)
        on_host = device is None or device.type == "cpu"
        pins = on_host and loader.pin_memory and accelerator_type() not in (None, "mps")
        if not loader.num_workers:
            return cls(config, device, pins, 0, 0, 0)
        on_cuda = device is not None and device.type == "cuda"
        staged = pins or on_cuda or (decoder is not None and decoder.plan.in_stage)
        gpu_depth = options.device_prefetch_depth if staged else 0
        if options.prefetch_depth is None:
            factor = 2 if loader.prefetch_factor is None else loader.prefetch_factor
            window = cpu_depth = factor * loader.num_workers
        else:
            factor = 1
            cpu_depth = loader.num_workers + options.prefetch_depth
            window = cpu_depth + gpu_depth
        return cls(config, device, pins, cpu_depth, gpu_depth, window, factor)


def _check_combination(loader: DataLoader[Any], options: Options) -> None:
    if options.cache and options.decode in (None, False):
        raise ValueError("cache keeps what decode has decoded: pass decode=True too")
    if options.cache_bytes is not None and not options.cache:
        raise ValueError("cache_bytes bounds a cache: pass cache=True or cache=folder too")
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


def _config(loader: DataLoader[Any], options: Options, decoder: Decoder | None) -> WorkerConfig:
    return WorkerConfig(
        dataset=loader.dataset,
        collate_fn=loader.collate_fn,
        batched=loader.batch_sampler is not None,
        drop_last=loader.drop_last,
        num_workers=int(loader.num_workers),
        threaded=options.worker_type == "thread" and loader.num_workers > 0,
        worker_init_fn=loader.worker_init_fn,
        transform=options.transform,
        concurrency=options.item_concurrency,
        event_loop=options.event_loop,
        decoder=decoder,
        on_error=options.on_error,
        samples_all=options.on_error == "replace" and _samples_all(loader),
    )


def _samples_all(loader: DataLoader[Any]) -> bool:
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
