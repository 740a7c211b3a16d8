"""Padding one field.

Rows and slices of a filler are concatenated into the batch in one call, so each byte is written
once and no Python runs for each copy.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from . import _memory
from ._pad_numbers import check_value, cut, lists_to_arrays, torch_dtype

_NUMBERS = (int, float, complex, np.number, np.bool_)
_TOKENS = (torch.int64, torch.int32)
_SHORT = 4096


def is_sequence(column: Sequence[Any]) -> bool:
    """Whether one value for all fields pads this one. Types decide, never lengths."""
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


def pad_rows(rows: Sequence[Any], value: float, multiple: int) -> tuple[torch.Tensor, list[int]]:
    """The padded batch and each row's length."""
    rows = _of_one_kind(rows, value)
    shapes = [row.shape for row in rows]
    if not all(shapes):
        raise ValueError("it is a scalar, with no axis to pad")
    lengths = [shape[0] for shape in shapes]
    longest = max(lengths)
    model = rows[lengths.index(longest)]
    filled = [row for row, length in zip(rows, lengths, strict=True) if length]
    _check_alike(filled, model)

    is_tensor = isinstance(model, torch.Tensor)
    dtype = model.dtype if is_tensor else torch_dtype(model.dtype)
    value = check_value(value, dtype)
    rest = tuple(model.shape[1:])
    if is_tensor and dtype in _TOKENS and model.is_cpu and 0 < model.numel() <= _SHORT:
        # For short rows torch's cost for each view outweighs one more copy.
        rows, is_tensor = cut(torch.cat(filled).numpy(), lengths), False
        model = rows[0]

    width = -(-longest // multiple) * multiple
    shape, flat = (len(rows), width, *rest), (len(rows) * width, *rest)
    gap = (width - min(lengths), *rest)
    filler = model.new_full(gap, value) if is_tensor else np.full(gap, value, model.dtype)
    gaps = {length: filler[: width - length] for length in set(lengths)}
    pieces: list[Any] = []
    for row, length in zip(rows, lengths, strict=True):
        if length:
            pieces.append(row)
        if length < width:
            pieces.append(gaps[length])

    if is_tensor and (not model.is_cpu or any(piece.requires_grad for piece in pieces)):
        # The batch's buffer is on the CPU, and autograd does not allow `out=`.
        return torch.cat(pieces or [filler]).reshape(shape), lengths
    out = _memory.empty(shape, dtype)
    if math.prod(shape) and is_tensor:
        torch.cat(pieces, out=out.view(flat))
    elif math.prod(shape):
        np.concatenate(pieces, out=out.numpy().reshape(flat))
    return out, lengths


def _of_one_kind(rows: Sequence[Any], value: float) -> Sequence[Any]:
    """The rows as all tensors or all arrays."""
    kinds = set(map(type, rows))
    for kind in kinds:
        if not issubclass(kind, (torch.Tensor, np.ndarray, list, tuple)):
            raise ValueError(f"it is a {kind.__name__}, not a tensor, an array or a list")
    if all(issubclass(kind, (list, tuple)) for kind in kinds):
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


def _check_alike(rows: list[Any], model: Any) -> None:
    # Callers leave out empty rows: `torch.tensor([])` is float32 whatever its neighbours hold.
    dtype, ndim, rest = model.dtype, model.ndim, model.shape[1:]
    for row in rows:
        if row.dtype != dtype:
            raise ValueError(f"it is {dtype} in one sample and {row.dtype} in another")
        if row.ndim != ndim or (ndim > 1 and row.shape[1:] != rest):
            raise ValueError(
                f"only the first axis may vary, but one sample has shape {tuple(model.shape)} "
                f"and another {tuple(row.shape)}"
            )
