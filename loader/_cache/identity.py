"""Knows a file again without reading it, as git's index does.

Entries go by a digest of a file's bytes, so a copy or a move keeps them. A small entry leads from
the file's stamp to that digest. Any write or rename moves a file's time of change, which no program
can set back.
"""

import io
import os
import stat
import time
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128

from headrace._cache.store import Store, key_of

# A file that changed less than this long ago may change again within the same tick of its clock.
SETTLED_SECONDS = 2.0
_FIRST_BLOCK, _READ_BYTES = 4096, 2**20
Status = tuple[int, ...]


def descriptor_of(file: Any) -> int | None:
    """None unless reading `file` gives the very bytes of a regular file, unlike a `GzipFile`."""
    raw = file.raw if type(file) is io.BufferedReader else file
    is_regular = type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
    return raw.fileno() if is_regular else None


def status_of(file: int | str) -> Status:
    found = os.stat(file)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def status_if_file(path: str) -> Status | None:
    return status_of(path) if os.path.isfile(path) else None


def stamp_of(descriptor: int) -> bytes | None:
    """None for a file that must be read: a small one, or one that has only just changed."""
    status = status_of(descriptor)
    if status[2] <= 2 * _FIRST_BLOCK or max(status[3:]) / 1e9 > time.time() - SETTLED_SECONDS:
        return None
    # Some network file systems make up their inodes and times.
    return key_of(status, xxh3_64_intdigest(os.pread(descriptor, _FIRST_BLOCK, 0)))


def digest_of(descriptor: int, store: Store, warn: Callable[[str], None]) -> bytes:
    if (stamp := stamp_of(descriptor)) and (known := store.read(stamp)) is not None:
        return known.tobytes()
    digest, done = xxh3_128(), 0
    while data := os.pread(descriptor, _READ_BYTES, done):
        digest.update(data)
        done += len(data)
    if stamp and stamp == stamp_of(descriptor):
        store.write(stamp, digest.digest(), warn)
    return digest.digest()
