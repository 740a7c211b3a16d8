"""Notes the files that a reader opens by itself, such as a mask beside its image."""

import functools
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from headrace._cache.code import is_in_library
from headrace._cache.identity import Status, status_if_file
from headrace._core.scoped import call_with

T = TypeVar("T")
# Each file's status when it was first opened.
Opened = dict[str, Status | None]

_opened: ContextVar[Opened | None] = ContextVar("opened", default=None)


def call_noting(opened: Opened, function: Callable[[], T]) -> T:
    _listen()
    return call_with(_opened, opened, function)


def note(name: Any) -> None:
    """Code and libraries are left out, since the fingerprint stands for them."""
    if (opened := _opened.get()) is None or not isinstance(name, str | bytes | os.PathLike):
        return
    path = os.path.abspath(os.fsdecode(name))
    is_data = not (path.startswith(("/proc/", "/sys/")) or path.endswith((".py", ".pyc")))
    if is_data and path not in opened and not is_in_library(path):
        opened[path] = status_if_file(path)


@functools.cache
def _listen() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not arguments[2] & os.O_WRONLY:
            note(arguments[0])

    sys.addaudithook(hook)
