"""Taking samples apart into columns, and building a batch of the same kind."""

import copy
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any


def split(records: Sequence[Any], name: str) -> dict[Any, Sequence[Any]]:
    """Each key's or position's values. Every record must have the same fields."""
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


def resolve(values: dict[Any, Any], record: Any, name: str) -> dict[Any, Any]:
    """`values` under the keys that `split` uses: a namedtuple's names become positions."""
    fields = record.keys() if isinstance(record, Mapping) else range(len(record))
    names = getattr(record, "_fields", ()) if isinstance(record, tuple) else ()
    resolved = {}
    for given, value in values.items():
        field = names.index(given) if given in names else given
        if field not in fields:
            raise ValueError(f"value names {given!r}, but {name} has {list(names or fields)}")
        if field in resolved:
            raise ValueError(f"value names {name}.{names[field]} twice")
        resolved[field] = value
    return resolved


def join(record: Any, fields: dict[Any, Any]) -> Any:
    """`fields` in the container that `default_collate` makes for samples like `record`."""
    if type(record) is dict:
        return fields
    if isinstance(record, Mapping):
        try:
            if not isinstance(record, MutableMapping):
                return type(record)(fields)  # type: ignore[call-arg]
            clone = copy.copy(record)
            clone.update(fields)
            return clone
        except TypeError:
            return fields
    return type(record)(*fields.values()) if hasattr(record, "_fields") else list(fields.values())


def _differ(name: str, first: Any, other: Any) -> ValueError:
    return ValueError(f"one {name} is {_describe(first)}, but another is {_describe(other)}")


def _describe(record: Any) -> str:
    kind = f"a {type(record).__name__}"
    if isinstance(record, Mapping):
        return f"{kind} with keys {list(record)}"
    return f"{kind} of {len(record)}" if isinstance(record, (tuple, list)) else kind
