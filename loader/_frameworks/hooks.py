"""The way in which we patch a framework. A patch is never removed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]


def wrap(owner: Any, name: str, wrapper: Callable[..., object], takes: str = "") -> None:
    """Replace `owner.name` by `wrapper`, whose first argument is the original. Do so only once.

    `takes` names the original's first parameters, as far as the wrapper relies on them.
    """
    original = getattr(owner, name, None)
    if getattr(original, "headrace_wrapper", None) is wrapper:
        return
    expected = takes.split()
    if (
        original is None
        or list(inspect.signature(original).parameters)[: len(expected)] != expected
    ):
        raise RuntimeError(
            f"headrace needs {owner.__name__}.{name}({', '.join(expected)}), which this release "
            "of its library lacks. Upgrade headrace, or install a release that its manual names."
        )

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> object:
        return wrapper(original, *arguments, **keywords)

    vars(wrapped)["headrace_wrapper"] = wrapper
    setattr(owner, name, wrapped)
