"""Checks arguments and saved states."""

import operator
import zlib
from collections.abc import Mapping, Sized
from typing import SupportsIndex

import numpy as np
from numpy.typing import NDArray

MAX_WORD = 2**64 - 1
MAX_SIZE = 2**62


def integer(name: str, value: object, low: int, high: int = MAX_SIZE) -> int:
    """Return `value` as a plain int, if it is an integer from `low` to `high`."""
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        try:
            if low <= (number := operator.index(value)) <= high:
                return number
        except TypeError:  # an array or a tensor that is not one integer
            pass
    raise ValueError(f"{name} must be an integer from {low} to {high}, not {value!r}")


def word(name: str, value: object) -> int:
    """Check a seed or an epoch, which may be any unsigned 64-bit integer."""
    return integer(name, value, 0, MAX_WORD)


def checksum(values: NDArray[np.float64 | np.int64]) -> int:
    """The number that stands for an array in a state. It is the same on every machine."""
    return zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)


def size_of(dataset: Sized | int) -> int:
    """The length of a dataset, or the number given in its place."""
    if isinstance(dataset, Sized):
        return integer("the dataset's length", len(dataset), 0)
    return integer("a dataset without __len__", dataset, 0)


def read_state(state: object, settings: Mapping[str, int], count: int) -> tuple[int, int]:
    """The epoch and position of a state in format 1, if it was saved with these settings."""
    if not isinstance(state, Mapping):
        raise ValueError(f"a sampler's state is a dict, not {type(state).__name__}")
    # The version goes first, as another format may have other keys.
    _require("version", state.get("version"), 1)
    _require("keys", sorted(state, key=str), sorted(["version", "epoch", "position", *settings]))
    for name, value in settings.items():
        _require(name, word(f"the state's {name}", state[name]), value)
    return (
        word("the state's epoch", state["epoch"]),
        integer("the state's position", state["position"], 0, count),
    )


def _require(name: str, saved: object, own: object) -> None:
    if saved != own:
        raise ValueError(f"the state has {name} {saved!r}, but this sampler has {name} {own!r}")
