"""Describes the stages that a loader's options add up to."""

from typing import Any

from torch.utils.data import DataLoader

from headrace._engine.blueprint import Blueprint
from headrace._fetch.datasets import is_async
from headrace._fetch.table import is_table
from headrace._options import Options

# A stage's name, then where it runs or what bounds it, then any details.
Row = tuple[str, str, list[str]]


def explain(loader: DataLoader[Any], options: Options, positional: bool) -> str:
    lines = []
    for name, place, details in _stages(loader, Blueprint.of(loader, options, positional)):
        lines.append(f"{name:<11}{place}")
        lines += [f"{'':<13}{detail}" for detail in details]
    return "\n".join(lines)


def outline(loader: DataLoader[Any], options: Options, positional: bool) -> str:
    stages = _stages(loader, Blueprint.of(loader, options, positional))
    return " -> ".join(f"{name} [{place}]" for name, place, _ in stages)


def _stages(loader: DataLoader[Any], blueprint: Blueprint) -> list[Row]:
    recipe, decode = blueprint.recipe, blueprint.decode
    workers = stage = "in next()"
    if recipe.num_workers:
        workers = f"in worker {'threads' if recipe.threaded else 'processes'}"
        stage = "in the stage thread"

    rows: list[Row] = []
    if not recipe.streaming:
        sampler = (
            loader.sampler if loader.batch_size or not recipe.batched else loader.batch_sampler
        )
        batches = [f"batches of {loader.batch_size}"] if loader.batch_size else []
        ahead = f", {blueprint.window} batches ahead" if blueprint.window else ""
        rows.append(("sampler", f"in next(){ahead}", [type(sampler).__name__, *batches]))
    rows.append(("fetch", _fetching(blueprint, workers), [type(loader.dataset).__name__]))
    if is_table(recipe):
        rows[-1][2].append("one gather for each tensor")
    if recipe.transform is not None:
        rows.append(("transform", workers, []))

    collate = "collate", workers, [getattr(recipe.collate_fn, "__name__", repr(recipe.collate_fn))]
    in_stage = decode is not None and decode.make_stage is not None
    late = decode is not None and decode.decoding.collates_late
    if decode and not in_stage:
        rows.append(("decode", workers, decode.description))
    if not (in_stage or late):
        rows.append(collate)
    if blueprint.cpu_depth:
        rows.append(("CPU queue", f"at most {blueprint.cpu_depth} batches", []))
    if decode and in_stage:
        rows.append(("decode", stage, decode.description))
        if not late:
            rows.append(("collate", stage, collate[2]))
    if blueprint.device is not None and blueprint.device.type != "cpu":
        place = f"{stage}, on a side stream" if blueprint.device.type == "cuda" else "in next()"
        rows.append(("transfer", f"to {blueprint.device}, {place}", []))
    elif blueprint.pins:
        rows.append(("transfer", f"to pinned memory, {stage}", []))
    if blueprint.gpu_depth:
        rows.append(("GPU queue", f"at most {blueprint.gpu_depth} batches", []))
    if late:
        rows.append(("collate", "in next()", collate[2]))
    return rows


def _fetching(blueprint: Blueprint, workers: str) -> str:
    recipe = blueprint.recipe
    place = f"{workers}: {recipe.num_workers}" if recipe.num_workers else workers
    if is_async(recipe.dataset):
        return f"{place}, with at most {recipe.concurrency} tasks each"
    if recipe.concurrency > 1:
        return f"{place}, with {recipe.concurrency} lanes each"
    return place
