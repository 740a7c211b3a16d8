"""Notices a dataset that sets torch's generator, where a decoder on threads cannot follow it."""

from collections.abc import Callable
from typing import Any

import torch

from headrace._decode import recording
from headrace._integrations.hooks import wrap

# `torch.random.manual_seed` stays as it is, since pickle finds the original by that name.
_SETTERS = (torch, "manual_seed"), (torch, "set_rng_state"), (torch.random, "set_rng_state")


def install() -> None:
    """Only loaders that decode on threads call this."""
    for module, name in _SETTERS:
        wrap(module, name, _watched)
        getattr(module, name).__module__ = module.__name__  # Pickle looks for it there.


def _watched(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.compiler.is_compiling() and (current := recording.current()):
        current.note_generator("set")
    return original(*arguments, **keywords)
