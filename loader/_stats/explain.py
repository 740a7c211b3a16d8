"""Describes the stages that a loader's options add up to."""

from collections.abc import Mapping

from headrace._config import Config
from headrace._core.datasets import is_async
from headrace._core.messages import Line
from headrace._engine.auto import AutoCount
from headrace._engine.fetch.table import is_table

# A stage's name, then where it runs or what bounds it, then any details.
Part = tuple[str, str, list[str]]


def explain(config: Config, decoded: Mapping[Line, int]) -> str:
    lines = []
    for name, place, details in _stages(config):
        if name == "decode" and config.decoder:
            details = config.decoder.describe(decoded)
        lines.append(f"{name:<11}{place}")
        lines += [f"{'':<13}{detail}" for detail in details]
    return "\n".join(lines)


def outline(config: Config) -> str:
    stages = _stages(config)
    return " -> ".join(f"{name} [{place}]" for name, place, _ in stages)


def _stages(config: Config) -> list[Part]:
    decode = config.decoder
    workers = stage = "in next()"
    if config.num_workers:
        workers = f"in worker {'threads' if config.threaded else 'processes'}"
        stage = "in the stage thread"

    rows: list[Part] = []
    if not config.streaming:
        sampler = (
            config.sampler if config.batch_size or not config.batched else config.index_sampler
        )
        batches = [f"batches of {config.batch_size}"] if config.batch_size else []
        ahead = f", {config.window} batches ahead" if config.window else ""
        rows.append(("sampler", f"in next(){ahead}", [type(sampler).__name__, *batches]))
    rows.append(("fetch", _fetching(config, workers), [type(config.dataset).__name__]))
    if isinstance(count := config.num_workers, AutoCount):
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
    if config.cpu_depth:
        rows.append(("CPU queue", f"at most {config.cpu_depth} batches", []))
    if decode and in_stage:
        rows.append(("decode", stage, []))
    if collates_in == "stage":
        rows.append(("collate", stage, collate[2]))
    if config.destination is not None and config.destination.type != "cpu":
        place = f"{stage}, on a side stream" if config.destination.type == "cuda" else "in next()"
        rows.append(("transfer", f"to {config.destination}, {place}", []))
    elif config.pins:
        rows.append(("transfer", f"to pinned memory, {stage}", []))
    if config.gpu_depth:
        rows.append(("GPU queue", f"at most {config.gpu_depth} batches", []))
    if collates_in == "next":
        rows.append(("collate", "in next()", collate[2]))
    return rows


def _fetching(config: Config, workers: str) -> str:
    place = f"{workers}: {config.num_workers}" if config.num_workers else workers
    if is_async(config.dataset):
        return f"{place}, with at most {config.item_concurrency} tasks each"
    if config.item_concurrency > 1:
        return f"{place}, with {config.item_concurrency} threads each"
    return place
