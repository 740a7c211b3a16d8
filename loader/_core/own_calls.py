"""Marks the loader's own calls to `set_epoch`, which must not be taken for the program's."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

is_own_call: ContextVar[bool] = ContextVar("is_own_call", default=False)


@contextmanager
def own_calls() -> Iterator[None]:
    was_own = is_own_call.get()
    try:
        is_own_call.set(True)
        yield
        is_own_call.set(was_own)
    except BaseException:  # unlike `finally`, this also covers an interrupt of the line above
        is_own_call.set(was_own)
        raise
