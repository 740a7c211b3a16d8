"""Takes samples apart into columns, and builds a batch of the same kind.

A record is a sample, or a part of one, that has fields: a mapping, a tuple or a list. A column is
one field's values, one from each sample.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

from torch.utils.data import default_collate

from ._walk import with_entries

T = TypeVar("T")

Field = Hashable  # a key, or a position
Values = Sequence[Any]  # the user's own values


def split(records: Values, name: str) -> dict[Field, Values]:
    """The column of each field. Every record must have the same fields."""
    first = records[0]
    if isinstance(first, Mapping):
        keys = first.keys()
        for record in records:
            if not isinstance(record, (dict, Mapping)) or record.keys() != keys:
                raise _differ(name, first, record)
        return {key: [record[key] for record in records] for key in keys}
    if not isinstance(first, (tuple, list)):
        raise ValueError(f"value names fields, but {name} is {_describe(first)}: give one number")
    for record in records:
        if not isinstance(record, (tuple, list)) or len(record) != len(first):
            raise _differ(name, first, record)
    return dict(enumerate(zip(*records, strict=True)))


def resolve(values: dict[Field, T], record: Any, name: str) -> dict[Field, T]:
    """Key `values` as `split` keys the columns, where a namedtuple's names become positions."""
    fields = record.keys() if isinstance(record, Mapping) else range(len(record))
    names = getattr(record, "_fields", ()) if isinstance(record, tuple) else ()
    resolved: dict[Field, T] = {}
    for given, value in values.items():
        field = names.index(given) if given in names else given
        if field not in fields:
            raise ValueError(f"value names {given!r}, but {name} has {list(names or fields)}")
        if field in resolved:
            raise ValueError(f"value names {name}[{field}] twice, by name and by position")
        resolved[field] = value
    return resolved


def join(record: Any, fields: dict[Field, object]) -> object:
    """Put `fields` in the container that `default_collate` makes for samples like `record`."""
    if type(record) is dict:
        return fields
    if isinstance(record, Mapping):
        return with_entries(record, fields)
    return type(record)(*fields.values()) if hasattr(record, "_fields") else list(fields.values())


def stack(column: Values, reason: str) -> object:
    """Leave a column to `default_collate`. If that fails, the error starts with `reason`."""
    try:
        return default_collate(list(column))
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"{reason}, and default_collate refused it: {error}") from error


def _differ(name: str, first: object, other: object) -> ValueError:
    return ValueError(f"one {name} is {_describe(first)}, but another is {_describe(other)}")


def _describe(record: object) -> str:
    kind = f"a {type(record).__name__}"
    if isinstance(record, Mapping):
        return f"{kind} with keys {list(record)}"
    return f"{kind} of {len(record)}" if isinstance(record, (tuple, list)) else kind
