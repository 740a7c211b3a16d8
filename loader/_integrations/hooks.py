"""The way in which we hook a framework. A hook is never removed."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """Replace `owner.name` by `wrapper`, whose first argument is the original. Do so only once."""
    original = getattr(owner, name)
    if getattr(original, "headrace_wrapper", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> object:
        return wrapper(original, *arguments, **keywords)

    vars(wrapped)["headrace_wrapper"] = wrapper
    setattr(owner, name, wrapped)
