"""What every stream has: an epoch, a place in it, and a state that records both."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from headrace.samplers._checks import MAX_SIZE, integer, word

T_co = TypeVar("T_co", covariant=True)

# In version 1, the place of a source without a state has no fingerprint.
VERSION = 2
COUNT = range(MAX_SIZE)
FLAG = range(2)

# How far a stream has come, as a tuple of counts and of its sources' places. It holds no samples.
Place: TypeAlias = tuple[Any, ...]
# What a place looks like: a range stands for each count, and None for a source's own state.
Form: TypeAlias = "tuple[Form | range | None, ...]"
# Leads to a source, by its number in each mix that it is part of.
Path: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reader(Generic[T_co]):
    """One pass over a stream. Nothing is read before the first item is asked for."""

    items: Iterator[T_co]
    # Gives the place after the latest item or, if told `again`, the place before it.
    place: Callable[[bool], Place]


class Stream(IterableDataset[T_co], ABC):
    """What `shuffle`, `mix` and `pack` return. Its order depends on its seeds and the epoch."""

    def __init__(self, description: str, form: Form, cursors: Sequence[object] = ()) -> None:
        self._description = description  # all settings; states hold it, so it may never change
        self._form = form
        self._cursors = cursors  # the datasets inside that keep their position on themselves
        self._epoch = 0
        self._reader: Reader[T_co] | None = None  # the newest iterator's
        self._loaded: _Saved | None = None  # where iterators start, until one is advanced

    @property
    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, here and in the sources. The current epoch keeps a loaded place."""
        epoch = word("epoch", epoch)
        if epoch != self._epoch:
            self._epoch, self._reader, self._loaded = epoch, None, None

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the newest iterator, with the settings that it depends on."""
        saved = self._loaded or _Saved(
            self._reader.place(False) if self._reader else start_of(self._form), this_worker()
        )
        # `torch.distributed.checkpoint` needs fixed keys, so all that varies is inside a tuple.
        return {
            "version": VERSION,
            "stream": self._description,
            "epoch": self._epoch,
            "worker": saved.worker,
            "place": saved.place,
        }

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Make the next pass continue from a state. One that does not fit raises `ValueError`."""
        if not isinstance(state_dict, Mapping):
            raise ValueError(f"a stream's state is a dict, not {reprlib.repr(state_dict)}")
        for key, known in ("version", (1, VERSION)), ("stream", (self._description,)):
            if (saved := state_dict.get(key)) not in known:
                raise ValueError(
                    f"the state's {key} is {saved!r}, but this stream's is {known[-1]!r}"
                )
        epoch = word("the state's epoch", state_dict.get("epoch"))
        worker = _checked("worker", state_dict.get("worker"), (COUNT, COUNT))
        place = _checked("place", state_dict.get("place"), self._form)
        self._epoch, self._reader, self._loaded = epoch, None, _Saved(place, worker)

    def __iter__(self) -> Iterator[T_co]:
        loaded = self._loaded
        place = loaded.place if loaded else start_of(self._form)
        self._reader = self._read(self._epoch, place, ())
        return self._run(self._reader, loaded)

    def __repr__(self) -> str:
        return self._description

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None}  # a generator cannot be pickled

    @abstractmethod
    def _read(self, epoch: int, place: Place, path: Path) -> Reader[T_co]:
        """A pass over this epoch from `place` on."""

    def _run(self, reader: Reader[T_co], loaded: "_Saved | None") -> Iterator[T_co]:
        # This waits for the first next(), because loaders and frameworks drop unused iterators.
        if loaded and loaded.worker != this_worker() and loaded.place != start_of(self._form):
            raise ValueError(
                "the state was saved in worker {} of {}, but is read in worker {} of {}: with "
                "workers, save and load the state of a StatefulDataLoader instead".format(
                    *loaded.worker, *this_worker()
                )
            )
        if self._loaded is loaded:
            self._loaded = None
        yield from reader.items


class _Saved(NamedTuple):
    place: Place
    worker: Place  # its number and the number of workers, by which a source splits itself


def start_of(form: Form) -> Place:
    """The place before the first item."""
    return tuple(
        start_of(part) if isinstance(part, tuple) else None if part is None else 0 for part in form
    )


def ended_early(source: object) -> RuntimeError:
    return RuntimeError(
        f"cannot resume: {source} holds less than when the state was saved. A source must give "
        "the same samples in the same order whenever it is read for the same epoch."
    )


def this_worker() -> tuple[int, int]:
    """This worker's number, and the number of workers. The main process is worker 0 of 1."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


def _checked(name: str, saved: object, form: Form) -> Place:
    """`saved` as a place of this form. Lists, which JSON makes of tuples, are turned back."""
    if not isinstance(saved, tuple | list) or len(saved) != len(form):
        raise ValueError(
            f"the state's {name} must be {len(form)} values, not {reprlib.repr(saved)}"
        )
    place: list[object] = []
    for index, (value, part) in enumerate(zip(saved, form, strict=True)):
        where = f"{name}[{index}]"
        if isinstance(part, tuple):
            place.append(_checked(where, value, part))
        elif isinstance(part, range):
            place.append(integer(f"the state's {where}", value, 0, part[-1]))
        elif value is None or type(value) is int:
            place.append(value)
        elif isinstance(value, tuple | list) and len(value) == 2:
            place.append(tuple(value))
        else:
            raise ValueError(
                f"the state's {where} must be a pair, a number or None, not {reprlib.repr(value)}"
            )
    return tuple(place)
