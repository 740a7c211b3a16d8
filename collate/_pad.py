"""`pad` and its options."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ._pad_fields import Padder, Value


def pad(
    value: float | Mapping[Any, Any] = 0,
    *,
    multiple: int = 1,
    lengths: bool | Mapping[Any, Any] = False,
    mask: bool | Mapping[Any, Any] = False,
) -> Callable[[Sequence[Any]], Any]:
    """A picklable `collate_fn` that pads fields at the end of their first axis.

    Args:
        value: `{field: number}` pads those fields, named by key or position, and leaves the rest
            to `default_collate`. One number pads every tensor, array and list of numbers.
        multiple: round each padded length up to a multiple of this.
        lengths: `{field: new_key}` adds that field's int64 lengths to a dict batch.
            `True` turns each padded field into `(padded, lengths)`.
        mask: likewise for a bool mask that is true on data. With both `True`, a padded field is
            `(padded, lengths, mask)`.
    """
    if isinstance(value, (list, tuple)) and len(value) > 1:
        raise ValueError("pad makes a collate_fn: write collate_fn=pad(), or pad()(samples)")
    if isinstance(multiple, bool) or not isinstance(multiple, Integral) or multiple < 1:
        raise ValueError(f"multiple must be a positive integer, not {multiple!r}")
    checked = _value(value)
    padder = Padder(
        checked, int(multiple), _extra("lengths", lengths, checked), _extra("mask", mask, checked)
    )
    keys = [key for _, _, key in padder.additions]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"lengths and mask would write the key {key!r} twice")
    return padder


def _value(value: Any) -> Value:
    if isinstance(value, Mapping) and value:
        return {field: _value(inner) for field, inner in value.items()}
    if isinstance(value, (Integral, np.bool_)):
        return bool(value) if isinstance(value, (bool, np.bool_)) else int(value)
    if isinstance(value, Real):
        return float(value)
    raise ValueError(f"value must be a number or {{field: number}}, not {value!r}")


def _extra(name: str, option: Any, value: Value) -> bool | dict[Any, Any]:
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
