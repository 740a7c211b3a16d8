"""Feeds the engine from a run's position, and moves the position on as batches are delivered."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe

from headrace._config import Config
from headrace._core import keys
from headrace._core.datasets import enter_epoch, with_set_epoch
from headrace._core.messages import Begin, Progress, Startup, StreamQuirks, Task
from headrace._core.seeds import Key, derive, seeded
from headrace._core.sources import SavedState, keeps_state
from headrace._engine.auto import AutoCount
from headrace._engine.pitfalls import Pitfalls
from headrace._engine.workers.schedule import FirstFree, Rotation, Schedule, Ticket
from headrace._resume.positions import Position
from headrace._resume.ranks import recorded_ranks
from headrace._resume.run import Bookmark, Run
from headrace._resume.sampling import SamplerPass, is_stock, may_carry, source_of


def overlaps(config: Config) -> bool:
    """Whether one copy of a map-style dataset may be loading two batches at once."""
    has_threads = config.has_lanes or (config.threaded and config.num_workers > 1)
    return config.num_workers > 0 and has_threads and not config.streaming


class SavedPosition:
    """The task source of a `StatefulDataLoader`. It reads for the run's latest pass."""

    can_retry = True

    def __init__(self, run: Run, quirks: StreamQuirks | None, pitfalls: Pitfalls) -> None:
        self._pitfalls = pitfalls
        self._run = run
        self._quirks = quirks
        self._bookmark = run.reading

    @property
    def errors(self) -> int:
        return self._bookmark.position.errors

    @errors.setter
    def errors(self, count: int) -> None:
        self._bookmark.position = self._bookmark.position._replace(errors=count)

    def open(self, config: Config) -> Startup:
        self._config, run = config, self._run
        self._seed = run.seed_from(self._config.generator)
        rank, count = recorded_ranks(run, self._config.index_sampler)
        self._rank = 0 if run.shares_draws and not run.is_old else rank
        self._has_begun = False
        self._flaw = self._quirks.state_flaw(config.dataset) if self._quirks else None
        self._saves_dataset = keeps_state(config.dataset) and not overlaps(config)
        self._is_in_process = config.threaded or not config.num_workers
        seed = derive(keys.workers(self._seed, self._rank))
        return Startup(seed, None, rank, count, self._quirks and self._quirks.set_up_worker)

    def schedule(self) -> Schedule:
        """Each process has its own dataset, with any generator in it. So they take fixed turns."""
        count, config = self._config.num_workers, self._config
        is_scaled = isinstance(count, AutoCount) and not count.is_final
        if config.streaming or not (is_scaled or config.threaded):
            return Rotation()
        # With `item_concurrency`, a worker needs enough batches in hand to keep every lane busy.
        return FirstFree(
            1 + math.ceil((config.item_concurrency - 1) / (self._config.batch_size or 1))
        )

    def needs_new_workers(self) -> bool:
        run = self._run
        if run.has_told_dataset and run.dataset_epoch is None:
            return True
        # Only a new worker can go back to before its first state.
        start = run.reading.position
        workers = (start.workers or [Progress()]) if start.restored else run.before.position.workers
        return self._saves_dataset and not all(worker.saved for worker in workers)

    def take_up(self, bookmark: Bookmark) -> bool:
        """Go back to a pass that another has interrupted. Returns whether it must begin again."""
        run, dataset = self._run, self._config.dataset
        is_displaced = run.reading is not bookmark
        is_raced = self._config.threaded and bool(with_set_epoch(dataset))
        restarts = is_raced or (is_displaced and self._shares_its_place)
        is_moved = run.has_lost_epoch or run.reading.position.epoch != bookmark.position.epoch
        run.take_up(bookmark, restarts=restarts)
        if restarts:
            bookmark.position = bookmark.position._replace(restored=True)
        if is_moved and not run.has_told_dataset:
            enter_epoch(dataset, bookmark.position.epoch)
        return restarts

    def go_on(self) -> bool:
        """Read for the run's new pass without beginning again, if it starts where this stands."""
        run = self._run
        new, old = run.reading, run.before
        # A call of `set_epoch` on the sampler or the stream has moved it.
        is_moved = run.has_told_dataset or (new.name and new.name.holds_for_unread)
        if is_moved or old is not self._bookmark or new.position[:2] != old.position[:2]:
            return False
        new.position = old.position._replace(lap=new.position.lap, errors=new.position.errors)
        new.sampler_pass, old.sampler_pass = old.sampler_pass, None
        old.position, self._bookmark = old.position.detached(), new
        return True

    def begin(self) -> tuple[list[Begin], int]:
        config, run = self._config, self._run
        sampler = self._config.index_sampler
        self._pitfalls.begin(self._config)
        if run.seed_order:
            run.seed_order(run, sampler)
        self._note_sharing(sampler)
        bookmark = run.reading
        position = self._with_workers(bookmark.position)
        self._pulled = position.batches
        key = keys.epoch(self._seed, position.epoch, self._rank)
        first = Begin(key, seeded=True, is_old=run.is_old, worker_seed=derive(key))
        begins = [
            first._replace(key=each)
            for each in keys.of_workers(key, config.num_workers, config.streaming)
        ]
        self._pass: SamplerPass | None = None
        if config.streaming:
            self._slots = next(iter(sampler))
            begins = self._begin_streams(begins, position)
        else:
            begins = self._begin_indexed(begins, position, key)
            if position.history is None and may_carry(sampler):
                position = position._replace(history=())
            self._pass = self._open_sampler(sampler, position)
        bookmark.position, bookmark.sampler_pass = position, self._pass
        self._bookmark, self._has_begun = bookmark, True
        self._is_read_ahead = run.reads_ahead or bookmark.held is not None
        return begins, position.turn if config.streaming else position.batches % len(begins)

    def pull(self) -> Ticket | None:
        pulled = (self._slots, None) if self._pass is None else self._pass.pull()
        if pulled is None:
            return None
        self._pulled += 1
        return Ticket(Task(self._pulled - 1, pulled[0]), pulled[1])

    def advance(self, ticket: Ticket) -> None:
        position, result, place = self._bookmark.position, ticket.result, ticket.place
        assert result is not None
        if self._pitfalls.compares_workers:
            self._pitfalls.compare(ticket.worker, result)
        if workers := position.workers:
            earlier = workers[ticket.worker]
            progress = result.progress.after(earlier) if result.progress else earlier
            progress = progress._replace(ended=progress.ended or result.ended)
            workers = (*workers[: ticket.worker], progress, *workers[ticket.worker + 1 :])
        changes: dict[str, Any]
        if place is None:
            is_over = all(worker.ended for worker in workers)
            changes = {"finished": is_over, "turn": (ticket.worker + 1) % len(workers)}
        else:
            changes = {"finished": place.is_last, "indices": ticket.task.indices}
            if place.saved:
                changes |= {"sampler": place.saved, "history": None}
        if (lap := position.lap) and not (result.ended or result.is_blank):
            changes["lap"] = lap.advanced()
            if lap.owed:  # Its errors were those of an earlier epoch.
                changes["errors"] = 0
        batches = position.batches + (not result.ended)
        # This is one assignment, because a signal handler may ask for the state at any moment.
        self._bookmark.position = position._replace(
            batches=batches, workers=workers, restored=False, is_skipped=False, **changes
        )

    def undoer(self) -> Callable[[], None]:
        return partial(setattr, self._bookmark, "position", self._bookmark.position)

    def end(self) -> None:
        """A pass that gave nothing stays `restored`: it has loaded states, and has not run."""
        bookmark = self._bookmark
        bookmark.position = bookmark.position._replace(finished=True)
        if bookmark.position.lap is None:
            self._run.end(bookmark, is_read_ahead=self._is_read_ahead)

    def _note_sharing(self, sampler: Any) -> None:
        """Find out whether two passes move each other. If so, cut the earlier one's ties."""
        dataset, before = self._config.dataset, self._run.before
        # A framework splits a stream by a wrapper, which has the stream as its `dataset`.
        parts = dataset, *([getattr(dataset, "dataset", None)] if self._config.streaming else [])
        has_cursor = any(keeps_state(part) or isinstance(part, Iterator) for part in parts)
        # A sampler that may carry a generator cannot be read again.
        follows_epoch = not (is_stock(sampler) or may_carry(sampler))
        self._shares_its_place = (
            bool(self._config.batches_per_epoch)
            or (self._config.persistent_workers and self._config.num_workers > 0)
            or (self._is_in_process and has_cursor)
            or keeps_state(source_of(sampler))
            or (follows_epoch and not self._config.streaming)
        )
        if self._shares_its_place:
            before.position, before.sampler_pass = before.position.detached(), None

    def _with_workers(self, position: Position) -> Position:
        """Gives the position an entry for each worker whose progress is followed."""
        config, workers = self._config, position.workers
        count = max(1, config.num_workers) if config.streaming or self._saves_dataset else 0
        # A new worker process starts from the trainer's copy of the dataset, and carries nothing.
        carries = self._config.persistent_workers or self._is_in_process
        if len(workers) != count or not (carries or position.batches or position.finished):
            workers = (Progress(),) * count
        if self._flaw:  # States of version 1 may hold such a state, from inside a user's own class.
            workers = tuple(w._replace(saved=None) if _has_place(w) else w for w in workers)
        return position._replace(workers=workers)

    def _first_state(self, name: str, holder: object) -> SavedState | None:
        """Its state before it was first read in this process. None if that is where it stands."""
        states = self._run.first_states
        if name in states or not keeps_state(holder):
            return states.get(name)
        with suppress(Exception):  # Some have a state only once they are opened.
            states[name] = SavedState.take(holder, None, 0)
        states.setdefault(name, None)
        return None

    def _pick_up(self, position: Position) -> list[Progress]:
        """Where each worker starts."""
        if not self._is_in_process:
            return list(position.workers)
        # The program's own copy of the dataset is read, and stays where that leaves it.
        (start,), first = position.workers, self._first_state("dataset", self._config.dataset)
        if position.restored:
            return [start._replace(saved=start.saved or first)]
        return [start if self._config.threaded else Progress()]

    def _open_sampler(self, sampler: Any, position: Position) -> SamplerPass:
        source = source_of(sampler)
        first = None if is_stock(source) else self._first_state("sampler", source)
        if first and position.restored and position.sampler is None:
            source.load_state_dict(first.thaw()[0])
        if self._run.before.position.started:  # The sampler has been through its history.
            position = position._replace(history=None)
        save_every = self._run.save_every if self._config.num_workers else None
        return SamplerPass(sampler, self._seed, position, save_every)

    def _begin_indexed(self, begins: list[Begin], position: Position, key: Key) -> list[Begin]:
        config, run = self._config, self._run
        starts = self._pick_up(position) if position.workers else [None] * len(begins)
        epoch = run.dataset_epoch
        # In a new loader's first pass, the dataset keeps whatever epoch it was given before.
        is_first = not (position.epoch or position.batches or run.reading.name)
        is_ours = not (is_first or run.has_told_dataset) and bool(with_set_epoch(config.dataset))
        if is_ours:
            epoch = position.epoch
            with seeded(key):  # The sampler may depend on the trainer's copy of the dataset.
                enter_epoch(config.dataset, epoch)
        is_copy_stale = (is_ours or self._has_begun) and not self._is_in_process
        # After a whole pass nothing was read ahead, and loading would undo the program's changes.
        has_read_it = config.threaded or (self._has_begun and self._bookmark is run.before)
        goes_on = has_read_it and run.before.position.finished and not position.restored
        return [
            begin._replace(
                epoch=epoch, has_epoch=not is_copy_stale, progress=start, has_state=goes_on
            )
            for begin, start in zip(begins, starts, strict=True)
        ]

    def _begin_streams(self, begins: list[Begin], position: Position) -> list[Begin]:
        dataset = self._config.dataset
        if replayed := sum(w.samples for w in position.workers if not (w.ended or _has_place(w))):
            advice = "Give it state_dict and load_state_dict to go straight there."
            if self._saves_dataset:
                advice = self._flaw or "Its own state had not been taken in this epoch."
            warnings.warn(
                f"Resuming reads {replayed} samples of {type(dataset).__name__} again, "
                f"which may be slow. {advice}",
                RuntimeWarning,
                stacklevel=2,
            )
        is_pipe = isinstance(dataset, IterDataPipe)
        pipe_seed = derive(keys.pipe(self._seed, position.epoch)) if is_pipe else None
        # Nobody waits for a worker whose stream has ended, so it may get its message an epoch
        # late. It must not set an epoch then, which the dataset may keep in shared memory.
        return [
            begin._replace(
                pipe_seed=pipe_seed,
                epoch=None if start.ended else position.epoch,
                progress=start,
                save_every=self._run.save_every,
                quirks=self._quirks,
            )
            for begin, start in zip(begins, self._pick_up(position), strict=True)
        ]


def _has_place(progress: Progress) -> bool:
    """Whether it holds a state from the middle of a pass."""
    return not progress.ended and progress.saved is not None and progress.saved.batches > 0
