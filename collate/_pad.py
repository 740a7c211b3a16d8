"""Pads the fields of a batch. This file finds them, and `_rows.py` pads each one."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from headrace.samplers._checks import integer

from . import _memory, _records
from ._records import Field, Values
from ._rows import Padded, is_sequence, pad_rows

Value: TypeAlias = "float | dict[Field, Value]"  # what to pad with, and where
Extra = bool | dict[Field, Field]  # the option `lengths` or `mask`
Path = tuple[Field, ...]  # leads from a sample to one of its fields
Found = dict[Path, Padded]

_MAX_AXES = 64  # as in torch and NumPy


def pad(
    value: float | Mapping[Any, Any] = 0,
    *,
    axis: int = 0,
    side: Literal["left", "right"] = "right",
    multiple: int = 1,
    lengths: bool | Mapping[Any, Any] = False,
    mask: bool | Mapping[Any, Any] = False,
) -> Callable[[Values], Any]:
    """A picklable `collate_fn` that pads each field to its longest length in the batch.

    Args:
        value: `{field: number}` pads those fields, named by key or position, and leaves the rest
            to `default_collate`. One number pads every tensor, array and list of numbers.
        axis: the axis of a sample's field whose length varies. The last one is -1.
        side: where the padding goes.
        multiple: round each padded length up to a multiple of this.
        lengths: `{field: new_key}` adds that field's int64 lengths to a dict batch.
            `True` turns each padded field into `(padded, lengths)`.
        mask: likewise for a bool mask that is true on data. With both `True`, a padded field is
            `(padded, lengths, mask)`.
    """
    if isinstance(value, (list, tuple)) and len(value) > 1:
        raise ValueError("pad makes a collate_fn: write collate_fn=pad(), or pad()(samples)")
    multiple, axis = integer("multiple", multiple, 1), integer("axis", axis, -_MAX_AXES, _MAX_AXES)
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    checked = _value(value)
    extras = _extra("lengths", lengths, checked), _extra("mask", mask, checked)
    padder = Padder(checked, multiple, axis, side == "left", *extras)
    keys = [key for _, _, key in padder.additions]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"lengths and mask would write the key {key!r} twice")
    return padder


class Padder:
    """What `pad` returns. It keeps nothing between calls, so threads may share it."""

    def __init__(
        self,
        value: Value,
        multiple: int,
        axis: int,
        left: bool,
        lengths: Extra,
        mask: Extra,
    ) -> None:
        self.value, self.multiple, self.axis, self.left = value, multiple, axis, left
        extras = ((_lengths, lengths), (_mask, mask))
        # Lengths and masks either follow each padded field in a tuple, or get keys of their own.
        self.in_place = [make for make, option in extras if option is True]
        self.additions = [
            (make, field, key)
            for make, option in extras
            if isinstance(option, dict)
            for field, key in option.items()
        ]

    def __call__(self, samples: Values) -> object:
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

    def _collate(self, column: Values, value: Value, path: Path, found: Found) -> object:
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

    def _pad(self, rows: Values, value: float, path: Path, found: Found) -> object:
        try:
            padded = found[path] = pad_rows(rows, value, self.multiple, self.axis, self.left)
        except ValueError as error:
            raise ValueError(f"cannot pad {_name(path)}: {error}") from None
        if self.in_place:
            return (padded.batch, *(make(padded) for make in self.in_place))
        return padded.batch

    def _add_keys(self, fields: dict[Field, object], found: Found) -> None:
        for make, field, key in self.additions:
            if (field,) not in found:
                padded = [path[0] for path in found if len(path) == 1]
                raise ValueError(f"{key!r} is for {field!r}, but the padded fields are {padded}")
            if key in fields:
                raise ValueError(f"the samples already have the key {key!r}: pad it, or rename it")
            fields[key] = make(found[field,])


def _value(value: object) -> Value:
    if isinstance(value, Mapping) and value:
        return {field: _value(inner) for field, inner in value.items()}
    if isinstance(value, (Integral, np.bool_)):
        return bool(value) if isinstance(value, (bool, np.bool_)) else int(value)
    if isinstance(value, Real):
        return float(value)
    raise ValueError(f"value must be a number or {{field: number}}, not {value!r}")


def _extra(name: str, option: object, value: Value) -> Extra:
    """Check the option `lengths` or `mask`."""
    if isinstance(option, bool):
        return option
    if not isinstance(option, Mapping):
        example = {"input_ids": option if isinstance(option, str) else name}
        raise ValueError(
            f"{name} must be a bool or {{field: new_key}}, such as {example}, not {option!r}"
        )
    if isinstance(value, dict):
        padded = [field for field, inner in value.items() if not isinstance(inner, dict)]
        for field in option:
            if field not in padded:
                raise ValueError(f"{name} names {field!r}, but the padded fields are {padded}")
    return dict(option)


def _default(column: Values, path: Path) -> object:
    return _records.stack(column, f"{_name(path)} is not padded")


def _lengths(padded: Padded) -> torch.Tensor:
    out = _memory.empty((len(padded.lengths),), torch.int64)
    out.numpy()[:] = padded.lengths
    return out


def _mask(padded: Padded) -> torch.Tensor:
    out = _memory.empty((len(padded.lengths), padded.width), torch.bool)
    places = np.arange(padded.width)[:: -1 if padded.left else 1]
    np.less(places, np.array(padded.lengths)[:, None], out=out.numpy())
    return out


def _name(path: Path) -> str:
    return "sample" + "".join(f"[{field!r}]" for field in path)
