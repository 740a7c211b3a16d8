"""What the contenders share: a file as an iterable dataset, and a running stream."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from benchmarks.streams.corpus import Document, TokenFile


class Running(NamedTuple):
    batches: Iterator[Mapping[str, Any]]
    state: Callable[[], object]


def run_loader(loader: Any, state: object) -> Running:
    """Start headrace's or torchdata's `StatefulDataLoader`."""
    if state is not None:
        loader.load_state_dict(state)
    return Running(iter(loader), loader.state_dict)


def own_indices(file: TokenFile) -> range:
    worker = get_worker_info()
    return range(worker.id, len(file), worker.num_workers) if worker else range(len(file))


class InOrder(IterableDataset[Document]):
    def __init__(self, file: TokenFile) -> None:
        self.file, self.position = file, 0

    def __iter__(self) -> Iterator[Document]:
        for index in own_indices(self.file)[self.position :]:
            self.position += 1
            yield self.file[index]
        self.position = 0

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]
