"""Pads or joins one field. A row is that field's value in one sample.

The rows, and slices of one block of padding, are concatenated straight into the batch, so each byte
is written once.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from . import _memory
from ._numbers import check_value, cut, lists_to_arrays, torch_dtype
from ._records import Values

Row: TypeAlias = Any  # a tensor or an array, which have the same attributes

_NUMBERS = (int, float, complex, np.number, np.bool_)
_TOKENS = (torch.int64, torch.int32)
_SHORT = 4096  # tokens in a row


class Padded(NamedTuple):
    batch: torch.Tensor
    lengths: list[int]  # of the rows, before padding
    width: int  # of every row, after padding
    left: bool


def is_sequence(column: Values) -> bool:
    """Whether a field is a tensor, an array or a list of numbers, whatever its length."""
    first = column[0]
    if isinstance(first, torch.Tensor):
        return first.ndim > 0
    if isinstance(first, np.ndarray):
        return first.ndim > 0 and first.dtype.kind in "biufc"
    if not isinstance(first, list):
        return False
    row = next((row for row in column if isinstance(row, list) and row), None)
    if row is None or (isinstance(row[0], _NUMBERS) and isinstance(row[-1], _NUMBERS)):
        return True
    return all(isinstance(item, list) for item in row) and is_sequence(row)


def pad_rows(rows: Values, value: float, multiple: int, axis: int, left: bool) -> Padded:
    """Pad the rows along `axis` to one length, and stack them."""
    rows = _of_one_kind(rows, value, axis)
    lengths = _lengths(rows, axis)
    longest = max(lengths)
    # The model is the row whose dtype and other axes the rest must have.
    model = rows[lengths.index(longest)] if longest else max(rows, key=lambda row: row.ndim)
    axis %= model.ndim
    filled = [row for row, length in zip(rows, lengths, strict=True) if length]
    _check_alike(filled, model, axis)

    is_tensor = isinstance(model, torch.Tensor)
    dtype = model.dtype if is_tensor else torch_dtype(model.dtype)
    value = check_value(value, dtype)
    before, after = model.shape[:axis], model.shape[axis + 1 :]
    if is_tensor and not axis and dtype in _TOKENS and model.is_cpu and 0 < model.numel() <= _SHORT:
        # For short rows torch's cost for each view outweighs one more copy.
        rows, is_tensor = cut(torch.cat(filled).numpy(), lengths), False
        model = rows[0]

    width = -(-longest // multiple) * multiple
    widest_gap = (*before, width - min(lengths), *after)
    filler = (
        model.new_full(widest_gap, value) if is_tensor else np.full(widest_gap, value, model.dtype)
    )
    whole = (slice(None),) * axis
    gaps = {length: filler[(*whole, slice(width - length))] for length in set(lengths)}
    pieces: list[Sequence[Row]] = []
    for row, length in zip(rows, lengths, strict=True):
        gap = gaps[length]
        if 0 < length < width:
            pieces.append((gap, row) if left else (row, gap))
        else:
            pieces.append((row if length else gap,))

    shape = (len(rows), *before, width, *after)
    if is_tensor and (not model.is_cpu or any(row.requires_grad for row in filled)):
        # The batch's buffer is on the CPU, and autograd does not allow `out=`.
        batch = torch.stack([torch.cat(list(parts), axis) for parts in pieces])
    else:
        batch = _memory.empty(shape, dtype)
        if batch.numel():
            _concatenate(pieces, axis, batch if is_tensor else batch.numpy())
    return Padded(batch, lengths, width, left)


def join_rows(rows: Values) -> torch.Tensor:
    """Lay the rows end to end, as a batch of one."""
    tensors = [_to_tensor(row, 0) for row in _of_one_kind(rows, 0, 0)]
    filled = [row for row in tensors if len(row)] or tensors[:1]
    _check_alike(filled, filled[0], 0)
    return torch.cat(filled)[None]


def _concatenate(pieces: list[Sequence[Row]], axis: int, batch: Row) -> None:
    """Join each sample's pieces into its place in the batch."""
    join: Callable[..., object] = torch.cat if isinstance(batch, torch.Tensor) else np.concatenate
    if axis == 0:  # the samples lie end to end, so one call does them all
        join(list(chain.from_iterable(pieces)), out=batch.reshape(-1, *batch.shape[2:]))
    else:
        for parts, place in zip(pieces, batch, strict=True):
            join(parts, axis, out=place)


def _lengths(rows: Sequence[Row], axis: int) -> list[int]:
    lengths = []
    for shape in [row.shape for row in rows]:
        if -len(shape) <= axis < len(shape):
            lengths.append(shape[axis])
        elif shape == (0,):  # what an empty list becomes, whatever its neighbours' shape
            lengths.append(0)
        elif shape:
            raise ValueError(f"it has shape {tuple(shape)}, with no axis {axis}")
        else:
            raise ValueError("it is a scalar, with no axis to pad")
    return lengths


def _of_one_kind(rows: Values, value: float, axis: int) -> Sequence[Row]:
    """The rows as all tensors or all arrays."""
    kinds = set(map(type, rows))
    for kind in kinds:
        if not issubclass(kind, (torch.Tensor, np.ndarray, list, tuple)):
            raise ValueError(f"it is a {kind.__name__}, not a tensor, an array or a list")
    # Lists are converted together by joining them, which needs their inner lengths to agree.
    if all(issubclass(kind, (list, tuple)) for kind in kinds) and not (
        axis and any(row and isinstance(row[0], (list, tuple)) for row in rows)
    ):
        return lists_to_arrays(rows, value)
    for family in (torch.Tensor, np.ndarray):
        if all(issubclass(kind, family) for kind in kinds):
            return rows
    return [_to_tensor(row, value) for row in rows]


def _to_tensor(row: Any, value: float) -> torch.Tensor:
    if isinstance(row, torch.Tensor):
        return row
    array = row if isinstance(row, np.ndarray) else lists_to_arrays([row], value)[0]
    torch_dtype(array.dtype)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _check_alike(rows: Sequence[Row], model: Row, axis: int) -> None:
    # Callers leave out empty rows: `torch.tensor([])` is float32 whatever its neighbours hold.
    dtype, ndim = model.dtype, model.ndim
    before, after = model.shape[:axis], model.shape[axis + 1 :]
    for row in rows:
        if row.dtype != dtype:
            raise ValueError(f"it is {dtype} in one sample and {row.dtype} in another")
        if row.ndim != ndim or (
            ndim > 1 and (row.shape[:axis] != before or row.shape[axis + 1 :] != after)
        ):
            raise ValueError(
                f"only {f'axis {axis}' if axis else 'the first axis'} may vary, but one sample has "
                f"shape {tuple(model.shape)} and another {tuple(row.shape)}; axis= chooses which"
            )
