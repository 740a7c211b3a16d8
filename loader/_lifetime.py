"""Makes sure that what was started is stopped: on request, on garbage collection or at exit."""

import atexit
import multiprocessing.util
import os
import threading
import time
import weakref
from typing import Protocol

# How long a worker may go on with its batch once it has been told to stop.
GRACE_SECONDS = 1.0
# The longest that any wait goes without looking at who is still alive.
TICK_SECONDS = 0.1


class Service(Protocol):
    def stop(self) -> None:
        """Tell every part to end, and return at once."""

    def join(self, deadline: float) -> None:
        """Wait for the parts until `deadline`, then kill what can be killed."""


_running: dict[Service, int] = {}


def watch(owner: object, service: Service) -> None:
    """Shut `service` down when `owner` is collected. The service must not refer to its owner."""
    _running[service] = os.getpid()
    weakref.finalize(owner, _shut_down_if_alive, weakref.ref(service)).atexit = False
    if multiprocessing.parent_process() is not None:
        _also_in_subprocess()


def shut_down(*services: Service) -> None:
    """Stop all, then wait for all, so that they share one deadline."""
    # A forked child inherits the table, but the services are its parent's.
    ours = [service for service in services if _running.pop(service, None) == os.getpid()]
    for service in ours:
        service.stop()
    deadline = time.monotonic() + GRACE_SECONDS
    for service in ours:
        service.join(deadline)


def shut_down_first_at_exit() -> None:
    """Put our exit hook ahead of every hook that has been registered so far."""
    atexit.unregister(_shut_down_all)
    atexit.register(_shut_down_all)


def join_thread(thread: threading.Thread, deadline: float) -> None:
    # The garbage collector may run a shutdown on any thread, the service's own included.
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(seconds_until(deadline))


def seconds_until(deadline: float) -> float:
    return max(0.0, deadline - time.monotonic())


def _shut_down_if_alive(reference: "weakref.ref[Service]") -> None:
    if (service := reference()) is not None:
        shut_down(service)


def _shut_down_all() -> None:
    shut_down(*_running)


_hooked_processes: set[int] = set()


def _also_in_subprocess() -> None:
    """A trainer that multiprocessing started skips `atexit`, and runs these finalizers instead."""
    if os.getpid() not in _hooked_processes:
        _hooked_processes.add(os.getpid())
        multiprocessing.util.Finalize(None, _shut_down_all, exitpriority=20)


shut_down_first_at_exit()
