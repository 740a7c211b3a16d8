"""What every stream has: an epoch, a place in it, and a state that records both."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from headrace._core import context
from headrace._core.errors import Outlasting
from headrace.samplers._checks import word
from headrace.samplers._ranks import Claim, Ranks, find_ranks, has_process_group

from ._state import Form, Place, Saved, earlier_weights, start_of

T_co = TypeVar("T_co", covariant=True)
# Leads to a source, by its number in each mix that it is part of.
Path: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Reader(Generic[T_co]):
    """One pass over a stream. Nothing is read before the first item is asked for.

    A sample that failed is a `FailedSample` among the items, so that the pass goes on after it.
    """

    items: Iterator[T_co]
    # Gives the place after the latest item or, if told `again`, the place before it.
    place: Callable[[bool], Place]


@dataclass(frozen=True)
class Reading:
    """How a pass is to be read."""

    epoch: int
    # Whether it has the order of release 0.2.0, in which workers take their shares first.
    is_old: bool
    # For the outermost mix: each earlier set of weights, with the draw up to which it holds.
    earlier: tuple[tuple[int, tuple[float, ...]], ...] = ()
    path: Path = ()
    # Whether a resume may read items again, during a later batch.
    rereads: bool = False
    # The outermost mix adds a function that tells how many draws it has made.
    draws: list[Callable[[], int]] = field(default_factory=list)


@dataclass
class Split:
    """One call of `split`. The ranks are found when they are needed."""

    own: Claim
    told: Claim = Claim()  # noqa: RUF009 - by a loader

    @property
    def ranks(self) -> Ranks:
        return find_ranks(self.own, self.told, must_split=True)

    def __getstate__(self) -> dict[str, Claim]:
        """A spawned worker has no process group to ask."""
        told = Claim(*find_ranks(self.told)) if has_process_group() else self.told
        return {"own": self.own, "told": told}


class Stream(IterableDataset[T_co], ABC):
    """What this module's functions return. Its order depends on its seeds and the epoch."""

    _sources: Sequence[Stream[Any]] = ()
    # Whether its items are pairs of a dataset and an index, which are yet to be loaded.
    _is_order = False
    _split: Split | None = None
    _weights: Any = None  # A mix has them.
    _cursor: object = None  # a dataset that keeps its position on itself

    def __init__(self, description: str) -> None:
        self._description = description  # all settings; states hold it, so it may never change
        self._epoch = 0
        self._newest: tuple[Saved, Reading, Reader[T_co]] | None = None
        self._loaded: Saved | None = None  # where iterators start, until one is advanced

    @property
    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, here and in the sources. The current epoch keeps a loaded place."""
        epoch = word("epoch", epoch)
        if epoch != self._epoch:
            self._epoch, self._newest, self._loaded = epoch, None, None

    def state_dict(self) -> dict[str, Any]:
        """Return the place of the newest iterator, with the settings that it depends on."""
        saved = self._loaded
        if saved is None and self._newest:
            began, reading, reader = self._newest
            draws = max([began.draws, *(count() for count in reading.draws)])
            saved = began._replace(place=reader.place(False), draws=draws)
        return (saved or self._start(self._epoch)).written(self._description)

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Make the next pass continue from a state. One that does not fit raises `ValueError`."""
        saved, weights = self._parse(state_dict)
        if weights and saved.worker[1] > 1 and self._mix()._is_order:
            raise ValueError(
                "workers share this mix's order, and only headrace's StatefulDataLoader can make "
                "them change to other weights at one point"
            )
        saved = saved.after(weights, saved.draws) if weights else saved
        self._epoch, self._newest, self._loaded = saved.epoch, None, saved

    def __iter__(self) -> Iterator[T_co]:
        self._newest = None
        return Outlasting(self._run(self._epoch, self._loaded))

    def __repr__(self) -> str:
        return self._description

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_newest": None}  # a generator cannot be pickled

    @abstractmethod
    def _form(self, is_old: bool) -> Form: ...

    @abstractmethod
    def _read(self, reading: Reading, place: Place) -> Reader[T_co]:
        """A pass from `place` on."""

    @abstractmethod
    def _with_split(self, split: Split) -> Stream[T_co]:
        """The same stream over one rank's share of each source."""

    def _position(self, place: Place) -> int:
        """For an order, how many items come before a place."""
        return int(place[0])

    def _parts(self) -> Iterator[Stream[Any]]:
        """Itself, and all that it is made of, from the outside in."""
        yield self
        for source in self._sources:
            yield from source._parts()

    def _splits(self) -> list[Split]:
        return [part._split for part in self._parts() if part._split]

    def _unsplit(self) -> str | None:
        """The description of a shuffle or a mix of a list that is not split among ranks."""
        for part in self._parts():
            if part._description.startswith(("shuffle", "mix")):
                lists = (each for each in part._parts() if each._is_order and not each._sources)
                if any(each._split is None for each in lists):
                    return part._description
        return None

    def _agreed(self, states: list[Any], are_current: bool) -> list[Any]:
        """The states of all workers, made to change to this stream's weights at the same draw.

        None stands for a worker that has not begun.
        """
        parsed = [state and self._parse(state) for state in states]
        if not (changed := [each for each in parsed if each and each[1]]):
            return states
        if not are_current:
            raise ValueError(
                "a mix goes on with other weights only from a state with a snapshot of its last "
                "batch: save one with snapshot_every_n_steps=1"
            )
        (first, weights), draws = changed[0], max(saved.draws for saved, _ in changed)
        start = self._start(first.epoch)._replace(earlier=first.earlier)
        all_saved = [
            each[0] if each else start._replace(worker=(number, len(states)))
            for number, each in enumerate(parsed)
        ]
        return [saved.after(weights, draws).written(self._description) for saved in all_saved]

    def _mix(self) -> Stream[Any]:
        return next(part for part in self._parts() if part._weights is not None)

    def _start(self, epoch: int, is_old: bool = False) -> Saved:
        replicas = tuple(split.ranks.num_replicas for split in self._splits()[:1])
        return Saved(
            epoch, this_worker(), start_of(self._form(is_old)), is_old, max(replicas, default=1)
        )

    def _parse(self, state: object) -> tuple[Saved, tuple[float, ...]]:
        """Also returns the state's weights, if they are not this stream's."""
        weights = earlier_weights(state, self._description)
        if weights and not (mix := self._mix())._is_order:
            kept = mix._sources[: len(weights)]
            if all(source._sources and source._sources[0]._is_order for source in kept):
                raise ValueError("in mid-epoch, a mix of map-style sources can gain only another")
        saved = Saved.read(state, self._form)
        if not saved.is_old and saved.num_replicas != (own := self._start(0).num_replicas):
            raise ValueError(f"the state is split among {saved.num_replicas} ranks, and not {own}")
        return saved, weights

    def _run(self, epoch: int, loaded: Saved | None) -> Iterator[T_co]:
        # This waits for the first next(), because loaders and frameworks drop unused iterators.
        sample = context.current.get()
        is_old = bool(sample and sample.batch.is_old)
        saved = loaded or self._start(epoch, is_old)
        if saved.place == start_of(self._form(saved.is_old)):
            start = self._start(epoch, is_old or saved.is_old)
            saved = start._replace(draws=saved.draws, earlier=saved.earlier)
        if saved.worker != this_worker():
            raise ValueError(
                "the state was saved in worker {} of {}, but is read in worker {} of {}: with "
                "workers, save and load the state of a StatefulDataLoader instead".format(
                    *saved.worker, *this_worker()
                )
            )
        reading = Reading(epoch, saved.is_old, saved.earlier)
        reader = self._read(reading, saved.place)
        if self._loaded is loaded and self._epoch == epoch:
            self._loaded, self._newest = None, (saved, reading, reader)
        yield from reader.items


def read_again(reading: Reading) -> Reading:
    return replace(reading, rereads=True)


def ended_early(source: object) -> RuntimeError:
    return RuntimeError(
        f"cannot resume: {source} holds less than when the state was saved. A source must give "
        "the same samples in the same order whenever it is read for the same epoch."
    )


def this_worker() -> tuple[int, int]:
    """This worker's number, and the number of workers. The main process is worker 0 of 1."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)
