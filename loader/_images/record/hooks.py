"""The one way in which we hook the functions of Pillow and torchvision.

A hook replaces a function's code, and not the function. So it is reached however the function was
imported, the function still pickles, and whoever has wrapped or replaced it still runs first.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch.compiler import is_dynamo_compiling

Function = Callable[..., Any]
# The functions that are not as we know them. They run as they are, which is right but slower.
unhooked: list[str] = []


def hook(owner: Any, name: str, takes: type | tuple[type, ...], instead: Function) -> None:
    """Have `instead(real, *arguments)` answer the calls whose first argument is one of `takes`.

    It gets every argument by position, with the library's defaults. If it returns None, the real
    function answers. Its parameters must have the library's names, or the ends of those.
    """
    function = getattr(owner, name, None)
    names = [*inspect.signature(instead).parameters][2:]
    if not (isinstance(function, FunctionType) and _is_as_known(function, owner, names)):
        unhooked.append(f"{owner.__name__}.{name}")
        return
    real = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    functools.update_wrapper(real, function)
    del vars(real)["__wrapped__"]
    real.__kwdefaults__ = function.__kwdefaults__
    code = real.__code__
    count, known = code.co_argcount, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    named = known[count:]

    def answer(*arguments: Any) -> Any:
        if isinstance(arguments[0], takes) and not is_dynamo_compiling():
            result = instead(real, *arguments)
            if result is not None:
                return None if result is DONE else result
        if not named:
            return real(*arguments)
        return real(*arguments[:count], **dict(zip(named, arguments[count:], strict=True)))

    # With these two, `inspect` and TorchScript see the function as it was.
    vars(function).update(__wrapped__=real, __prepare_scriptable__=lambda: real)
    # The new code has the same parameters, since `torch.compile` may have noted them already.
    declared = ", ".join([*known[:count], *(["*", *named] if named else [])])
    function.__globals__[own := f"_headrace_{function.__qualname__.replace('.', '_')}"] = answer
    source = f"def {name}({declared}): return {own}({', '.join(known)})"
    exec(compile(source, "<headrace hook>", "exec"), made := dict[str, Any]())
    function.__code__ = made[name].__code__


# What `instead` returns to answer with None.
DONE = object()


def _is_as_known(function: FunctionType, owner: Any, names: list[str]) -> bool:
    library = getattr(owner, "__module__", owner.__name__).partition(".")[0]
    is_own = function.__globals__["__name__"].partition(".")[0] == library
    theirs = [*inspect.signature(function, follow_wrapped=False).parameters][1:]
    fits = len(theirs) == len(names) and all(map(str.endswith, theirs, names))
    return is_own and fits and not function.__closure__


class Alike(type):
    """Makes a class equal to the one that it stands in for, `_plain`.

    So a table with an entry for each type, as v2's steps have, finds the right one.
    """

    _plain: type

    def __eq__(cls, other: object) -> bool:
        return cls._plain is (other._plain if isinstance(other, Alike) else other)

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls._plain)
