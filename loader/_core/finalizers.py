"""Weak references and finalizers that cannot swallow an interrupt.

Python runs a signal handler between two bytecodes of the main thread, and ignores what a finalizer
raises. So a finalizer that is written in Python can lose a Ctrl-C, or the exit that a SIGTERM
handler asks for. The ones here are put together from built-in functions, and run no bytecode.
"""

import _thread
import asyncio
import ctypes
import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from ctypes import CFUNCTYPE, PYFUNCTYPE, c_int, c_longlong, c_void_p
from typing import Generic, TypeVar

T = TypeVar("T")

# Inside a function that `call_when_collected` runs, this is the id of the thread that waits for it.
blocked_thread: ContextVar[int | None] = ContextVar("blocked_thread", default=None)

# The locks of Python's C API. Unlike `threading.Lock`, they wait without running signal handlers.
# Of these four functions, only `_acquire` lets go of the GIL.
_new_lock = PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = PYFUNCTYPE(None, c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_release = PYFUNCTYPE(None, c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_acquire = CFUNCTYPE(c_int, c_void_p, c_longlong, c_int)(
    ("PyThread_acquire_lock_timed", ctypes.pythonapi)
)
# A finalizer leaves its lock here, for another thread to free. From Python 3.14, a call
# through ctypes runs the audit hooks, and one that is written in Python would handle the signal
# that came during the wait.
_used_locks: deque[int] = deque()


def step_when_collected(owner: T, steps: Iterator[object]) -> weakref.ref[T]:
    """Advance `steps` once when `owner` is collected, if the returned reference still exists.

    A lazy iterator, such as `map(function, [argument])`, is how a built-in call is put off.
    """
    return weakref.ref(owner, functools.partial(next, steps))


def call_when_collected(owner: T, function: Callable[[], None], timeout: float) -> weakref.ref[T]:
    """Call `function` when `owner` is collected, if the returned reference still exists.

    It runs on a thread of its own, where no interrupt is raised. The thread that dropped `owner`
    waits for up to `timeout` seconds, and handles any signal once it is back in its own code.
    """

    def start(*arguments: object) -> None:
        # A bare thread that uses `threading` would stay in `threading.enumerate()` for good.
        threading.Thread(target=run, args=arguments, name="headrace-stop", daemon=True).start()

    def run(lock: int, thread: int, loop: asyncio.AbstractEventLoop | None) -> None:
        with suppress(IndexError):
            while True:
                _free_lock(_used_locks.pop())
        # The waiting thread and its event loop are blocked, so `function` must not wait for them.
        blocked_thread.set(thread)
        asyncio._set_running_loop(loop)
        try:
            function()
        finally:
            asyncio._set_running_loop(None)
            _release(lock)

    # These make a lock, take it, start the thread, wait for the lock again, and put it aside.
    to_take, to_pass, to_await, to_free = itertools.tee(itertools.starmap(_new_lock, [()]), 4)
    thread = itertools.starmap(threading.get_ident, [()])
    loop = itertools.starmap(asyncio._get_running_loop, [()])
    take = map(_acquire, to_take, [0], [False])
    begin = map(_thread.start_new_thread, [start], zip(to_pass, thread, loop, strict=False))
    wait = map(_acquire, to_await, [int(timeout * 1e6)], [False])
    # After a timeout the lock is still in use.
    free = map(_used_locks.append, itertools.compress(to_free, wait))
    return step_when_collected(owner, zip(take, begin, free, strict=False))


class WeakSet(Generic[T]):
    """Takes the place of `weakref.WeakSet`, which runs Python code when a member is collected."""

    def __init__(self) -> None:
        self._members: set[weakref.ref[T]] = set()

    def add(self, member: T) -> None:
        self._members.add(weakref.ref(member, self._members.discard))

    def __contains__(self, member: T) -> bool:
        return weakref.ref(member) in self._members

    def __iter__(self) -> Iterator[T]:
        members = [reference() for reference in self._members.copy()]
        return iter([member for member in members if member is not None])
