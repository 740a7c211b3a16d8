"""The saved form of a position. docs/long-runs.md gives the format; every release must open it."""

import copy
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from headrace import _torch
from headrace._messages import Progress
from headrace._resume.position import Position
from headrace._resume.sampling import is_stock, source_of
from headrace._seeds import rank_and_world
from headrace._snapshots import keeps_state

VERSION = 1


def save(position: Position, loader: DataLoader[Any], seed: int) -> dict[str, Any]:
    # `torch.distributed.checkpoint` restores only the keys that a fresh state has, and looks
    # inside dicts and lists. So the keys are fixed, and whatever varies is inside a tuple.
    rank, world_size = rank_and_world()
    return {
        "version": VERSION,
        **_fingerprint(loader, seed),
        "rank": rank,
        "world_size": world_size,
        "epoch": position.epoch,
        "batches": position.batches,
        "finished": position.finished,
        "errors": position.errors,
        "sampler": position.sampler,
        "history": position.history,
        "checksum": position.checksum,
        "streams": tuple(tuple(stream) for stream in position.streams),
        "turn": position.turn,
    }


def load(state: Any, loader: DataLoader[Any], seed: int) -> Position:
    """Raises `ValueError`, and changes nothing, if the state is damaged or does not fit."""
    _check_form(state)
    for name, ours in _fingerprint(loader, seed).items():
        _require_equal(name, state[name], ours)
    rank, world_size = rank_and_world()
    midway = state["batches"] > 0 and not state["finished"]
    if midway and state["sampler"] is None:  # a count of batches means nothing in other shards
        _require_equal("world_size", state["world_size"], world_size)
    if any(stream[3] is not None for stream in state["streams"]):
        _require_equal("rank", state["rank"], rank)
    if state["stream_workers"] is not None and midway:
        _require_equal("streams", len(state["streams"]), max(1, loader.num_workers))

    state = copy.deepcopy(dict(state))
    if state["stream_workers"] is None:
        _check_sampler(state, loader, state["world_size"] == world_size)
    same_shard = (state["rank"], state["world_size"]) == (rank, world_size)
    history = state["history"]
    return Position(
        epoch=state["epoch"],
        batches=state["batches"],
        errors=state["errors"],
        finished=state["finished"],
        sampler=state["sampler"] and tuple(state["sampler"]),
        history=None if history is None else tuple((epoch, pulls) for epoch, pulls in history),
        saved_checksum=state["checksum"] if same_shard else None,
        streams=[Progress(*stream) for stream in state["streams"]],
        turn=state["turn"],
        restored=True,
        pulls=state["batches"] + state["finished"],
    )


def _fingerprint(loader: DataLoader[Any], seed: int) -> dict[str, Any]:
    try:
        length = len(loader.dataset)  # type: ignore[arg-type]
    except (TypeError, NotImplementedError):
        length = None
    return {
        "seed": seed,
        "dataset_length": length,
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "drop_last": loader.drop_last,
        # How a stream splits itself depends on the number of workers.
        "stream_workers": loader.num_workers
        if isinstance(loader.dataset, IterableDataset)
        else None,
    }


def _check_sampler(state: Mapping[str, Any], loader: DataLoader[Any], same_world: bool) -> None:
    sampler = _torch.index_sampler(loader)
    source = source_of(sampler)
    if state["sampler"] is None:
        with suppress(TypeError, NotImplementedError):  # it has no length
            # A sampler of the user's own may change its length from one epoch to the next.
            if same_world and is_stock(sampler) and state["batches"] > len(loader):
                raise ValueError(
                    f"the state does not fit: it is {state['batches']} batches into an epoch, "
                    f"and the loader's epoch has {len(loader)}"
                )
    elif (saved := state["sampler"][0]) is not None:
        if not keeps_state(source):
            raise ValueError(
                f"the state does not fit: it holds the sampler's state {reprlib.repr(saved)}, "
                f"and the loader's {type(source).__name__} has no load_state_dict"
            )
        if is_stock(source):  # ours, which can be tried out on a copy
            copy.copy(source).load_state_dict(saved)


def _require_equal(name: str, saved: Any, ours: Any) -> None:
    if saved != ours:
        raise ValueError(
            f"the state does not fit: its {name} is {saved!r}, and the loader's is {ours!r}"
        )


def _count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _flag(value: Any) -> bool:
    return type(value) is bool


def _optional(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or check(value)


def _row(*checks: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda row: (
        isinstance(row, tuple | list)
        and len(row) == len(checks)
        and all(check(value) for check, value in zip(checks, row, strict=True))
    )


def _rows(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda rows: isinstance(rows, tuple | list) and all(map(check, rows))


_COUNT = _count, "a count"
_FLAG = _flag, "True or False"
_OPTIONAL_COUNT = _optional(_count), "a count or None"
_snapshot = _optional(_row(lambda _: True, lambda _: True))
_FIELDS = {
    **dict.fromkeys(("seed", "rank", "world_size", "epoch", "batches", "errors", "turn"), _COUNT),
    **dict.fromkeys(
        ("dataset_length", "batch_size", "stream_workers", "checksum"), _OPTIONAL_COUNT
    ),
    **dict.fromkeys(("drop_last", "finished"), _FLAG),
    "sampler": (_snapshot, "a pair of states or None"),
    "history": (_optional(_rows(_row(_count, _count))), "pairs of counts or None"),
    "streams": (_rows(_row(_count, _count, _flag, _snapshot)), "a row for each worker"),
}


def _check_form(state: Any) -> None:
    if not isinstance(state, Mapping) or not _count(state.get("version")):
        raise ValueError(
            f"expected a dict from state_dict(), with a version, not {reprlib.repr(state)}"
        )
    if state["version"] != VERSION:
        raise ValueError(
            f"the state has format version {state['version']}, and this release of headrace reads "
            f"version {VERSION}: upgrade headrace"
        )
    for name, (is_valid, expected) in _FIELDS.items():
        if name not in state or not is_valid(state[name]):
            found = reprlib.repr(state[name]) if name in state else "missing"
            raise ValueError(f"the state is damaged: {name} should be {expected}, and is {found}")
