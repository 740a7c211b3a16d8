"""The ways in which we hook another library. A hook is never removed."""

import functools
from collections.abc import Callable
from types import ModuleType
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


def wrap_method(kind: type, name: str, hook: Callable[..., Any]) -> None:
    """Call `hook(method, self, ...)` for instances of exactly `kind`. A subclass may differ."""
    own = vars(kind).get(name)

    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        # An inherited method is looked up each time, since others patch base classes too.
        original = own.__get__(self) if own else getattr(super(kind, self), name)
        if type(self) is not kind:
            return original(*arguments, **keywords)
        return hook(original, self, *arguments, **keywords)

    setattr(kind, name, functools.wraps(getattr(kind, name))(method))


class Overlay(ModuleType):
    """A module with some functions replaced, for the eyes of one other module.

    Replacing them in the module itself would stop the originals from being pickled.
    """

    def __init__(self, module: ModuleType, **functions: Callable[..., Any]) -> None:
        super().__init__(module.__name__)
        vars(self).update(functions, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
