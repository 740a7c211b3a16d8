"""A folder of entries that any number of processes fill and read.

An entry is one file, which is renamed into place when it is whole. It holds raw bytes, and then a
checksum for each chunk of them, so that a part can be read and checked without the rest.
"""

import fcntl
import os
import re
import struct
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest, xxh3_128_digest

T = TypeVar("T")
Bytes = NDArray[np.uint8]

# Entries of another format lie in another folder, where they are never read.
FORMAT = "headrace-cache-2"
_CHUNK, _SUM = 2**15, 8
_ENTRY, _PART = re.compile(r"[0-9a-f]{32}"), re.compile(r"[0-9a-f]{32}\.part")
# The ledger holds the room that all entries take, twice, so that damage shows.
_LEDGER, _PARTS, _TOTAL = "ledger", "parts", struct.Struct("<qq")
# What a file's name takes of its folder.
_NAME_BYTES = 128
# A part that is this old was left by a writer that was killed.
_ABANDONED_SECONDS = 3600


def key_of(*parts: object) -> bytes:
    """The key for values whose `repr` says all about them."""
    return xxh3_128_digest(repr(parts).encode())


class Store:
    """When it is full it takes no more entries, and it evicts none.

    Under shuffling, that keeps the hit rate at the stored share. Evicting would lower it.
    """

    # The most that it may hold. Without that, `floor` is the free space that it must leave.
    limit: int | None = 0
    floor = 0

    def __init__(self, folder: str, is_temporary: bool) -> None:
        self.folder = folder
        self._is_temporary = is_temporary
        self._ledger = f"{folder}/{_LEDGER}"
        self._block = 4096
        self._can_write = True

    def read(self, key: bytes, start: int = 0, length: int | None = None) -> Bytes | None:
        """An entry, or a part of it. None if that is missing or damaged."""
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                return _checked(file.fileno(), key, start, length)
        except OSError:
            return None

    def has_room(self, key: bytes, size: int) -> bool:
        """A damaged entry has its room already."""
        fits = self._can_write and self._fits(self.held(), self._cost(_on_disk(size)))
        return fits or (self._can_write and os.path.exists(self._path(key)))

    def write(self, key: bytes, data: bytes | memoryview, warn: Callable[[str], None]) -> None:
        """Does nothing if there is no room. After an error, this process writes no more."""
        view = memoryview(data).cast("B")
        try:
            if self.has_room(key, len(view)):
                self._write(key, view)
        except OSError as error:
            self._can_write = False
            warn(f"The cache in {self.folder} takes no more entries: {error.strerror}.")

    def held(self) -> int:
        """The room that the entries take on the disk."""
        with suppress(OSError), open(self._ledger, "rb", buffering=0) as ledger:
            return _total(ledger.fileno()) or 0
        return 0

    def tidy(self) -> None:
        """Make up for writers that were killed, and for entries that were deleted.

        A writer touches the ledger last. So only a folder that is newer needs the slow count.
        """
        self._block, self._can_write = max(512, os.statvfs(self.folder).f_frsize), True
        with suppress(OSError):  # A folder that cannot be written still gives its entries.
            for path in self._files(_PART, [_PARTS]):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    os.unlink(path)
            with self._locked() as ledger:
                folders = (self.folder, *(f"{self.folder}/{name}" for name in _FOLDERS))
                changed = max(os.stat(each).st_mtime_ns for each in filter(os.path.isdir, folders))
                if _total(ledger) is None or changed > os.fstat(ledger).st_mtime_ns:
                    sizes = (path.stat().st_size for path in self._files(_ENTRY, _FOLDERS))
                    _set_total(ledger, sum(map(self._cost, sizes)))

    def _write(self, key: bytes, view: memoryview) -> None:
        path, part = self._path(key), f"{self.folder}/{_PARTS}/{uuid.uuid4().hex}.part"
        try:
            with self._in_folder(lambda name: open(name, "xb"), part) as file:
                file.write(view)
                file.write(_checksums(view, key, len(view), 0))
            with self._locked() as ledger:
                held, cost = _total(ledger) or 0, self._cost(_on_disk(len(view)))
                cost = 0 if os.path.exists(path) else cost
                if not cost or self.limit is None or held + cost <= self.limit:
                    self._in_folder(partial(os.replace, part), path)
                    _set_total(ledger, held + cost)
        finally:
            with suppress(OSError):
                os.unlink(part)

    def _cost(self, file_size: int) -> int:
        return -(-file_size // self._block) * self._block + _NAME_BYTES

    def _fits(self, held: int, cost: int) -> bool:
        if self.limit is not None:
            return held + cost <= self.limit
        with suppress(OSError):
            disk = os.statvfs(self.folder)
            has_inodes = disk.f_favail > disk.f_files / 10 or not disk.f_files
            return has_inodes and disk.f_bavail * disk.f_frsize - cost >= self.floor
        return False

    @contextmanager
    def _locked(self) -> Iterator[int]:
        ledger = os.open(self._ledger, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            with suppress(OSError):  # Closing would leave the lock with any fork made since.
                fcntl.flock(ledger, fcntl.LOCK_UN)
            os.close(ledger)

    def _path(self, key: bytes) -> str:
        name = key.hex()
        return f"{self.folder}/{name[0]}/{name}"

    def _in_folder(self, create: Callable[[str], T], path: str) -> T:
        try:
            return create(path)
        except FileNotFoundError:
            # A late writer must not bring back a temporary store that has been removed.
            with suppress(FileExistsError):
                (os.mkdir if self._is_temporary else os.makedirs)(os.path.dirname(path))
            return create(path)

    def _files(self, pattern: re.Pattern[str], folders: list[str]) -> Iterator[os.DirEntry[str]]:
        for name in folders:
            with suppress(OSError), os.scandir(f"{self.folder}/{name}") as paths:
                yield from (path for path in paths if pattern.fullmatch(path.name))


_FOLDERS = [f"{number:x}" for number in range(16)]


def _on_disk(size: int) -> int:
    return size + _SUM * -(-size // _CHUNK)


def _checksums(chunks: memoryview, key: bytes, size: int, first: int) -> bytes:
    """They depend on the key, the size and the chunk's number, so misplaced bytes fail too."""
    seed = int.from_bytes(key[:7], "little") + size + first
    starts = enumerate(range(0, len(chunks), _CHUNK))
    return b"".join([xxh3_64_digest(chunks[at : at + _CHUNK], seed + n) for n, at in starts])


def _checked(file: int, key: bytes, start: int, length: int | None) -> Bytes | None:
    total = os.fstat(file).st_size
    size = total - _SUM * -(-total // (_CHUNK + _SUM))
    end = size if length is None else start + length
    if not 0 <= start < end <= size:
        return None
    first, last = start // _CHUNK, -(-end // _CHUNK)
    data = np.empty(min(last * _CHUNK, size) - first * _CHUNK, np.uint8)
    view, done = data.data, 0
    # One call reads at most 2 GiB.
    while done < len(view) and (count := os.preadv(file, [view[done:]], first * _CHUNK + done)):
        done += count
    stored = os.pread(file, _SUM * (last - first), size + _SUM * first)
    if stored != _checksums(view, key, size, first):
        return None
    return data[start - first * _CHUNK : end - first * _CHUNK]


def _total(ledger: int) -> int | None:
    with suppress(struct.error):
        total, inverse = _TOTAL.unpack(os.pread(ledger, _TOTAL.size, 0))
        return int(total) if total == ~inverse else None
    return None


def _set_total(ledger: int, total: int) -> None:
    os.pwrite(ledger, _TOTAL.pack(total, ~total), 0)
