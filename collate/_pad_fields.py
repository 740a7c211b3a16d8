"""Finding the fields to pad, and putting the batch together."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import default_collate

from . import _memory, _records
from ._pad_rows import is_sequence, pad_rows

Value: TypeAlias = "float | dict[Any, Value]"
Path = tuple[Any, ...]
Found = dict[Path, tuple[list[int], int]]  # each padded field's lengths and width


class Padder:
    """What `pad` returns. It keeps nothing between calls, so threads may share it."""

    def __init__(
        self,
        value: Value,
        multiple: int,
        lengths: bool | dict[Any, Any],
        mask: bool | dict[Any, Any],
    ) -> None:
        self.value, self.multiple = value, multiple
        extras = ((_lengths, lengths), (_mask, mask))
        self.in_place = [make for make, option in extras if option is True]
        self.additions = [
            (make, field, key)
            for make, option in extras
            if isinstance(option, dict)
            for field, key in option.items()
        ]

    def __call__(self, samples: Sequence[Any]) -> Any:
        if len(samples) == 0:
            raise ValueError("cannot pad a batch of no samples")
        if self.additions and not isinstance(samples[0], Mapping):
            raise ValueError(
                f"lengths and mask can add keys to dict samples only, not to a "
                f"{type(samples[0]).__name__}: pass True instead"
            )
        found: Found = {}
        batch = self._collate(samples, self.value, (), found)
        if not found:
            raise ValueError("nothing to pad: the samples hold no tensor, array or list of numbers")
        return batch

    def _collate(self, column: Sequence[Any], value: Value, path: Path, found: Found) -> Any:
        if not isinstance(value, dict):
            if is_sequence(column):
                return self._pad(column, value, path, found)
            # Inside a sample, a list of other things is data, not a row of fields.
            if not isinstance(column[0], (Mapping, tuple) if path else (Mapping, tuple, list)):
                return _default(column, path)
        columns = _records.split(column, _name(path))
        named = _records.resolve(value, column[0], _name(path)) if isinstance(value, dict) else None
        fields = {}
        for field, rows in columns.items():
            inner, where = value if named is None else named.get(field), (*path, field)
            if inner is None:
                fields[field] = _default(rows, where)
            elif named is None or isinstance(inner, dict):
                fields[field] = self._collate(rows, inner, where, found)
            else:
                fields[field] = self._pad(rows, inner, where, found)
        if not path:
            self._add_keys(fields, found)
        return _records.join(column[0], fields)

    def _pad(self, rows: Sequence[Any], value: float, path: Path, found: Found) -> Any:
        try:
            padded, lengths = pad_rows(rows, value, self.multiple)
        except ValueError as error:
            raise ValueError(f"cannot pad {_name(path)}: {error}") from None
        found[path] = lengths, padded.shape[1]
        if self.in_place:
            return (padded, *(make(*found[path]) for make in self.in_place))
        return padded

    def _add_keys(self, fields: dict[Any, Any], found: Found) -> None:
        for make, field, key in self.additions:
            if (field,) not in found:
                padded = [path[0] for path in found if len(path) == 1]
                raise ValueError(f"{key!r} is for {field!r}, but the padded fields are {padded}")
            if key in fields:
                raise ValueError(f"the samples already have the key {key!r}: pad it, or rename it")
            fields[key] = make(*found[field,])


def _default(column: Sequence[Any], path: Path) -> Any:
    try:
        return default_collate(list(column))
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"{_name(path)} is not padded, and default_collate refused it: {error}"
        ) from error


def _lengths(lengths: list[int], width: int) -> torch.Tensor:
    out = _memory.empty((len(lengths),), torch.int64)
    out.numpy()[:] = lengths
    return out


def _mask(lengths: list[int], width: int) -> torch.Tensor:
    out = _memory.empty((len(lengths), width), torch.bool)
    np.less(np.arange(width), np.array(lengths)[:, None], out=out.numpy())
    return out


def _name(path: Path) -> str:
    return "sample" + "".join(f"[{field!r}]" for field in path)
