"""Converts numbers, and refuses a conversion that would change one."""

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.generic]
Tokens = NDArray[np.integer[Any]]


@functools.lru_cache(maxsize=256, typed=True)
def check_value(value: float, dtype: torch.dtype) -> float:
    """Return `value` as `dtype` holds it. Only a float in a float dtype may be rounded."""
    if dtype.is_floating_point or dtype.is_complex:
        if isinstance(value, float) and not math.isfinite(value):
            held = _stored(value, dtype)
            fits = held == value or (math.isnan(held) and math.isnan(value))
        elif abs(value) > torch.finfo(dtype).max:
            fits = False
        else:
            held = _stored(value, dtype)
            fits = held == value or (isinstance(value, float) and held != 0)
        if fits:
            return held
    elif isinstance(value, int) or value.is_integer():
        low, high = (
            (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        if low <= value <= high:
            return int(value)
    raise ValueError(f"the value {value!r} does not fit {dtype}")


def _stored(value: float, dtype: torch.dtype) -> float:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).item().real


@functools.lru_cache(maxsize=64)
def torch_dtype(dtype: np.dtype[np.generic]) -> torch.dtype:
    """The tensor type of an array's elements."""
    try:
        return torch.from_numpy(np.empty(0, dtype.newbyteorder("=").str)).dtype
    except TypeError:
        raise ValueError(f"no tensor can hold its elements, of NumPy type {dtype}") from None


def as_tokens(row: object) -> Tokens:
    """A list, array or tensor of token ids as a 1-D array, which may share its memory."""
    if isinstance(row, np.ndarray):
        array: NDArray[Any] = row
    elif isinstance(row, (list, tuple)):
        array = _flatten([row], 0)
    elif isinstance(row, torch.Tensor):
        array = row.numpy(force=True)
    else:
        raise ValueError(f"it is a {type(row).__name__}, not a list, array or tensor of token ids")
    if array.ndim != 1 or (array.dtype.kind not in "iu" and len(array)):
        raise ValueError(f"it is {array.dtype} of shape {array.shape}, not a row of integers")
    return array


def lists_to_arrays(rows: Sequence[Sequence[object]], value: float) -> list[Array]:
    """Lists as arrays of one dtype, which is `default_collate`'s: bool, int64 or float64."""
    return cut(_flatten(rows, value), map(len, rows))


def cut(flat: Array, lengths: Iterable[int]) -> list[Array]:
    """Cut an array into consecutive views of these lengths."""
    return [flat[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]


def _flatten(rows: Sequence[Sequence[object]], value: float) -> Array:
    first = next(chain.from_iterable(rows), value)  # the value's type decides for empty lists
    if type(first) is int:
        # Much faster than NumPy on token ids, and it refuses floats instead of truncating them.
        try:
            packed = b"".join([struct.Struct(f"{len(row)}q").pack(*row) for row in rows])
            return np.frombuffer(packed, np.int64)
        except (struct.error, TypeError):
            pass
    items = list(chain.from_iterable(rows))
    try:
        flat = np.array(items) if items else np.empty(0, type(value))
    except ValueError:
        raise ValueError(
            "its inner lists differ in length, and only the first axis of a list may"
        ) from None
    torch_dtype(flat.dtype)
    # NumPy makes room for a huge int by changing the dtype, or by rounding it to a float.
    if flat.dtype in (np.uint64, np.float64) and (huge := np.abs(flat) >= 2**53).any():
        for item in np.array(items, dtype=object)[huge]:
            if isinstance(item, int):
                raise ValueError(f"{item} does not fit the type of the numbers beside it")
    return flat
