"""Keeps our options when Lightning rebuilds a subclass whose constructor takes `**kwargs`."""

import inspect
from collections.abc import Iterable
from inspect import Parameter
from typing import Any

from headrace._core.options import Options

_DEFAULTS = {**vars(Options()), "seed": None, "snapshot_every_n_steps": 1}


def name_keywords(constructor: Any, given: Iterable[str]) -> None:
    """Add those of our options that were `given` to the constructor's signature.

    Lightning passes on what the signature names, and takes `**kwargs` to mean torch's keywords.
    An option that no caller has given stays out: the subclass may be passing it itself.
    """
    if not (ours := _DEFAULTS.keys() & given):
        return
    signature = inspect.signature(constructor)
    *named, last = signature.parameters.values()
    if last.kind is Parameter.VAR_KEYWORD and (missing := ours - signature.parameters.keys()):
        added = [
            Parameter(n, Parameter.KEYWORD_ONLY, default=_DEFAULTS[n]) for n in sorted(missing)
        ]
        constructor.__signature__ = signature.replace(parameters=[*named, *added, last])
