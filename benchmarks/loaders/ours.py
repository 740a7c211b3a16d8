"""headrace, given the dataset and arguments that torch is given."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import headrace
from benchmarks.loaders.common import torch_arguments
from benchmarks.spec import Job, Settings


def stock(job: Job, dataset: Any, **settings: Any) -> Iterable[Any]:
    return headrace.DataLoader(dataset, **_arguments(job, settings))


def stateful(job: Job, dataset: Any, **settings: Any) -> Iterable[Any]:
    return headrace.StatefulDataLoader(dataset, seed=0, **_arguments(job, settings))


def staged(job: Job, dataset: Any, **settings: Any) -> Iterable[Any]:
    """Decodes on the stage's thread even without a GPU."""
    dataset.transform = headrace.ImageDecoder(dataset.transform, backend="dali")
    return stock(job, dataset, **settings)


def clips(job: Job, dataset: Any, **settings: Any) -> Iterable[Any]:
    from benchmarks.videos import with_headrace

    dataset.reader = with_headrace
    return stock(job, dataset, **settings)


class AlwaysFirst:
    """A new loader for each epoch, so that each pays for filling a cache, and for removing it."""

    def __init__(self, job: Job, dataset: Any, **settings: Any) -> None:
        self.build = partial(stock, job, dataset, **settings)

    def __iter__(self) -> Iterator[Any]:
        with self.build() as loader:
            yield from loader


def _arguments(job: Job, settings: Settings) -> dict[str, Any]:
    arguments = torch_arguments(job, settings)
    if job.device == "cuda" and (settings.get("decode") or settings.get("device")):
        arguments.update(device="cuda", pin_memory=False)
    return arguments
