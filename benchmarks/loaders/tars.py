"""An image folder as tar shards, on the disk or behind a slow HTTP server."""

import asyncio
import io
import multiprocessing
import socket
import tarfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import headrace
from benchmarks.loaders.common import torch_arguments
from benchmarks.spec import Job

SHARDS, LATENCY = 8, 0.02


def prepare(job: Job) -> None:
    if (folder := _folder(job)).exists():
        return
    folder.mkdir()
    paths = sorted(job.folder.rglob("*.jpg"))
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w", format=tarfile.GNU_FORMAT) as tar:
            for path in paths[shard::SHARDS]:
                tar.add(path, f"{path.parent.name}.jpg")


def web_dataset(job: Job, folder: ImageFolder, **settings: Any) -> Iterable[Any]:
    import webdataset

    dataset = webdataset.WebDataset(_urls(job), shardshuffle=SHARDS).shuffle(100)
    arguments = torch_arguments(job, settings) | {"shuffle": False}
    return DataLoader(dataset.map(partial(_load, folder.transform)), **arguments)


def indexed(job: Job, folder: ImageFolder, **settings: Any) -> Iterable[Any]:
    load, index = partial(_load, folder.transform), _folder(job) / "index"
    dataset = headrace.shards.TarShards(_urls(job), load, index=index)
    return headrace.DataLoader(dataset, **torch_arguments(job, settings))


def _load(transform: Any, sample: dict[str, Any]) -> tuple[Any, int]:
    return transform(Image.open(io.BytesIO(sample["jpg"])).convert("RGB")), int(sample["__key__"])


def _folder(job: Job) -> Path:
    return job.folder.with_name(f"{job.folder.name}-tars")


def _urls(job: Job) -> str:
    place = str(_folder(job))
    if job.variant == "http":
        listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        fork = multiprocessing.get_context("fork")
        fork.Process(target=_serve, args=(listener, place), daemon=True).start()
        place = f"http://127.0.0.1:{listener.getsockname()[1]}"
    return f"{place}/{{0..{SHARDS - 1}}}.tar"


def _serve(listener: socket.socket, folder: str) -> None:
    """It shares the cores with the loader."""
    from aiohttp import web

    files = {path.name: memoryview(path.read_bytes()) for path in Path(folder).glob("*.tar")}

    async def answer(request: web.Request) -> web.Response:
        await asyncio.sleep(LATENCY)
        body = files[request.match_info["name"]][request.http_range]
        return web.Response(body=body, status=206 if "Range" in request.headers else 200)

    (application := web.Application()).router.add_get("/{name}", answer)
    web.run_app(application, sock=listener, print=None, access_log=None, shutdown_timeout=0)
