"""What runs in a trial's process. Each trial yields its result while its loader is still alive."""

import gc
import inspect
import os
import pkgutil
import platform
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks import usage
from benchmarks.spec import Job, Settings


class BadEpochError(Exception):
    """A loader did not deliver the work that was asked of it."""


class Trial:
    """A contender on a job. Entering it builds the loader; all other preparation comes before."""

    def __init__(self, job: Job, build: str, settings: Settings) -> None:
        torch.manual_seed(0)
        self.job = job
        self.settings = settings
        self.dataset = pkgutil.resolve_name(f"benchmarks.{job.dataset}")(job)
        torch.empty(1, device=job.device)  # Starting CUDA is the trainer's cost, not a loader's.
        start = time.perf_counter()
        self.build = pkgutil.resolve_name(f"benchmarks.loaders.{build}")
        self.import_seconds = time.perf_counter() - start
        if prepare := getattr(inspect.getmodule(self.build), "prepare", None):
            prepare(job)
        # The imports leave a full collection due, which would stall whoever happens to trigger it.
        gc.collect()

    def __enter__(self) -> "Trial":
        self.loader = self.build(self.job, self.dataset, **self.settings)
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self.loader, "close"):
            self.loader.close()
        del self.loader

    def epoch(self) -> Iterable[Any]:
        if self.job.device == "cpu":
            return self.loader
        return ((_on_gpu(data), ids) for data, ids in self.loader)

    def drain(self, batches: Iterable[Any], delivered: int = 0) -> None:
        """Consumes the rest of an epoch, doing nothing but count it."""
        field = self.job.id_field
        delivered += sum(len(batch[field]) for batch in batches)
        self.synchronize()
        if delivered != self.job.samples:
            raise BadEpochError(f"{delivered} samples came, not {self.job.samples}")

    def cache_hits(self) -> float:
        stats = (
            self.loader.stats()
            if "cache" in self.settings and hasattr(self.loader, "stats")
            else None
        )
        return stats.samples * (stats.cache_hit_rate or 0) if stats else 0

    def synchronize(self) -> None:
        if self.job.device == "cuda":
            torch.cuda.synchronize()


def _on_gpu(data: torch.Tensor | list[torch.Tensor]) -> Any:
    return list(map(_on_gpu, data)) if isinstance(data, list) else data.cuda(non_blocking=True)


@contextmanager
def timing(job: Job, build: str, settings: Settings, seconds: float) -> Iterator[dict[str, float]]:
    """Times the first batch, finishes that epoch as a warm-up, then times whole epochs."""
    trial = Trial(job, build, settings)
    start = time.perf_counter()
    with trial:
        batches = iter(trial.epoch())
        delivered = len(next(batches)[job.id_field])
        trial.synchronize()
        first_batch = time.perf_counter() - start
        trial.drain(batches, delivered)

        samples, elapsed = 0, 0.0
        hits, cpu = trial.cache_hits(), usage.cpu_seconds()
        start = time.perf_counter()
        while elapsed <= seconds:
            trial.drain(trial.epoch())
            samples += job.samples
            elapsed = time.perf_counter() - start
        yield {
            "samples_per_second": samples / elapsed,
            "cpu_seconds_per_sample": (usage.cpu_seconds() - cpu) / samples,
            "cache_hit_rate": (trial.cache_hits() - hits) / samples,
            "first_batch_seconds": first_batch,
            "import_seconds": trial.import_seconds,
        }


@contextmanager
def audit(job: Job, build: str, settings: Settings, pause: float) -> Iterator[None]:
    """Checks an epoch, pausing after one batch so that the queues fill as they do in training."""
    with Trial(job, build, settings) as trial:
        seen: list[int] = []
        for batch in trial.epoch():
            if not seen:
                time.sleep(pause)
            ids = torch.as_tensor(batch[job.id_field])
            seen += ids.reshape(len(ids), -1)[:, 0].tolist()
            if job.recipe is not None:
                images = batch[0][0] if job.recipe == "views" else batch[0]
                check_images(images, (len(ids), 3, job.side, job.side))
        trial.synchronize()
        check_epoch(seen, job.samples)
        yield


def check_epoch(seen: list[int], samples: int) -> None:
    missing = set(range(samples)).difference(seen)
    if missing or len(seen) != samples:
        raise BadEpochError(f"{len(seen)} samples came, and {len(missing)} of {samples} never did")


def check_images(images: torch.Tensor, shape: tuple[int, ...]) -> None:
    if images.dtype != torch.float32 or images.shape != shape or not images.is_contiguous():
        found = f"{images.dtype} {tuple(images.shape)} with strides {images.stride()}"
        raise BadEpochError(f"images must be contiguous float32 {shape}, not {found}")
    # Normalising maps 0..1 to about -2.1..2.6.
    low, high = (bound.item() for bound in images.aminmax())
    if not -2.2 < low < 0 < high < 2.7:
        raise BadEpochError(f"images from {low:.2f} to {high:.2f} are not normalised")


@contextmanager
def machine() -> Iterator[dict[str, Any]]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    yield {
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
    }
