"""Finds and replaces values in a nested sample or batch."""

import copy
import dataclasses
import operator
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Kind = type | tuple[type, ...]
Convert = Callable[[Any], object]

# These hold nothing, and a batch may have thousands of them.
_SCALARS = frozenset({bool, bytes, float, int, str, type(None)})


def replace(data: Any, kind: Kind, convert: Convert, objects: bool = False) -> Any:
    """Convert each instance of `kind` that is inside mappings, sequences and dataclasses.

    With `objects`, any other object is searched too, but only in attributes that are an instance
    or a list or tuple of them. Its other attributes may lead anywhere.
    `data` is never changed, and a container in which nothing changes is returned as it is.
    """
    if isinstance(data, kind):
        return convert(data)
    if type(data) in _SCALARS:
        return data
    if isinstance(data, (list, tuple, deque, UserList)):
        items = [replace(item, kind, convert, objects) for item in data]
        if all(map(operator.is_, items, data)):
            return data
        return _with_items(data, items)
    if isinstance(data, Mapping):
        changes = _changes(data, kind, convert, objects)
        return with_entries(data, changes) if changes else data
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        fields = {field.name: getattr(data, field.name, None) for field in dataclasses.fields(data)}
        return _with_attributes(data, _changes(fields, kind, convert, objects))
    if objects and (attributes := getattr(data, "__dict__", None)):
        holders = {name: value for name, value in attributes.items() if _starts_with(value, kind)}
        return _with_attributes(data, _changes(holders, kind, convert, objects))
    return data


def find(data: Any, kind: Kind, objects: bool = False) -> list[Any]:
    """The instances that `replace` would convert."""
    found: list[Any] = []

    def note(value: object) -> object:
        found.append(value)
        return value

    replace(data, kind, note, objects)
    return found


def replace_field(sample: Any, field: Any, value: object) -> Any:
    """A copy of `sample` whose position or key `field` holds `value`."""
    if isinstance(sample, Mapping):
        return with_entries(sample, {field: value})
    items = list(sample)
    items[field] = value
    return _with_items(sample, items)


def _changes(
    entries: Mapping[Key, object], kind: Kind, convert: Convert, objects: bool
) -> dict[Key, object]:
    return {
        key: new
        for key, old in entries.items()
        if (new := replace(old, kind, convert, objects)) is not old
    }


def _starts_with(value: object, kind: Kind) -> bool:
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, kind)


def _with_attributes(data: object, changes: dict[str, object]) -> object:
    clone = copy.copy(data) if changes else data
    for name, value in changes.items():
        object.__setattr__(clone, name, value)  # frozen classes too
    return clone


def _with_items(data: Any, items: list[Any]) -> object:
    if not isinstance(data, tuple):
        clone = copy.copy(data)
        clone.clear()
        clone.extend(items)
        return clone
    return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)


def with_entries(data: Any, changes: Mapping[Key, object]) -> object:
    """A copy of the mapping `data` with these changes, of the same type where possible."""
    if not isinstance(data, MutableMapping):
        entries = {**data, **changes}
        try:
            return type(data)(entries)
        except TypeError:
            return entries  # as `default_collate` does
    clone = copy.copy(data)
    for key, value in changes.items():
        clone[key] = value
    return clone
