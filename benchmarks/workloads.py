"""The workloads, who competes in each, and the settings that each may choose from."""

from dataclasses import replace

from benchmarks.spec import Contender, Job, Settings, Workload, grid


def catalogue(cores: int, device: str, in_flight: int = 256) -> dict[str, Workload]:
    large = Job("large", 1024 * cores, 64, device)
    dicts = Job("dicts", 4096, 16, id_field="input_ids")
    plain = Job("plain", 32768, 64)
    table = Job("table", 131072, 256)
    workloads = [
        *_images(cores, device),
        *_latency(in_flight),
        _drop_in("large", "Ready 3x224x224 tensors", large, [cores, cores // 2, 2 * cores, 0]),
        _drop_in("large-0", "Ready 3x224x224 tensors, no workers", large, [0]),
        _drop_in("dicts", "Dicts of small tensors, 2 workers", dicts, [2]),
        _drop_in("dicts-0", "Dicts of small tensors, no workers", dicts, [0]),
        _drop_in("table", "TensorDataset, no workers", table, [0]),
        _drop_in("plain", "Plain Python items, 2 workers", plain, [2]),
        _drop_in("plain-0", "Plain Python items, no workers", plain, [0]),
    ]
    return {workload.name: workload for workload in workloads}


def _drop_in(name: str, title: str, job: Job, workers: list[int]) -> Workload:
    candidates = grid(num_workers=workers)
    contenders = [
        Contender("torch", "pytorch:stock", candidates),
        Contender("headrace", "ours:stock", candidates),
    ]
    return Workload(name, title, job, contenders)


def _images(cores: int, device: str) -> list[Workload]:
    counts = [cores, 2 * cores]
    workers = grid(num_workers=counts)
    decoding = grid(num_workers=counts, decode=[True])
    dali: list[Settings] = grid(num_threads=counts)
    if device == "cuda":
        decoding += grid(num_workers=[max(1, cores // 4)], decode=[True])
        dali = grid(num_threads=counts, hw_decoder_load=[0.65, 0.9])

    in_every_recipe = [
        Contender("torch, Pillow", "pytorch:stock", workers),
        Contender(
            "torch, torchvision.io + v2",
            "pytorch:tensor_images",
            grid(num_workers=counts, normalise=["sample", "batch"]),
        ),
        Contender("headrace, decode=True", "ours:stock", decoding),
    ]
    in_the_plain_recipe = [
        Contender("headrace, stateful, decode=True", "ours:stateful", decoding),
        Contender("headrace, import only", "ours:stock", []),
        Contender("DALI", "dali:reader_pipeline", dali, requires="nvidia.dali"),
        Contender(
            "SPDL",
            "spdl:thread_pipeline",
            grid(decoder=["torchvision", "ffmpeg"], num_threads=counts),
            requires="spdl",
        ),
        Contender(
            "turboloader",
            "turbo:tar_loader",
            grid(pin_memory=[True, False]),
            requires="turboloader",
        ),
    ]
    job = Job("images", 512 * cores, 64, device, recipe="crop")
    return [
        Workload("images", "JPEGs, ImageNet recipe", job, in_every_recipe + in_the_plain_recipe),
        Workload(
            "trivial-augment",
            "JPEGs, with TrivialAugmentWide and RandomErasing",
            replace(job, recipe="trivial-augment"),
            in_every_recipe,
        ),
        Workload(
            "color-jitter",
            "JPEGs, with ColorJitter",
            replace(job, recipe="color-jitter"),
            in_every_recipe,
        ),
    ]


def _latency(in_flight: int) -> list[Workload]:
    lanes = grid(
        num_workers=[1], worker_type=["thread"], item_concurrency=[in_flight], prefetch_depth=[16]
    )
    ours = Contender("headrace", "ours:stock", lanes)
    # A torch worker has one sample in flight.
    torch = Contender("torch", "pytorch:stock", grid(num_workers=[in_flight]))
    threads = Contender("bare thread pool", "bare:ThreadPool", grid(in_flight=[in_flight]))
    tasks = Contender("bare asyncio loop", "bare:EventLoop", grid(in_flight=[in_flight]))
    job = Job("blocking", 32 * in_flight, 32)
    return [
        Workload("latency", f"20 ms a sample, {in_flight} threads", job, [threads, torch, ours]),
        Workload(
            "latency-async",
            f"20 ms a sample, {in_flight} tasks",
            replace(job, dataset="awaiting"),
            [tasks, ours],
        ),
    ]
