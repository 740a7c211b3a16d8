"""A queue between threads whose timeout always holds, and that an interrupt cannot leave locked.

`queue.Queue` can be left locked. Up to Python 3.12, `SimpleQueue.get` waits for ever if its
timeout passes at the wrong moment, such as during a signal handler.
"""

import threading
import time
from collections import deque
from contextlib import suppress
from typing import Generic, TypeVar

from headrace._core.lifetime import seconds_until

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Any thread may put. One thread at a time takes."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._bell = threading.Lock()  # Releasing it wakes the thread that takes.

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T) -> None:
        self._items.append(item)
        with suppress(RuntimeError):  # It has been rung already.
            self._bell.release()

    def take(self, timeout: float) -> T | None:
        """The oldest item, or None if none comes in time."""
        deadline = time.monotonic() + timeout
        while not self._items:
            if not self._bell.acquire(timeout=seconds_until(deadline)):
                return None
        return self._items.popleft()
