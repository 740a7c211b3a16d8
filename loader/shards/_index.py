"""Where each sample lies in a shard. Every shard has an index file of its own.

The file is rows of little-endian 64-bit numbers: the counts of samples, members and name bytes,
and a digest; each sample's first member; and for each member its offset, its size, its header's
checksum and the end of its name. The names follow. It is renamed into place when it is whole, so
it needs no lock.
"""

import hashlib
import mmap
import os
import re
import struct
import tarfile
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ._storage import Shard, Storage

HEADER_BYTES = tarfile.BLOCKSIZE
_MOST_PADDING = 2**21
_COUNTS, _RANGE, _MEMBER = struct.Struct("<4Q"), struct.Struct("<2Q"), struct.Struct("<4Q")
# WebDataset's rules: a sample's key ends at the first dot of a file's name, and these are no data.
_KEY_AND_FIELD = re.compile(r"^((?:.*/|)[^.]+)[.]([^/]*)$")
_METADATA = re.compile(r"__[^/]*__($|/)")


class Member(NamedTuple):
    name: str
    offset: int  # of its data, which follows its header
    size: int
    checksum: int

    def is_in(self, data: bytes, start: int) -> bool:
        """Whether `data`, which was read from `start` on, has this member's header in its place."""
        end = self.offset - start
        return xxh3_64_intdigest(data[end - HEADER_BYTES : end]) == self.checksum


class Index(NamedTuple):
    path: str
    samples: int
    digest: int  # It tells this file from another that has taken its path.


def key_and_field(name: str) -> tuple[str, str] | None:
    match = _KEY_AND_FIELD.match(name)
    return (match[1], match[2].lower()) if match and not _METADATA.match(name) else None


def path_of(folder: str, shard: Shard) -> str:
    """A shard that has changed gets another file. The hash gives nothing of its URL away."""
    name = hashlib.sha256(ascii(tuple(shard)).encode()).hexdigest()[:32]
    return os.path.join(folder, f"{name}.index-1")


def find(path: str) -> Index | None:
    """None if it is missing or was cut short."""
    with suppress(FileNotFoundError, struct.error), open(path, "rb", buffering=0) as file:
        samples, members, names, digest = _COUNTS.unpack(file.read(_COUNTS.size))
        size = _COUNTS.size + 8 * (samples + 1) + _MEMBER.size * members + names
        return Index(path, samples, digest) if os.fstat(file.fileno()).st_size == size else None
    return None


def members_of(file: Index, sample: int) -> list[Member]:
    index = _mapped(file)
    samples, members, _, _ = _COUNTS.unpack_from(index)
    first, last = _RANGE.unpack_from(index, _COUNTS.size + 8 * sample)
    table = _COUNTS.size + 8 * (samples + 1)
    names = table + _MEMBER.size * members
    start = _MEMBER.unpack_from(index, table + _MEMBER.size * (first - 1))[3] if first else 0
    found = []
    for number in range(first, last):
        *numbers, end = _MEMBER.unpack_from(index, table + _MEMBER.size * number)
        found.append(
            Member(index[names + start : names + end].decode(errors="surrogateescape"), *numbers)
        )
        start = end
    return found


def build(path: str, shard: Shard, storage: Storage) -> None:
    rows: list[tuple[int, ...]] = []
    firsts, names = [], bytearray()
    key, fields = None, set[str]()
    for member in _members(shard, storage):
        if (parts := key_and_field(member.name)) is None:
            continue
        if parts[0] != key:
            key, fields = parts[0], {"__key__", "__url__"}
            firsts.append(len(rows))
        if parts[1] in fields:
            raise ValueError(f"{shard.name} has {member.name!r} twice in one sample")
        fields.add(parts[1])
        names += member.name.encode(errors="surrogateescape")
        rows.append((*member[1:], len(names)))
    write(path, [*firsts, len(rows)], rows, names)


def write(path: str, firsts: object, rows: object, names: bytes | bytearray) -> None:
    tables = np.asarray(firsts, "<u8"), np.asarray(rows, "<u8")
    body = b"".join([tables[0].tobytes(), tables[1].tobytes(), names])
    part = f"{path}.{uuid.uuid4().hex}.part"
    try:
        with open(part, "xb") as file:
            counts = len(tables[0]) - 1, len(tables[1]), len(names)
            file.writelines([_COUNTS.pack(*counts, xxh3_64_intdigest(body)), body])
            file.flush()
            os.fsync(file.fileno())
        os.replace(part, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(part)


def _members(shard: Shard, storage: Storage) -> Iterator[Member]:
    with storage.stream(shard) as file:
        try:
            tar = tarfile.TarFile(fileobj=file, encoding="utf-8")
        except tarfile.TarError:
            raise ValueError(
                f"{shard.name} is not a plain tar file. If it is compressed, unpack it once: a "
                "sample cannot be read from the middle of a compressed file."
            ) from None
        with suppress(tarfile.TarError):  # The check below tells of it.
            while info := tar.next():
                if info.issparse():
                    raise ValueError(f"{shard.name} holds {info.name!r} as a sparse file")
                if info.isreg():
                    file.seek(info.offset_data - HEADER_BYTES)
                    checksum = xxh3_64_intdigest(file.read(HEADER_BYTES))
                    yield Member(info.name, info.offset_data, info.size, checksum)
        # `tarfile` takes a damaged header, a hole or the file's end for the end of the archive.
        file.seek(tar.offset)
        rest = file.read(_MOST_PADDING)
        is_end = rest.startswith(bytes(HEADER_BYTES)) and b"ustar" not in rest
        if not is_end or file.read(1):
            raise ValueError(
                f"{shard.name} is truncated or damaged, at or before byte {tar.offset}"
            )


@lru_cache(maxsize=128)  # Each holds a file descriptor.
def _mapped(index: Index) -> mmap.mmap:
    with open(index.path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if _COUNTS.unpack_from(mapped)[3] != index.digest:
        raise FileNotFoundError(index.path)
    return mapped
