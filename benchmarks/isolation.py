"""Gives every trial a process of its own.

Importing torch takes seconds, so trials are forked from a server that has imported torch and
torchvision, which all contenders need, and has run nothing.
"""

import multiprocessing
import pkgutil
import resource
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks import usage

TIMEOUT = 300
SHUTDOWN_TIMEOUT = 30
POLL_INTERVAL = 0.02

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torchvision", "torchvision.transforms.v2", "psutil"])


class TrialError(Exception):
    """A trial raised, died or hung. The last line of the message says which."""


def run(trial: str, *args: Any) -> Any:
    """The result of the context manager named `module:function`, entered in a new process."""
    with _process(trial, args) as (_, connection):
        return _receive(connection, TIMEOUT)


def peak_memory(trial: str, *args: Any) -> usage.Memory:
    """Runs a trial while sampling its memory. That slows it, so it is never one that is timed."""
    with _process(trial, args) as (process, connection):
        deadline = time.monotonic() + TIMEOUT
        samples = []
        while not connection.poll(POLL_INTERVAL) and time.monotonic() < deadline:
            with suppress(*usage.GONE):
                samples.append(usage.memory(process))
        _receive(connection, 0)
        samples.append(usage.memory(process))
    return usage.Memory(*map(max, zip(*samples, strict=True)))


@contextmanager
def _process(trial: str, args: tuple[Any, ...]) -> Iterator[tuple[psutil.Process, Connection]]:
    ours, theirs = _context.Pipe()
    child = _context.Process(target=_serve, args=(theirs, trial, args))
    child.start()
    theirs.close()
    process = psutil.Process(child.pid)
    try:
        yield process, ours
    finally:
        family = []
        with suppress(*usage.GONE):
            family = usage.tree(process)
        ours.close()
        child.join(SHUTDOWN_TIMEOUT)
        # Nothing may linger to compete with the next trial.
        for member in family:
            with suppress(*usage.GONE):
                member.kill()


def _receive(connection: Connection, timeout: float) -> Any:
    if not connection.poll(timeout):
        raise TrialError(f"no result within {TIMEOUT} s")
    try:
        result = connection.recv()
    except EOFError:
        raise TrialError("the trial's process died") from None
    if isinstance(result, TrialError):
        raise result
    return result


def _serve(connection: Connection, trial: str, args: tuple[Any, ...]) -> None:
    # Loaders would otherwise inherit the way that this process was started.
    multiprocessing.set_start_method("fork", force=True)
    # torch needs several descriptors for each worker.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        with pkgutil.resolve_name(trial)(*args) as result:
            connection.send(result)
            # Stay whole until the driver hangs up: PSS read during a shutdown counts pages twice.
            connection.poll(None)
    except Exception:
        connection.send(TrialError(traceback.format_exc().strip()))
