"""The saved form of a position. docs/formats.md gives the format; every release must open it."""

import copy
import reprlib
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from headrace._config import Config
from headrace._core.messages import Progress
from headrace._core.sources import SavedState, keeps_state
from headrace._engine.auto import AutoCount
from headrace._resume.positions import Lap, Position, Seen
from headrace._resume.ranks import ranks_of, recorded_ranks
from headrace._resume.run import Run
from headrace._resume.sampling import SamplerPass, is_stock, source_of
from headrace.samplers._ranks import find_ranks

# A run that was begun under version 1 or 2 keeps those draws, and goes on writing version 2.
VERSION = 3
_PART = "headrace rank"


def save(config: Config, run: Run) -> dict[str, Any]:
    # `torch.distributed.checkpoint` loads the keys that a fresh state has, and looks inside dicts
    # and lists. So every version has these keys, and whatever varies is inside a tuple.
    position = run.current()
    has_read = position.batches and not position.restored
    if has_read and keeps_state(config.dataset) and not position.workers:
        raise RuntimeError(
            f"the state of {type(config.dataset).__name__} cannot be saved, since it loads "
            "several batches at once: use worker processes, without item_concurrency or async"
        )
    rank, world_size = recorded_ranks(run, config.index_sampler)
    state = {
        "version": 2 if run.is_old else VERSION,
        "seed": run.seed_from(config.generator),
        **_settings(config),
        "rank": rank,
        "world_size": world_size,
        **position.seen._asdict(),
        "errors": position.errors,
        "sampler": _written(position.sampler),
        "history": position.history,
        "checksum": position.checksum,
        "streams": tuple(
            (*worker[:3], _written(worker.saved), *(() if run.is_old else [worker.checksum]))
            for worker in position.workers
        ),
        "turn": position.turn,
    }
    if position.lap:
        state["order"] = position.epoch, position.batches, position.finished, position.lap.owed
    # Where all processes save under one name, any of them may supply each of the keys above.
    process, processes = find_ranks()
    part = _PART, state, run.seed_order is not None
    return {**state, f"rank_{process}": part} if processes > 1 else state


def is_rank_part(value: object) -> bool:
    return type(value) in (tuple, list) and len(value) == 3 and str(value[0]) == _PART  # type: ignore[arg-type, index]


def _own_part(state: Any) -> Any:
    """This process's own state if it is there, and otherwise whichever the common keys hold."""
    process, processes = find_ranks()
    if not isinstance(state, Mapping) or processes == 1:
        return state
    part: Any = state.get(f"rank_{process}")
    if is_rank_part(part):
        return {**part[1], "is_swapped": part[2]}
    return {**state, "is_mixed": True} if state else state


def load(state: Any, config: Config, run: Run) -> int:
    """Returns the number of workers to go on with, which under "auto" may be the state's.

    Raises `ValueError`, and changes nothing, if the state is damaged or does not fit.
    """
    state = _own_part(state)
    if isinstance(state, Mapping) and not state:
        run.load(None)
        return config.num_workers
    _check_form(state)
    if isinstance(config.num_workers, AutoCount) and state["stream_workers"] is not None:
        count = AutoCount(state["stream_workers"], "as in the state that was loaded", is_final=True)
        config = replace(config, num_workers=count)
    run.load(_position(state, config, run))
    run.seed, run.is_old = state["seed"], state["version"] < VERSION
    run.has_borrowed_seed = state["rank"] != recorded_ranks(run, config.index_sampler).rank
    return config.num_workers


def _position(state: Mapping[str, Any], config: Config, run: Run) -> Position:
    is_old = state["version"] < VERSION
    if state["version"] == 1:
        state = _from_version_1(state, config)
    lap = None
    if ("order" in state) != bool(config.batches_per_epoch):
        saved = "with" if "order" in state else "without"
        raise ValueError(f"the state does not fit: it was saved {saved} batches_per_epoch")
    if config.batches_per_epoch:
        if not _row(_count, _count, _flag, _count)(state["order"]):
            raise ValueError(f"the state is damaged: order is {reprlib.repr(state['order'])}")
        lap = Lap(
            int(config.batches_per_epoch), state["epoch"], state["batches"], state["order"][3]
        )
        state = {**state, **Seen(*state["order"][:3])._asdict()}
    sampler, history = config.index_sampler, state["history"]
    rank, world_size = find_ranks() if is_old else ranks_of(run, sampler)
    is_own = (state["rank"], state["world_size"]) == (rank, world_size) and "is_mixed" not in state
    position = Position(
        epoch=state["epoch"],
        batches=state["batches"],
        errors=state["errors"],
        finished=state["finished"],
        sampler=_read(state["sampler"]),
        history=None if history is None else tuple((epoch, reads) for epoch, reads in history),
        loaded_checksum=state["checksum"] if is_own else None,
        workers=tuple(
            Progress(*row[:3], _read(row[3]), *(row[4:] if is_own else ()))  # type: ignore[call-arg]
            for row in state["streams"]
        ),
        turn=state["turn"],
        lap=lap,
        restored=True,
        sampler_reads=state["batches"] + state["finished"],
    )
    if run.given_seed is not None:
        _require_equal("seed", state["seed"], run.given_seed)
    _check_fit(state, position, config, world_size)
    if hasattr(type(config.dataset), "_agreed"):
        position = position._replace(workers=_for_our_stream(config.dataset, position.workers))
    if not (is_old or run.seed_order or state.get("is_swapped")):
        _check_order(position, sampler, state["seed"])
    if state["rank"] == rank or not any(worker.saved for worker in position.workers):
        return position
    # A dataset's own state is of no use on another rank. Lightning used to keep only rank 0's.
    if not is_old or config.streaming:
        _require_equal("rank", state["rank"], rank)
    warnings.warn(
        f"Rank {rank} resumes from a state of rank {state['rank']}. It gets the right indices, but "
        f"its {type(config.dataset).__name__} starts without a state.",
        RuntimeWarning,
        stacklevel=3,
    )
    return position._replace(workers=())


def _written(saved: SavedState | None) -> tuple[Any, ...] | None:
    return saved and (*saved.thaw(), saved.batches, saved.samples)


def _read(written: Any) -> SavedState | None:
    return written and SavedState.of((written[0], written[1]), *written[2:])


def _from_version_1(state: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Version 1 took every state after every batch, and none of a map-style dataset."""
    sampler, workers = state["sampler"], state["stream_workers"]
    if workers is None and not config.streaming:
        workers = _settings(config)["stream_workers"]
    return {
        **state,
        "sampler": sampler and (*sampler, state["batches"], 0),
        "streams": [(*row[:3], row[3] and (*row[3], *row[:2])) for row in state["streams"]],
        "stream_workers": workers,
    }


def _settings(config: Config) -> dict[str, Any]:
    dataset = config.dataset
    try:
        length = len(dataset)
    except (TypeError, NotImplementedError):
        length = None
    depends_on_workers = isinstance(dataset, IterableDataset) or keeps_state(dataset)
    return {
        "dataset_length": length,
        "batch_size": getattr(config.index_sampler, "batch_size", None) if config.batched else None,
        "drop_last": config.drop_last,
        "stream_workers": int(config.num_workers) if depends_on_workers else None,
    }


def _check_fit(
    state: Mapping[str, Any], position: Position, config: Config, world_size: int
) -> None:
    # A count of batches means nothing with another batch size or another number of ranks.
    # The sampler's own state holds its place without one.
    needs_count = position.sampler is None or position.sampler.batches != position.batches
    for name, ours in _settings(config).items():
        if name != "batch_size" or (needs_count and (position.batches or position.history)):
            _require_equal(name, state[name], ours)
    if needs_count and position.is_midway:
        _require_equal("world_size", state["world_size"], world_size)
    if not config.streaming:
        _check_sampler(position, config, state["world_size"] == world_size)
        return
    if position.is_midway:
        _require_equal("streams", len(position.workers), max(1, config.num_workers))


def _for_our_stream(stream: Any, workers: tuple[Progress, ...]) -> tuple[Progress, ...]:
    """It checks its states at once, and may go on with other weights."""
    # An earlier epoch leaves it nothing that it needs.
    saved = [each.saved if each.saved and each.saved.batches else None for each in workers]
    are_current = all(
        w.ended or w.batches == (s.batches if s else 0) for w, s in zip(workers, saved, strict=True)
    )
    states = stream._agreed([each and each.thaw()[0] for each in saved], are_current)
    return tuple(
        worker._replace(saved=state and SavedState.of((state, None), *(old or SavedState(b""))[1:]))
        for worker, old, state in zip(workers, saved, states, strict=True)
    )


def _check_sampler(position: Position, config: Config, is_same_world: bool) -> None:
    sampler: Any = config.index_sampler
    source = source_of(sampler)
    if position.sampler is None:
        with suppress(TypeError, NotImplementedError):  # it has no length
            # A sampler of the user's own may change its length from one epoch to the next.
            if (
                is_same_world
                and is_stock(sampler)
                and not position.finished
                and position.batches > (count := len(sampler))
            ):
                raise ValueError(
                    f"the state does not fit: it is {position.batches} batches into an epoch, "
                    f"and the loader's epoch has {count}"
                )
    elif (saved := position.sampler.thaw()[0]) is not None:
        if not keeps_state(source):
            raise ValueError(
                f"the state does not fit: it holds the sampler's state {reprlib.repr(saved)}, "
                f"and the loader's {type(source).__name__} has no load_state_dict"
            )
        if is_stock(source):  # one of ours, which can be tried out on a copy
            copy.copy(source).load_state_dict(saved)


def _check_order(position: Position, sampler: Any, seed: int) -> None:
    """Torch's samplers have no state to compare, and a copy of one can be replayed at no risk."""
    if position.sampler or position.checksum is None or not is_stock(sampler):
        return
    trial = copy.copy(sampler)
    if type(trial) is BatchSampler:
        trial.sampler = copy.copy(trial.sampler)
    try:
        SamplerPass(trial, seed, position, None)
    except RuntimeError:
        raise ValueError(
            f"the state does not fit: {type(source_of(sampler)).__name__} gives other indices in "
            f"batch {position.batches} of epoch {position.epoch} than when it was saved. Use the "
            "same sampler, and load the state after any framework has prepared the loader."
        ) from None


def _require_equal(name: str, saved: object, ours: object) -> None:
    if saved != ours:
        raise ValueError(
            f"the state does not fit: its {name} is {saved!r}, and the loader's is {ours!r}"
        )


Check = Callable[[Any], bool]


def _anything(value: object) -> bool:
    return True


def _count(value: object) -> bool:
    return type(value) is int and value >= 0


def _flag(value: object) -> bool:
    return type(value) is bool


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _row(*checks: Check) -> Check:
    return lambda row: (
        isinstance(row, tuple | list)
        and len(row) == len(checks)
        and all(check(value) for check, value in zip(checks, row, strict=True))
    )


def _rows(check: Check) -> Check:
    return lambda rows: isinstance(rows, tuple | list) and all(map(check, rows))


def _fields(version: int) -> dict[str, tuple[Check, str]]:
    """For each key, a check of its value and what the check asks for."""
    counts = "seed", "rank", "world_size", "epoch", "batches", "errors", "turn"
    optional_counts = "dataset_length", "batch_size", "stream_workers", "checksum"
    saved = _optional(_row(_anything, _anything, *([] if version == 1 else [_count, _count])))
    checksum = [_optional(_count)] if version >= 3 else []
    return {
        **dict.fromkeys(counts, (_count, "a count")),
        **dict.fromkeys(optional_counts, (_optional(_count), "a count or None")),
        **dict.fromkeys(("drop_last", "finished"), (_flag, "True or False")),
        "sampler": (saved, "a row of states or None"),
        "history": (_optional(_rows(_row(_count, _count))), "pairs of counts or None"),
        "streams": (_rows(_row(_count, _count, _flag, saved, *checksum)), "a row for each worker"),
    }


def _check_form(state: object) -> None:
    if isinstance(state, Mapping) and state.keys() & {"_num_yielded", "_snapshot"}:
        raise ValueError(
            "this state was saved by torchdata's StatefulDataLoader, which shuffles and seeds in "
            "another way, so headrace cannot go on from it. Finish the epoch with torchdata, then "
            "leave the state out and call set_epoch with the next epoch."
        )
    if not isinstance(state, Mapping) or not _count(state.get("version")):
        raise ValueError(
            f"expected a dict from state_dict(), with a version, not {reprlib.repr(state)}"
        )
    if not 1 <= state["version"] <= VERSION:
        raise ValueError(
            f"the state has format version {state['version']}, and this release of headrace reads "
            f"up to version {VERSION}: upgrade headrace"
        )
    for name, (is_valid, expected) in _fields(state["version"]).items():
        if name not in state or not is_valid(state[name]):
            found = reprlib.repr(state[name]) if name in state else "missing"
            raise ValueError(f"the state is damaged: {name} should be {expected}, and is {found}")
