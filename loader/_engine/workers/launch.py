"""Starts a worker process so that Ctrl-C reaches the trainer, and only the trainer."""

import gc
import signal
import threading
from concurrent.futures import Future
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import FrameType

from headrace._engine.workers import lifeline

# Its value in a forked worker says whether the collector was paused for that fork.
_has_paused_collector = False


def leave_inherited_garbage() -> None:
    """A worker calls this first. Collecting what it inherited would copy the trainer's pages, and
    hang in any finalizer that waits for one of the trainer's threads, as PyAV's does."""
    gc.freeze()
    if _has_paused_collector:
        gc.enable()


def launch(process: BaseProcess, start_method: str | None, life: Connection) -> None:
    """Start `process`, and tie it to the trainer by `life`, which is its end of the lifeline."""
    # A fork server would pass a signal mask on to other people's processes.
    if start_method == "forkserver" or not hasattr(signal, "pthread_sigmask"):
        _start(process, life)
    elif start_method == "fork":
        _fork(process, life)
    else:
        _spawn(process, life)


def _fork(process: BaseProcess, life: Connection) -> None:
    """Hold back the trainer's signal handlers, as Python ignores what they raise in a fork's hooks.

    A mask does not do that: another thread takes the signal, and this one still runs the handler.
    """
    global _has_paused_collector
    collects = gc.isenabled()
    is_main = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {number: each for number, each in found.items() if is_main and callable(each)}
    held: dict[int, FrameType | None] = {}

    def restore() -> None:
        if collects:
            gc.enable()
        for number, handler in handlers.items():
            signal.signal(number, handler)

    try:
        for number in handlers:
            signal.signal(number, held.__setitem__)
        _has_paused_collector = collects
        gc.disable()  # The worker runs Python code before it can freeze what it has inherited.
        _start_masked(process, life)
        restore()
    except BaseException:  # Unlike `finally`, this also covers an interrupt of the line above.
        restore()
        raise
    finally:
        for caught, frame in held.items():
            handlers[signal.Signals(caught)](caught, frame)


def _start(process: BaseProcess, life: Connection) -> None:
    process.start()
    assert process.pid is not None
    lifeline.arm(life, process.pid)


def _start_masked(process: BaseProcess, life: Connection) -> None:
    """Start the worker with SIGINT blocked, so that Ctrl-C waits until it has its own handler."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        _start(process, life)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    except BaseException:  # Unlike `finally`, this also covers an interrupt of the line above.
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        raise


def _spawn(process: BaseProcess, life: Connection) -> None:
    """Start the worker from another thread, so that Ctrl-C can still interrupt this one.

    Spawning waits until the worker has read the dataset, or for ever if it crashes first.
    """
    resource_tracker.ensure_running()  # If it started later, it would unblock the signal.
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
