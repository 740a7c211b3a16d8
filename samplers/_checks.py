"""Checking arguments and saved states."""

import operator
from collections.abc import Mapping, Sized
from typing import Any

VERSION = 1
MAX_WORD = 2**64 - 1
MAX_SIZE = 2**62


def integer(name: str, value: Any, low: int, high: int = MAX_SIZE) -> int:
    """`value` as a plain int from `low` to `high`."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or not low <= number <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return number


def size_of(dataset: Sized | int) -> int:
    """The length of a dataset, or the number given in its place."""
    if isinstance(dataset, Sized):
        return integer("the dataset's length", len(dataset), 0)
    return integer("a dataset without __len__", dataset, 0)


def read_state(state: object, settings: Mapping[str, int], count: int) -> tuple[int, int]:
    """The epoch and position of a state, if it was saved with these settings."""
    if not isinstance(state, Mapping):
        raise ValueError(f"a sampler's state is a dict, not {type(state).__name__}")
    # The version goes first, as another format may have other keys.
    _same("version", state.get("version"), VERSION)
    _same("keys", sorted(state, key=str), sorted(["version", "epoch", "position", *settings]))
    for name, value in settings.items():
        _same(name, integer(f"the state's {name}", state[name], 0, MAX_WORD), value)
    return (
        integer("the state's epoch", state["epoch"], 0, MAX_WORD),
        integer("the state's position", state["position"], 0, count),
    )


def _same(name: str, saved: object, own: object) -> None:
    if saved != own:
        raise ValueError(f"the state has {name} {saved!r}, but this sampler has {name} {own!r}")
