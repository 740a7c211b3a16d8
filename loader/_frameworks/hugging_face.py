"""What a Hugging Face stream needs in order to resume exactly."""

import sys
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch.utils.data import IterableDataset

from headrace._core.errors import FailedSample, Outlasting
from headrace._core.messages import StreamQuirks
from headrace._core.scoped import call_with
from headrace._core.sources import END, keeps_state
from headrace._frameworks.hooks import Original, wrap
from headrace.collate._walk import find

T = TypeVar("T")

_MODULE = "datasets.iterable_dataset"


def quirks_of(dataset: object) -> StreamQuirks | None:
    """Any stream gets them, since it may hold a Hugging Face stream or make one later."""
    quirks = StreamQuirks(_keep_epochs_private, _state_flaw, _forget_state, _outlast_errors)
    return quirks if isinstance(dataset, IterableDataset) else None


def is_stream(dataset: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(dataset, module.IterableDataset)


def private_copy(part: T) -> T:
    """Copy a stream's steps and epoch, but not the user's functions and data inside them.

    A stream never forgets a loaded state, shares its epoch with other processes, and shares its
    position with every stream that was derived from the same one. A copy is free of all three.
    """
    if isinstance(part, torch.Tensor):
        return cast(T, part.clone())
    if isinstance(part, list):
        return cast(T, [private_copy(item) for item in part])
    if not keeps_state(part) or callable(part):
        return part
    clone = object.__new__(type(part))  # `copy.copy` would give both the same `__dict__`
    vars(clone).update({name: private_copy(value) for name, value in vars(part).items()})
    return clone


def has_shuffle_buffer(dataset: object) -> bool:
    """Whether the dataset is a shuffled Hugging Face stream, or holds one in an attribute.

    Such a stream leaves its buffer out of its state, so loading the state would lose samples.
    """
    return any(True for _ in _parts(dataset, "BufferShuffledExamplesIterable"))


def own_share(stream: Any, rank: int, num_replicas: int) -> Any:
    """The library deals out whole shards where it can, so that no rank reads them all."""
    from datasets.distributed import split_dataset_by_node

    if stream._distributed:
        raise ValueError("this Hugging Face stream is split by node already: leave split() out")
    return split_dataset_by_node(stream, rank, num_replicas)


class _Undecodable(str):
    """Takes the place of a value whose decoding failed. Formatters pass a string on as it is."""

    error: Exception


_marks_errors: ContextVar[bool] = ContextVar("marks_errors", default=False)


def rows_or_failures(dataset: Any, rows: Iterator[Any]) -> Iterator[Any]:
    """An error in decoding would end the library's generators, so it travels with its row.

    That is not safe where a function of the user's sees the row, so such a stream is left alone.
    """
    if not is_stream(dataset) or any(True for _ in _parts(dataset, "MappedExamplesIterable")):
        return rows
    features = sys.modules["datasets.features.features"]
    if not (dataset.features and features.require_decoding(dataset.features)):
        return rows
    wrap(features, "decode_nested_example", _decode_or_mark, "schema obj")

    def checked() -> Iterator[Any]:
        while (row := call_with(_marks_errors, True, next, rows, END)) is not END:
            marks = find(row, _Undecodable)
            yield FailedSample(marks[0].error) if marks else row

    return checked()


def _decode_or_mark(original: Original, *arguments: Any, **keywords: Any) -> object:
    try:
        return original(*arguments, **keywords)
    except Exception as error:
        if not _marks_errors.get():
            raise
        mark = _Undecodable()
        mark.error = error
        return mark


def _outlast_errors(dataset: object, rows: Iterator[Any]) -> Iterator[Any]:
    checked = rows_or_failures(dataset, rows)
    return rows if checked is rows else Outlasting(checked)


def _state_flaw(dataset: object) -> str | None:
    if not has_shuffle_buffer(dataset):
        return None
    return (
        "The state of a shuffled Hugging Face stream leaves out its buffer, and would lose "
        "samples. To go straight there, shuffle with headrace.streams.shuffle."
    )


def _forget_state(dataset: object) -> None:
    """A stream starts every pass from the state that it was given, until its epoch changes."""
    for stream in _parts(dataset, "IterableDataset"):
        stream.load_state_dict(None)


def _keep_epochs_private() -> None:
    """Make `set_epoch` affect this worker process alone.

    A stream keeps its epoch in shared memory and sets it by adding the difference, so two workers
    at once can overshoot. The class is changed, since the stream may be inside the user's own.
    """
    if (module := sys.modules.get(_MODULE)) is None:
        return
    set_epoch = module.IterableDataset.set_epoch

    def set_own_epoch(stream: object, epoch: int) -> None:
        for name, value in vars(stream).items():
            if isinstance(value, torch.Tensor) and value.is_shared():
                setattr(stream, name, value.clone())
        set_epoch(stream, epoch)

    module.IterableDataset.set_epoch = set_own_epoch


def _parts(dataset: object, class_name: str) -> Iterator[Any]:
    """The objects of one of the library's classes that the dataset's state may be made from."""
    if (module := sys.modules.get(_MODULE)) is None:
        return
    waiting, seen = [dataset], set()
    while waiting:
        part = waiting.pop()
        # The streams of `headrace.streams` look after their own sources.
        if id(part) not in seen and not type(part).__module__.startswith("headrace.streams"):
            seen.add(id(part))
            waiting += filter(keeps_state, _attributes(part))
            if isinstance(part, getattr(module, class_name)):
                yield part


def _attributes(owner: object) -> Iterator[object]:
    """The values of the attributes, with the items of those that are lists, tuples or dicts."""
    for value in getattr(owner, "__dict__", {}).values():
        items: Iterable[object] = value.values() if isinstance(value, dict) else value
        yield from items if isinstance(value, dict | list | tuple) else [value]
