"""Sets a context variable for the length of one call, wherever an interrupt lands."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")
Returned = TypeVar("Returned")

# Marks the loader's own calls to `set_epoch`, which must not be taken for the program's.
is_own_call: ContextVar[bool] = ContextVar("is_own_call", default=False)


def call_with(
    variable: ContextVar[Value], value: Value, function: Callable[..., Returned], *arguments: Any
) -> Returned:
    """`function(*arguments)`, while `variable` holds `value`. The variable must have a default."""
    before = variable.get()
    try:
        variable.set(value)
        result = function(*arguments)
        variable.set(before)
    except BaseException:  # Unlike `finally`, this also covers an interrupt of the line above.
        variable.set(before)
        raise
    return result


def as_own_call(function: Callable[..., Returned], *arguments: Any) -> Returned:
    return call_with(is_own_call, True, function, *arguments)
