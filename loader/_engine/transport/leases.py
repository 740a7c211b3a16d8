"""The trainer's side of shared memory. It gives a buffer back when no tensor uses it any more.

A lease is a NumPy array over a buffer, and every tensor in that buffer keeps it alive. When the
lease is collected, its finalizer marks the buffer as free. A retired buffer is never given back:
its memory is freed with its last tensor, and the worker makes another.
"""

import os
import weakref

from headrace._core.finalizers import step_when_collected
from headrace._engine.transport.memory import FREE, RETIRED, Bytes, Manifest, lease_of, map_file

# The finalizers that give buffers back, by worker and buffer id. A fork cancels them all, because
# neither process can tell when the other has finished with a batch that both now hold.
_finalizers: dict[tuple["Leases", int], weakref.ref[Bytes]] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finalizers.clear, after_in_child=_finalizers.clear)


class Leases:
    """The buffers of one worker, of which the trainer should hold no more than `most` at once."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._mapped: dict[int, Bytes] = {}
        self._out: dict[int, weakref.ref[Bytes]] = {}  # These are the leases, oldest first.
        self._new_epoch = False

    def open(self, manifest: Manifest, descriptors: list[int]) -> dict[int, Bytes]:
        """Lease the buffers of one message, whose new files are at the front of `descriptors`."""
        self._settle()
        for identity, size in manifest.added:
            # Whatever an interrupt leaves in the list is closed with the channel.
            self._mapped[identity] = map_file(descriptors[0], size)
            os.close(descriptors.pop(0))
        leases = {identity: self._lease(identity) for identity in manifest.lent}
        for identity in manifest.dropped:
            self._mapped.pop(identity, None)
        return leases

    @property
    def exhausted(self) -> bool:
        """Whether so many of this epoch's batches are kept that further ones must be copies."""
        return len(self._out) > self._most

    def begin_epoch(self) -> None:
        """Retire the buffers of batches that are still kept, so that they no longer count."""
        self._new_epoch = True  # Another thread may be in `open`, so leave the work to that.

    def close(self) -> None:
        for identity in list(self._out):
            _finalizers.pop((self, identity), None)
        self._mapped.clear()

    def _lease(self, identity: int) -> Bytes:
        buffer = self._mapped[identity]
        lease = lease_of(buffer)
        self._out[identity] = weakref.ref(lease)
        give_back = map(buffer.__setitem__, [0], [FREE])
        _finalizers[self, identity] = step_when_collected(lease, give_back)
        return lease

    def _settle(self) -> None:
        """Forget the leases that have ended, and retire the buffers that will not go back."""
        if self._new_epoch:
            self._new_epoch = False
            # The latest batch may be held only by the variable of the loop that has just ended.
            for identity in list(self._out)[:-1]:
                if self._out[identity]() is not None:
                    self._retire(identity)
        for identity, lease in list(self._out.items()):
            if (self, identity) not in _finalizers:
                self._retire(identity)
            elif lease() is None:
                del self._out[identity]
                _finalizers.pop((self, identity), None)

    def _retire(self, identity: int) -> None:
        del self._out[identity]
        _finalizers.pop((self, identity), None)
        if (buffer := self._mapped.get(identity)) is not None:
            buffer[0] = RETIRED
