"""Reads samples from tar files by their offsets."""

import multiprocessing
import operator
import os
import random
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, cast

import platformdirs
import torch
from torch.utils.data import Dataset
from tqdm import tqdm

from headrace._core.machine import usable_cores
from headrace._engine.auto import AutoCount
from headrace._loader import DataLoader

from . import _index
from ._index import HEADER_BYTES, Index, Member
from ._storage import BadReply, Storage, Urls, is_remote

# Samples that lie this close are read in one request, up to this size.
_GAP_BYTES, _JOINED_BYTES = 2**16, 2**23
_MOST_INDEXERS, _LEAST_REMOTE_INDEXERS = 16, 8

# A sample's position in its batch, and its members.
_Wanted = tuple[int, list[Member]]


class TarShards(Dataset[Any]):
    """A sample is the dict that WebDataset gives before decoding: bytes by their files' endings.

    Args:
        urls: A path, an fsspec URL, a glob or a brace pattern, or a list of them.
        transform: Called on each sample.
        index: The folder that keeps the shards' indices. By default, the user's cache folder.
        storage_options: Keywords for fsspec's file system, such as an endpoint or credentials.
    """

    def __init__(
        self,
        urls: Urls,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        index: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.transform = transform
        self._storage = Storage(dict(storage_options or {}))
        self._shards = self._storage.find(urls)
        default = os.path.join(platformdirs.user_cache_dir("headrace"), "shards")
        self._folder = os.path.abspath(os.path.expanduser(index or default))
        self._paths = [_index.path_of(self._folder, shard) for shard in self._shards]
        found = [*map(_index.find, self._paths)]
        if missing := [number for number, each in enumerate(found) if each is None]:
            self._build(missing)
            found = [*map(_index.find, self._paths)]
        self._indices = cast(list[Index], found)
        self._starts = [0, *accumulate(each.samples for each in self._indices)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        if type(self).__getitem__ is not TarShards.__getitem__:  # Loaders would pass it over.
            return [self[index] for index in indices]
        return self._read(indices)

    def _read(self, indices: Iterable[int]) -> list[Any]:
        """Reads neighbours together, and all remote ranges at once."""
        by_shard: dict[int, list[_Wanted]] = {}
        for slot, (number, members) in enumerate(located := [*map(self._locate, indices)]):
            by_shard.setdefault(number, []).append((slot, members))
        samples: list[Any] = [None] * len(located)
        reads = [self._start(n, run) for n, wanted in by_shard.items() for run in _joined(wanted)]
        for finish in reads:
            for slot, sample in finish():
                samples[slot] = sample
        return samples if self.transform is None else [self.transform(each) for each in samples]

    def __repr__(self) -> str:
        return f"TarShards({len(self._shards)} shards, from {self._shards[0].name})"

    def _locate(self, index: int) -> tuple[int, list[Member]]:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"there is no sample {index} among {len(self)}")
        number = bisect_right(self._starts, index := index % len(self)) - 1
        try:
            return number, _index.members_of(self._indices[number], index - self._starts[number])
        except FileNotFoundError:
            name = self._shards[number].name
            raise OSError(
                f"the index of {name} is gone, or outdated: make the dataset again"
            ) from None

    def _start(self, number: int, run: list[_Wanted]) -> Callable[[], Iterator[tuple[int, Any]]]:
        shard, start, end = self._shards[number], _start_of(run[0]), _end_of(run[-1])

        def is_right(data: bytes) -> bool:
            return all(member.is_in(data, start) for _, members in run for member in members)

        read = self._storage.start_read(shard, start, end, is_right)

        def finish() -> Iterator[tuple[int, Any]]:
            try:
                data = read()
            except BadReply:
                with suppress(OSError):  # A store that tells no version would keep it for ever.
                    if is_remote(shard.url) and not shard.version:
                        os.unlink(self._paths[number])
                raise
            for slot, members in run:
                sample: dict[str, Any] = {"__key__": "", "__url__": shard.name}
                for member in members:
                    sample["__key__"], field = _index.key_and_field(member.name) or ("", "")
                    sample[field] = data[
                        member.offset - start : member.offset - start + member.size
                    ]
                yield slot, sample

        return finish

    def _build(self, numbers: list[int]) -> None:
        """Ranks that start together go in different orders, and so share most of the work."""

        def build(_: int, number: int) -> Exception | None:
            try:
                if _index.find(self._paths[number]) is None:
                    _index.build(self._paths[number], self._shards[number], self._storage)
            except (OSError, ValueError) as error:
                return error
            return None

        os.makedirs(self._folder, exist_ok=True)
        random.SystemRandom().shuffle(numbers)
        least = _LEAST_REMOTE_INDEXERS if is_remote(self._shards[0].url) else 1
        count = min(len(numbers), _MOST_INDEXERS, max(least, usable_cores()))
        # Parsing headers holds the GIL, so processes are better, where this one may start any.
        can_fork = "fork" in multiprocessing.get_all_start_methods()
        how: dict[str, Any] = {"multiprocessing_context": "fork"}
        if not can_fork or multiprocessing.current_process().daemon or count == 1:
            how = {"worker_type": "thread"}
        how |= {
            "num_workers": AutoCount(count, is_final=True),
            "generator": torch.Generator(),
            "in_order": False,
        }
        with DataLoader[Any](cast(Any, numbers), None, transform=build, **how) as loader:
            for error in _Bar(loader, "Indexing shards", unit="shard", delay=1):
                if error is not None:
                    raise error


class _Bar(tqdm):  # type: ignore[type-arg]
    """It starts no thread, and makes no lock that fixes how processes are started."""

    monitor_interval, _lock = 0, threading.RLock()


def _joined(wanted: list[_Wanted]) -> list[list[_Wanted]]:
    runs: list[list[_Wanted]] = []
    for sample in sorted(wanted, key=_start_of):
        is_near = runs and _start_of(sample) - _end_of(runs[-1][-1]) <= _GAP_BYTES
        if not (is_near and _end_of(sample) - _start_of(runs[-1][0]) <= _JOINED_BYTES):
            runs.append([])
        runs[-1].append(sample)
    return runs


def _start_of(sample: _Wanted) -> int:
    return sample[1][0].offset - HEADER_BYTES


def _end_of(sample: _Wanted) -> int:
    return sample[1][-1].offset + sample[1][-1].size
