"""The trainer's side of shared memory: a buffer goes back when its last view is gone."""

import os
import weakref
from collections import deque

from headrace._transport.memory import FREE, RETIRED, Bytes, Manifest, lease_of, map_file

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class Leases:
    """One worker's buffers."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._mapped: dict[int, Bytes] = {}
        self._out: dict[int, weakref.ref[Bytes]] = {}

    def open(self, manifest: Manifest, descriptors: deque[int]) -> dict[int, Bytes]:
        """Lease a message's buffers. Each lasts as long as the returned array or a view of it."""
        for identity in manifest.dropped:
            self._mapped.pop(identity, None)
        received = [descriptors.popleft() for _ in manifest.added]
        try:
            for (identity, size), descriptor in zip(manifest.added, received, strict=True):
                self._mapped[identity] = map_file(descriptor, size)
        finally:
            for descriptor in received:
                os.close(descriptor)
        return {identity: self._lease(identity) for identity in manifest.lent}

    @property
    def exhausted(self) -> bool:
        """Whether so many batches are being kept that further ones must be copies."""
        return len(self._out) > self._most

    def close(self) -> None:
        self._mapped.clear()

    def _lease(self, identity: int) -> Bytes:
        buffer, out, forks = self._mapped[identity], self._out, _forks

        def give_back(_: object) -> None:
            del out[identity]
            # A process that was forked during the lease may still be reading the batch.
            buffer[0] = FREE if forks == _forks else RETIRED

        lease = lease_of(buffer)
        out[identity] = weakref.ref(lease, give_back)
        return lease
