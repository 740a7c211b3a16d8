"""Ends a worker process when the trainer ends, however that happens.

The trainer holds the only write end of a pipe. On Linux the kernel kills the worker when that end
closes, which reaches a worker stuck in native code. (`PR_SET_PDEATHSIG` would fire as soon as the
thread that started the worker ended.) Elsewhere a thread in the worker waits on the pipe.
"""

import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from headrace._core.finalizers import WeakSet

BY_KERNEL = sys.platform == "linux"

# A forked process must close its copies of the trainer's ends, or they would stay open.
_held: WeakSet[Connection] = WeakSet()


def _drop_inherited() -> None:
    for end in list(_held):
        end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)


def create() -> tuple[Connection, Connection]:
    """Make the pipe, and return the worker's end and the trainer's."""
    worker_end, trainer_end = multiprocessing.Pipe(duplex=False)
    _held.add(trainer_end)
    return worker_end, trainer_end


def arm(worker_end: Connection, pid: int) -> None:
    """Have the kernel kill process `pid` when the trainer's end closes.

    The trainer calls this, so that it also covers a spawned worker that is still importing.
    """
    if BY_KERNEL:
        import fcntl

        with suppress(ProcessLookupError):  # The worker has died already.
            fcntl.fcntl(worker_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(worker_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(worker_end, fcntl.F_SETFL, os.O_ASYNC)


def hold(worker_end: Connection) -> None:
    """The worker calls this when it starts, and must keep `worker_end` open from then on."""
    if worker_end.poll():  # The trainer died before it could call `arm`.
        os._exit(1)
    if not BY_KERNEL:
        threading.Thread(target=_exit_at_end, args=(worker_end,), daemon=True).start()


def _exit_at_end(worker_end: Connection) -> None:
    with suppress(OSError):
        worker_end.poll(None)
    os._exit(1)
