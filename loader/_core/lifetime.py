"""Makes sure that what was started is stopped: on request, on garbage collection or at exit."""

import atexit
import itertools
import multiprocessing.util
import os
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from headrace._core.finalizers import blocked_thread, call_when_collected

# How long a worker may go on with its batch once it has been told to stop.
GRACE_SECONDS = 1.0
# The longest that any wait goes without looking at who is still alive.
TICK_SECONDS = 0.1


class Service(Protocol):
    """Processes or threads that must be ended.

    Both methods must be safe to repeat, as they are called again if an interrupt cuts them short.
    """

    def stop(self) -> None:
        """Tell every part to end, and return at once."""

    def join(self, deadline: float) -> None:
        """Wait for the parts until `deadline`, then kill what can be killed."""


class _Watch(NamedTuple):
    """A running service, the process that started it, and the finalizer on its owner."""

    service: Service
    pid: int
    finalizer: weakref.ref[object]


_running: dict[Service, _Watch] = {}
_hooked_processes: set[int] = set()


def watch(owner: object, service: Service) -> None:
    """Shut `service` down when `owner` is collected. The service must not refer to its owner."""
    finalizer = call_when_collected(owner, lambda: shut_down(service), timeout=3 * GRACE_SECONDS)
    _running[service] = _Watch(service, os.getpid(), finalizer)
    if multiprocessing.parent_process() is not None and os.getpid() not in _hooked_processes:
        # A process that multiprocessing started skips `atexit`, and runs these finalizers instead.
        multiprocessing.util.Finalize(None, _shut_down_all, exitpriority=20)
        _hooked_processes.add(os.getpid())


def shut_down(*services: Service) -> None:
    """End those of the services that still run. After an interrupt, they are ended at once."""
    taken: list[_Watch | None] = []
    try:
        # This is one built-in call, so an interrupt cannot leave a service in neither collection.
        taken.extend(map(_running.pop, services, itertools.repeat(None)))
        _end(taken, GRACE_SECONDS)
    except BaseException:
        while True:
            with suppress(KeyboardInterrupt, SystemExit):  # The first interrupt is raised below.
                _end(taken, 0.0)
                break
        raise


def shut_down_first_at_exit() -> None:
    """Put our exit hook ahead of every hook that has been registered so far."""
    atexit.unregister(_shut_down_all)
    atexit.register(_shut_down_all)


def join_thread(thread: threading.Thread, deadline: float) -> None:
    # A service may be shut down, or its owner collected, on one of its own threads.
    if thread.is_alive() and thread.ident not in (threading.get_ident(), blocked_thread.get()):
        thread.join(seconds_until(deadline))


def seconds_until(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _end(watches: Sequence[_Watch | None], grace: float) -> None:
    """Stop all, then wait for all, so that they share one deadline."""
    # A forked child inherits the table, but the services are its parent's.
    ours = [watch.service for watch in watches if watch and watch.pid == os.getpid()]
    for service in ours:
        service.stop()
    deadline = time.monotonic() + grace
    for service in ours:
        service.join(deadline)


def _shut_down_all() -> None:
    shut_down(*_running)


shut_down_first_at_exit()
