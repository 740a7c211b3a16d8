"""A folder of entries that any number of processes fill and read, with no lock.

An entry is one file, which is renamed into place when it is whole. It holds raw bytes and then its
own key, so one that was cut short is told from a good one by a single small read.
"""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from headrace._core.messages import Line

T = TypeVar("T")

# Entries of another format lie in another folder, where they are neither read nor touched.
FORMAT = "headrace-cache-1"
# What `explain()` says of a hit.
FROM_CACHE = "from the cache"

# The ledger grows by a byte for each unit that is stored, so its length says how full the store is.
_LEDGER, _UNIT = "ledger", 1024
_ENTRY = re.compile(r"[0-9a-f]{40}-(\d+)")
_PARTS, _PART = "parts", re.compile(r"[0-9a-f]{32}\.part")
# A part that is this old was left by a writer that was killed.
_ABANDONED_SECONDS = 3600


def hit_rate(lines: Mapping[Line, int]) -> float:
    """The share of the decoded files that came from the cache."""
    files = {text: count for (_, text), count in lines.items() if text.startswith("decode:")}
    hits = sum(count for text, count in files.items() if text.endswith(FROM_CACHE))
    return hits and hits / sum(files.values())


class Entry(NamedTuple):
    key: bytes  # 20 bytes of a hash
    size: int

    @property
    def units(self) -> int:
        return -(-(self.size + len(self.key)) // _UNIT)


class Store:
    """When it is full it takes no more entries, and it evicts none.

    Under shuffling, that keeps the hit rate at the stored share. Evicting would lower it.
    """

    def __init__(self, folder: str, is_temporary: bool) -> None:
        self.folder = folder
        self.limit = 0
        self._is_temporary = is_temporary

    def read(self, entry: Entry, start: int, length: int) -> NDArray[np.uint8] | None:
        """Part of an entry. None if it is missing or damaged."""
        try:
            with open(self._path(entry), "rb", buffering=0) as file:
                if os.pread(file.fileno(), _UNIT, entry.size) != entry.key:
                    return None
                data = np.empty(length, np.uint8)
                return data if os.preadv(file.fileno(), [data.data], start) == length else None
        except OSError:
            return None

    def has_room(self, entry: Entry) -> bool:
        """A damaged entry has its room already."""
        return self.held() + entry.units * _UNIT <= self.limit or os.path.exists(self._path(entry))

    def write(self, entry: Entry, data: memoryview) -> None:
        """Does nothing if there is no room. After an `OSError`, no file is left behind."""
        if not self.has_room(entry):
            return
        path, part = self._path(entry), f"{self.folder}/{_PARTS}/{uuid.uuid4().hex}.part"
        try:
            with self._in_folder(lambda name: open(name, "xb"), part) as file:
                file.write(data)
                file.write(entry.key)
            if os.path.exists(path) or self._reserve(entry):
                return self._in_folder(partial(os.replace, part), path)
        except BaseException:
            with suppress(OSError):
                os.unlink(part)
            raise
        os.unlink(part)

    def held(self) -> int:
        try:
            return os.stat(f"{self.folder}/{_LEDGER}").st_size * _UNIT
        except OSError:
            return 0

    def tidy(self) -> None:
        """Make up for writers that were killed, and for entries that were deleted."""
        with suppress(OSError):  # A folder that cannot be written still gives its entries.
            before = self.held()
            sizes = (int(name[1]) for _, name in self._files(_ENTRY))
            units = sum(Entry(bytes(20), size).units for size in sizes)
            if before == self.held():  # Otherwise another rank is writing, and has tidied already.
                with open(f"{self.folder}/{_LEDGER}", "ab") as ledger:
                    ledger.truncate(units)
            for path, _ in self._files(_PART):
                if os.path.getmtime(path) < time.time() - _ABANDONED_SECONDS:
                    os.unlink(path)

    def clear(self) -> None:
        """Delete what a store has made, and nothing else."""
        ours = [path for pattern in (_ENTRY, _PART) for path, _ in self._files(pattern)]
        for path in (*ours, f"{self.folder}/{_LEDGER}"):
            with suppress(OSError):
                os.unlink(path)
        for folder in (*self._folders(), self.folder):
            with suppress(OSError):
                os.rmdir(folder)

    def _reserve(self, entry: Entry) -> bool:
        """An append is atomic, so of two writers only one gets the last room."""
        with open(f"{self.folder}/{_LEDGER}", "ab", buffering=0) as ledger:
            ledger.write(bytes(entry.units))
            return ledger.tell() * _UNIT <= self.limit

    def _path(self, entry: Entry) -> str:
        name = entry.key.hex()
        return f"{self.folder}/{name[:2]}/{name}-{entry.size}"

    def _in_folder(self, create: Callable[[str], T], path: str) -> T:
        try:
            return create(path)
        except FileNotFoundError:
            # A late writer must not bring back a temporary store that has been removed.
            with suppress(FileExistsError):
                (os.mkdir if self._is_temporary else os.makedirs)(os.path.dirname(path))
            return create(path)

    def _folders(self) -> list[str]:
        names = _PARTS, *(f"{number:02x}" for number in range(256))
        return [f"{self.folder}/{name}" for name in names]

    def _files(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, re.Match[str]]]:
        for folder in self._folders():
            with suppress(OSError):
                for name in os.listdir(folder):
                    if match := pattern.fullmatch(name):
                        yield f"{folder}/{name}", match
