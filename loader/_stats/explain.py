"""Describes the stages that a loader's options add up to."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data.dataloader import DataLoader

from headrace._core.messages import Line
from headrace._fetch.datasets import is_async
from headrace._fetch.table import is_table
from headrace._pipeline.auto import AutoCount
from headrace._pipeline.plan import LoaderPlan

# A stage's name, then where it runs or what bounds it, then any details.
Row = tuple[str, str, list[str]]


def explain(loader: DataLoader[Any], plan: LoaderPlan, decoded: Mapping[Line, int]) -> str:
    lines = []
    for name, place, details in _stages(loader, plan):
        if name == "decode" and plan.config.decoder:
            details = plan.config.decoder.describe(decoded)
        lines.append(f"{name:<11}{place}")
        lines += [f"{'':<13}{detail}" for detail in details]
    return "\n".join(lines)


def outline(loader: DataLoader[Any], plan: LoaderPlan) -> str:
    stages = _stages(loader, plan)
    return " -> ".join(f"{name} [{place}]" for name, place, _ in stages)


def _stages(loader: DataLoader[Any], plan: LoaderPlan) -> list[Row]:
    config = plan.config
    decode = config.decoder.plan if config.decoder else None
    workers = stage = "in next()"
    if config.num_workers:
        workers = f"in worker {'threads' if config.threaded else 'processes'}"
        stage = "in the stage thread"

    rows: list[Row] = []
    if not config.streaming:
        sampler = (
            loader.sampler if loader.batch_size or not config.batched else loader.batch_sampler
        )
        batches = [f"batches of {loader.batch_size}"] if loader.batch_size else []
        ahead = f", {plan.window} batches ahead" if plan.window else ""
        rows.append(("sampler", f"in next(){ahead}", [type(sampler).__name__, *batches]))
    rows.append(("fetch", _fetching(plan, workers), [type(loader.dataset).__name__]))
    if isinstance(count := loader.num_workers, AutoCount):
        rows[-1][2].append(f'num_workers="auto" chose {count}: {count.reason}')
    if is_table(config):
        rows[-1][2].append("one gather for each tensor")
    if config.transform is not None:
        rows.append(("transform", workers, []))

    collate = "collate", workers, [getattr(config.collate_fn, "__name__", repr(config.collate_fn))]
    in_stage = decode is not None and decode.in_stage
    collates_in = decode.collates_in if decode else "worker"
    if decode and not in_stage:
        rows.append(("decode", workers, []))
    if collates_in == "worker":
        rows.append(collate)
    if plan.cpu_depth:
        rows.append(("CPU queue", f"at most {plan.cpu_depth} batches", []))
    if decode and in_stage:
        rows.append(("decode", stage, []))
    if collates_in == "stage":
        rows.append(("collate", stage, collate[2]))
    if plan.device is not None and plan.device.type != "cpu":
        place = f"{stage}, on a side stream" if plan.device.type == "cuda" else "in next()"
        rows.append(("transfer", f"to {plan.device}, {place}", []))
    elif plan.pins:
        rows.append(("transfer", f"to pinned memory, {stage}", []))
    if plan.gpu_depth:
        rows.append(("GPU queue", f"at most {plan.gpu_depth} batches", []))
    if collates_in == "next":
        rows.append(("collate", "in next()", collate[2]))
    return rows


def _fetching(plan: LoaderPlan, workers: str) -> str:
    config = plan.config
    place = f"{workers}: {config.num_workers}" if config.num_workers else workers
    if is_async(config.dataset):
        return f"{place}, with at most {config.concurrency} tasks each"
    if config.concurrency > 1:
        return f"{place}, with {config.concurrency} threads each"
    return place
