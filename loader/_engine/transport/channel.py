"""Carries messages, and the file descriptors that go with them, over a socket pair."""

import contextlib
import os
import selectors
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Sequence

from headrace._core.lifetime import GRACE_SECONDS, TICK_SECONDS, join_thread

# Unlike epoll, poll holds no descriptor that a forked child would share.
Selector: type[selectors.BaseSelector] = getattr(
    selectors, "PollSelector", selectors.SelectSelector
)

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 64 * 1024
_MOST_DESCRIPTORS = 253  # This is Linux's limit for one message.
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class _End:
    """One end of the pair. Each message is its length, followed by its bytes."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unread = bytearray()

    def _pop_message(self) -> bytearray | None:
        if len(self._unread) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
        if len(self._unread) < end:
            return None
        message = self._unread[_LENGTH.size : end]
        del self._unread[:end]
        return message


class WorkerEnd(_End):
    """The worker's end, which blocks, since a worker has nothing else to do."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        connection.setblocking(True)  # This overrides `socket.setdefaulttimeout`.

    def receive(self) -> bytearray | None:
        """The next message, or None once the trainer has hung up."""
        while (message := self._pop_message()) is None:
            try:
                data = self.socket.recv(_READ_BYTES)
            except ConnectionError:
                return None
            if not data:
                return None
            self._unread += data
        return message

    def send(self, message: bytes, descriptors: Sequence[int]) -> None:
        """Send a message, and hand over `descriptors`, which are closed in this process."""
        data = _LENGTH.pack(len(message)) + message
        sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
        for descriptor in descriptors:
            os.close(descriptor)
        if sent < len(data):
            self.socket.sendall(memoryview(data)[sent:], _NO_SIGPIPE)


class TrainerEnd(_End):
    """The trainer's end. It never blocks, so that a stuck worker cannot hold the trainer up.

    Received descriptors wait in `descriptors`, in the order of the messages that they came with.
    """

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        connection.setblocking(False)
        self.descriptors: list[int] = []
        self._unsent: deque[memoryview] = deque()
        self._lock = threading.Lock()
        self._sender: threading.Thread | None = None

    def receive(self) -> list[bytearray]:
        """The messages that one read completes.

        Raises `BlockingIOError` if there is nothing to read, and `EOFError` if there never will be.
        """
        try:
            data = self._read()
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        self._unread += data
        return list(iter(self._pop_message, None))

    def send(self, message: bytes) -> None:
        """Send what fits in the socket now, and leave the rest to a thread."""
        data = memoryview(_LENGTH.pack(len(message)) + message)
        with self._lock:
            self._unsent.append(data)
            if len(self._unsent) == 1 and not self._flush():
                self._sender = threading.Thread(
                    target=self._send_rest, name="headrace-sender", daemon=True
                )
                self._sender.start()

    def hang_up(self) -> None:
        """End the connection, so that a read at either end finds that nothing more will come."""
        # Closing is not enough: forked processes hold copies of this end.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        if self._sender:
            join_thread(self._sender, time.monotonic() + GRACE_SECONDS)
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _read(self) -> bytes:
        if not hasattr(socket, "recv_fds"):
            return self.socket.recv(_READ_BYTES)
        # The descriptors go straight to the list's end. An interrupt would lose a local variable.
        data, self.descriptors[len(self.descriptors) :], flags, _ = socket.recv_fds(
            self.socket, _READ_BYTES, _MOST_DESCRIPTORS
        )
        if flags & socket.MSG_CTRUNC:
            raise RuntimeError("too many open files to receive a batch: raise `ulimit -n`")
        return data

    def _flush(self) -> bool:
        """Send what fits in the socket, and return whether that was everything."""
        try:
            while self._unsent:
                sent = self.socket.send(self._unsent[0], _NO_SIGPIPE)
                self._unsent[0] = self._unsent[0][sent:]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()  # The worker is gone, and `receive` will report that.
        return True

    def _send_rest(self) -> None:
        with Selector() as selector:
            selector.register(self.socket, selectors.EVENT_WRITE)
            while True:
                selector.select(TICK_SECONDS)
                with self._lock:
                    if self._flush():
                        return
