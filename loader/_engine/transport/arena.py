"""The worker's side of shared memory. It keeps a few buffers, and fills them again and again."""

import ctypes
import itertools
import math
import os
import weakref
from collections import deque
from collections.abc import Sequence

import torch

from headrace._engine.transport.memory import (
    FREE,
    LENT,
    RETIRED,
    SMALL_BYTES,
    Block,
    Bytes,
    Manifest,
    create_file,
    lease_of,
    map_file,
    no_memory,
    tensor_over,
)

_ALIGNMENT = 64  # This matches torch's own allocator.
_LEAST_CAPACITY = 2**20
# The usual size of a message is the upper quartile of this many recent ones.
_RECENT_MESSAGES = 16
# A buffer that has held this many times the usual size is not used again.
_OUTLIER_RATIO = 4
# This many of a message's tensor bytes may go through the socket. It is few, so that many messages
# fit in the socket while the trainer is busy.
_INLINE_BYTES = 8 * 1024


class _Buffer:
    """An anonymous file. It has no name to leak, and the size of /dev/shm does not limit it."""

    def __init__(self, identity: int, size: int) -> None:
        self.id = identity
        self.size = size
        self.descriptor = create_file()
        try:
            os.ftruncate(self.descriptor, size)
            self._bytes = map_file(self.descriptor, size)
        except BaseException:
            os.close(self.descriptor)
            raise
        self.address: int = self._bytes.ctypes.data
        self.used = 0
        self.committed = 0  # This many bytes have memory behind them.
        self._lease: weakref.ref[Bytes] | None = None

    def lease(self) -> Bytes:
        """Start to fill the buffer again. Tensors must be made over the returned array."""
        self.used = 0
        self.claim(1)
        self._bytes[0] = LENT
        lease = lease_of(self._bytes)
        self._lease = weakref.ref(lease)
        return lease

    def status(self) -> int:
        """`FREE` if the buffer may be filled, `LENT` if not yet, and `RETIRED` if never again."""
        status: int = self._bytes.item(0)
        # A `collate_fn` may have kept its result, and that must not be overwritten either.
        kept = self._lease is not None and self._lease() is not None
        return RETIRED if status == FREE and kept else status

    def claim(self, nbytes: int) -> int:
        """Reserve the next `nbytes`, and return their offset."""
        offset, end = self.used, self.used + nbytes
        if end > self.committed:
            # Reserving the pages turns a bus error on first touch into an exception.
            os.posix_fallocate(self.descriptor, self.committed, end - self.committed)
            self.committed = end
        self.used = -(-end // _ALIGNMENT) * _ALIGNMENT
        return offset


class Arena:
    """Hands out shared memory for one message at a time. `seal` ends the message."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._recent_sizes: deque[int] = deque(maxlen=_RECENT_MESSAGES)
        self._usual_size = 0
        # These buffers hold earlier messages. The one that was filled last comes last.
        self._sealed: list[_Buffer] = []
        # The rest describes the message that is being made.
        self._open: list[tuple[_Buffer, Bytes]] = []
        self._added: list[_Buffer] = []
        self._dropped: list[int] = []
        self._inlined = 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor that `put` need not copy."""
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < SMALL_BYTES:
            return torch.empty(shape, dtype=dtype, device="cpu")
        _, lease, offset = self._claim(nbytes)
        return tensor_over(lease, offset, shape, dtype)

    def put(self, address: int, nbytes: int) -> Block:
        """Add the bytes at `address` to the message. Those from `empty` need no copy."""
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
        """End the message, and lend its buffers to the trainer.

        Returns the manifest, and a descriptor for each new buffer, which the caller must close.
        """
        filled = [buffer for buffer, _ in self._open]
        self._sealed += filled
        added = [(buffer.id, buffer.size) for buffer in self._added]
        descriptors = [os.dup(buffer.descriptor) for buffer in self._added]
        self._recent_sizes.append(sum(buffer.used for buffer in filled))
        self._usual_size = sorted(self._recent_sizes)[len(self._recent_sizes) * 3 // 4]
        # An outlier's memory is freed as soon as the trainer drops the batch.
        most = _OUTLIER_RATIO * max(self._usual_size, _LEAST_CAPACITY)
        for buffer in [buffer for buffer in self._sealed if buffer.committed > most]:
            self._drop(buffer)
        manifest = Manifest(added, self._dropped, [buffer.id for buffer in filled])
        self._open, self._added, self._dropped, self._inlined = [], [], [], 0
        return manifest, descriptors

    def _claim(self, nbytes: int) -> tuple[_Buffer, Bytes, int]:
        try:
            if not self._open or self._open[-1][0].used + nbytes > self._open[-1][0].size:
                self._open_buffer(nbytes)
            buffer, lease = self._open[-1]
            return buffer, lease, buffer.claim(nbytes)
        except OSError as error:
            raise no_memory(nbytes, error) from None

    def _open_buffer(self, nbytes: int) -> None:
        # Buffers grow until one holds a whole batch. Spare capacity is only address space.
        so_far = sum(buffer.used for buffer, _ in self._open)
        needed = max(_ALIGNMENT + so_far + nbytes, self._usual_size)
        buffer = self._reuse(needed)
        if buffer is None:
            buffer = _Buffer(next(self._ids), max(2 * needed, _LEAST_CAPACITY))
            self._added.append(buffer)
        self._open.append((buffer, buffer.lease()))

    def _reuse(self, nbytes: int) -> _Buffer | None:
        """Take the free buffer that was filled last, which is the likeliest to be in the cache."""
        found = None
        for buffer in self._sealed[::-1]:
            status = buffer.status()
            if status == RETIRED or (status == FREE and buffer.size < nbytes):
                self._drop(buffer)
            elif status == FREE and found is None:
                self._sealed.remove(found := buffer)
        return found

    def _drop(self, buffer: _Buffer) -> None:
        """Let go of a buffer. Its memory lasts until every batch in it is gone too."""
        self._sealed.remove(buffer)
        os.close(buffer.descriptor)
        self._dropped.append(buffer.id)
