"""Starts a worker process so that Ctrl-C reaches the trainer, and only the trainer."""

import signal
import threading
from concurrent.futures import Future
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from headrace._workers import lifeline


def launch(process: Any, start_method: str, life: Connection) -> None:
    # A fork server would pass a signal mask on to other people's processes.
    if start_method == "forkserver" or not hasattr(signal, "pthread_sigmask"):
        _start(process, life)
    elif start_method == "fork":
        _start_masked(process, life)
    else:
        _spawn(process, life)


def _start(process: Any, life: Connection) -> None:
    process.start()
    lifeline.arm(life, process.pid)


def _start_masked(process: Any, life: Connection) -> None:
    """The worker inherits the mask, so Ctrl-C cannot hit it before it has set its own handler."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        _start(process, life)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _spawn(process: Any, life: Connection) -> None:
    """Waits until the worker has read the dataset, or for ever if it crashes first.

    So the masked thread is another one, and this one can be interrupted.
    """
    resource_tracker.ensure_running()  # starting it would unblock the signal
    started: Future[None] = Future()

    def run() -> None:
        try:
            _start_masked(process, life)
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)

    thread = threading.Thread(target=run, name="headrace-spawn", daemon=True)
    thread.start()
    thread.join()
    started.result()
