"""The worker's side of shared memory: a few buffers, filled again and again."""

import ctypes
import itertools
import math
import os
import weakref
from collections.abc import Sequence

import torch

from headrace._transport.memory import (
    FREE,
    LENT,
    RETIRED,
    SMALL_BYTES,
    Block,
    Bytes,
    Manifest,
    lease_of,
    map_file,
    no_memory,
    tensor_over,
)

_ALIGNMENT = 64  # as torch's own allocator
_FIRST_CAPACITY = 2**20
# Messages stay short, so that many fit in a socket while the trainer is busy.
_INLINE_BYTES = 8 * 1024


class _Buffer:
    """An anonymous file. It has no name to leak, and the size of /dev/shm does not limit it."""

    def __init__(self, identity: int, size: int) -> None:
        self.id = identity
        self.size = size
        self.descriptor = os.memfd_create("headrace")
        try:
            os.ftruncate(self.descriptor, size)
            self._bytes = map_file(self.descriptor, size)
        except BaseException:
            os.close(self.descriptor)
            raise
        self.address: int = self._bytes.ctypes.data
        self.used = 0
        self._committed = 0
        self._lease: weakref.ref[Bytes] | None = None

    def lease(self) -> Bytes:
        self.used = 0
        self.claim(1)
        self._bytes[0] = LENT
        lease = lease_of(self._bytes)
        self._lease = weakref.ref(lease)
        return lease

    def status(self) -> int:
        status: int = self._bytes.item(0)
        # A `collate_fn` may have kept its result, and that must not be overwritten either.
        kept = self._lease is not None and self._lease() is not None
        return RETIRED if status == FREE and kept else status

    def claim(self, nbytes: int) -> int:
        offset, end = self.used, self.used + nbytes
        if end > self._committed:
            # Reserving the pages turns a bus error on first touch into an exception.
            os.posix_fallocate(self.descriptor, self._committed, end - self._committed)
            self._committed = end
        self.used = -(-end // _ALIGNMENT) * _ALIGNMENT
        return offset


class Arena:
    """Hands out shared memory for one message at a time. `seal` ends the message."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._capacity = _FIRST_CAPACITY
        self._sealed: list[_Buffer] = []  # the most recently filled last
        self._open: list[tuple[_Buffer, Bytes]] = []
        self._added: list[_Buffer] = []
        self._dropped: list[int] = []
        self._inlined = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SMALL_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        _, lease, offset = self._claim(nbytes)
        return tensor_over(lease, offset, shape, dtype)

    def put(self, address: int, nbytes: int) -> Block:
        """Make some bytes part of the message. Those from `empty` already are."""
        if self._inlined + nbytes <= _INLINE_BYTES:
            self._inlined += nbytes
            return ctypes.string_at(address, nbytes)
        for buffer, _ in self._open:
            if 0 <= address - buffer.address < buffer.size:
                return buffer.id, address - buffer.address, nbytes
        buffer, _, offset = self._claim(nbytes)
        ctypes.memmove(buffer.address + offset, address, nbytes)
        return buffer.id, offset, nbytes

    def seal(self) -> tuple[Manifest, list[int]]:
        """Lend the message's buffers to the trainer. Also returns the descriptors to send."""
        self._sealed += [buffer for buffer, _ in self._open]
        lent = [buffer.id for buffer, _ in self._open]
        added = self._added
        manifest = Manifest([(new.id, new.size) for new in added], self._dropped, lent)
        self._open, self._added, self._dropped, self._inlined = [], [], [], 0
        return manifest, [new.descriptor for new in added]

    def _claim(self, nbytes: int) -> tuple[_Buffer, Bytes, int]:
        try:
            if not self._open or self._open[-1][0].used + nbytes > self._open[-1][0].size:
                self._open_buffer(nbytes)
            buffer, lease = self._open[-1]
            return buffer, lease, buffer.claim(nbytes)
        except OSError as error:
            raise no_memory(nbytes, error) from None

    def _open_buffer(self, nbytes: int) -> None:
        # Grow until one buffer holds a whole batch. Spare capacity is only address space.
        needed = _ALIGNMENT + nbytes + sum(buffer.used for buffer, _ in self._open)
        capacity = self._capacity if needed <= self._capacity else needed * 3 // 2
        buffer = self._reuse(capacity)
        if buffer is None:
            buffer = _Buffer(next(self._ids), capacity)
            self._added.append(buffer)
        self._capacity = capacity
        self._open.append((buffer, buffer.lease()))

    def _reuse(self, capacity: int) -> _Buffer | None:
        """The free buffer that is likeliest to be in the cache. Lets go of those past use."""
        for buffer in self._sealed[::-1]:
            if (status := buffer.status()) == LENT:
                continue
            self._sealed.remove(buffer)
            if status == FREE and buffer.size >= capacity:
                return buffer
            os.close(buffer.descriptor)
            self._dropped.append(buffer.id)
        return None
