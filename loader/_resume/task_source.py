"""Feeds the engine from a position, and moves the position on as batches are delivered."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.dataloader import DataLoader

from headrace._core import keys, torch_private
from headrace._core.messages import Begin, Progress, Startup, StreamQuirks, Task
from headrace._core.seeds import Key, derive, rank_and_world, seeded
from headrace._core.snapshots import SavedState, keeps_state
from headrace._fetch.config import WorkerConfig
from headrace._fetch.datasets import enter_epoch, is_async, with_set_epoch
from headrace._pipeline.pitfalls import Pitfalls
from headrace._pipeline.plan import LoaderPlan
from headrace._resume.positions import Position
from headrace._resume.sampling import SamplerPass, is_stock, may_carry, source_of
from headrace._resume.tracker import PositionTracker
from headrace._workers.schedule import FirstFree, Rotation, Schedule, Ticket


def pins_batches(config: WorkerConfig) -> bool:
    """Whether it matters which worker makes a batch, since each has a dataset of its own making."""
    has_own_copy = keeps_state(config.dataset) or config.worker_init_fn is not None
    return config.streaming or (has_own_copy and not _overlaps(config))


def _overlaps(config: WorkerConfig) -> bool:
    """Whether one copy of a map-style dataset may be loading two batches at once."""
    has_lanes = config.concurrency > 1 or is_async(config.dataset)
    return config.num_workers > 0 and (has_lanes or (config.threaded and config.num_workers > 1))


def _has_place(progress: Progress) -> bool:
    """Whether it holds a state from the middle of a pass."""
    return not progress.ended and progress.saved is not None and progress.saved.batches > 0


class SavedPosition:
    """The task source of a `StatefulDataLoader`."""

    can_retry = True

    def __init__(
        self, tracker: PositionTracker, quirks: StreamQuirks | None, pitfalls: Pitfalls
    ) -> None:
        self._pitfalls = pitfalls
        self._tracker = tracker
        self._quirks = quirks
        self._bookmark = tracker.bookmark

    @property
    def errors(self) -> int:
        return self._bookmark.position.errors

    @errors.setter
    def errors(self, count: int) -> None:
        self._bookmark.position = self._bookmark.position._replace(errors=count)

    def open(self, loader: DataLoader[Any], config: WorkerConfig) -> Startup:
        self._config = config
        self._seed = self._tracker.seed_from(loader.generator)
        self._rank, world_size = rank_and_world()
        self._has_begun = False
        self._flaw = self._quirks.state_flaw(config.dataset) if self._quirks else None
        self._saves_dataset = keeps_state(config.dataset)
        if self._saves_dataset and not config.streaming and _overlaps(config):
            self._saves_dataset = False
            warnings.warn(
                f"The state of {type(config.dataset).__name__} is not saved, since it loads "
                "several batches at once. To resume it, use worker processes without "
                "item_concurrency.",
                RuntimeWarning,
                stacklevel=2,
            )
        seed = derive(keys.workers(self._seed, self._rank))
        setup = self._quirks.set_up_worker if self._quirks else None
        return Startup(seed, None, self._rank, world_size, setup)

    def schedule(self, loader: DataLoader[Any], plan: LoaderPlan) -> Schedule:
        if pins_batches(plan.config):
            return Rotation()
        # With `item_concurrency`, a worker needs enough batches in hand to keep every lane busy.
        return FirstFree(1 + math.ceil((plan.config.concurrency - 1) / (loader.batch_size or 1)))

    def needs_new_workers(self) -> bool:
        """Whether a worker's dataset is out of date, in a way that no message can put right."""
        tracker = self._tracker
        if tracker.has_told_dataset and tracker.dataset_epoch is None:
            return True
        return self._saves_dataset and not all(worker.saved for worker in tracker.position.workers)

    def is_renamed(self) -> bool:
        """Whether the sampler has been given another epoch since this pass began."""
        tracker, position = self._tracker, self._bookmark.position
        if tracker.bookmark is not self._bookmark or not tracker.renames_unread:
            return False
        if tracker.named_epoch == position.epoch:
            tracker.named_epoch = None
        return tracker.named_epoch is not None

    def begin(self, loader: DataLoader[Any]) -> tuple[list[Begin], int]:
        config, tracker = self._config, self._tracker
        sampler = torch_private.index_sampler(loader)
        self._pitfalls.begin(loader)
        if tracker.given_seed is not None:
            self._pitfalls.check_ranks(loader)
        position = self._with_workers(loader, tracker.upcoming())
        self._pulled = position.batches
        key = keys.epoch(self._seed, position.epoch, self._rank)
        first = Begin(
            key, seeded=True, seeds_samples=tracker.seeds_samples, worker_seed=derive(key)
        )
        begins = [first._replace(key=each) for each in config.worker_keys(key)]
        self._pass: SamplerPass | None = None
        if config.streaming:
            self._slots = next(iter(sampler))
            begins = self._begin_streams(begins, position)
        else:
            begins = self._begin_indexed(begins, position, key)
            if position.history is None and may_carry(sampler):
                position = position._replace(history=())
            self._rewind_sampler(source_of(sampler), position)
            save_every = tracker.save_every if config.num_workers else None
            self._pass = SamplerPass(sampler, self._seed, position, save_every)
        self._bookmark = tracker.start(position, self._pass)
        self._has_begun = True
        # A pass with nothing left loads the dataset's state, but does not run the dataset.
        tracker.goes_back = position.finished
        return begins, position.turn if config.streaming else position.batches % len(begins)

    def pull(self) -> Ticket | None:
        pulled = (self._slots, None) if self._pass is None else self._pass.pull()
        if pulled is None:
            return None
        self._pulled += 1
        return Ticket(Task(self._pulled - 1, pulled[0]), pulled[1])

    def advance(self, ticket: Ticket) -> None:
        position, result, mark = self._bookmark.position, ticket.result, ticket.mark
        assert result is not None
        if self._pitfalls.compares_workers:
            self._pitfalls.compare(ticket.worker, result)
        if workers := position.workers:
            earlier = workers[ticket.worker]
            progress = result.progress.after(earlier) if result.progress else earlier
            progress = progress._replace(ended=progress.ended or result.ended)
            workers = (*workers[: ticket.worker], progress, *workers[ticket.worker + 1 :])
        changes: dict[str, Any]
        if mark is None:
            is_over = all(worker.ended for worker in workers)
            changes = {"finished": is_over, "turn": (ticket.worker + 1) % len(workers)}
        else:
            changes = {"finished": mark.is_last, "indices": ticket.task.indices}
            if mark.saved:
                changes |= {"sampler": mark.saved, "history": None}
        # This is one assignment, because a signal handler may ask for the state at any moment.
        self._bookmark.position = position._replace(
            batches=position.batches + (not result.ended),
            workers=workers,
            started=True,
            restored=False,
            **changes,
        )

    def bookmark(self) -> Callable[[], None]:
        return partial(setattr, self._bookmark, "position", self._bookmark.position)

    def end(self) -> None:
        position = self._bookmark.position
        self._bookmark.position = position._replace(finished=True, started=True, restored=False)

    def _with_workers(self, loader: DataLoader[Any], position: Position) -> Position:
        """Gives the position an entry for each worker whose progress is followed."""
        config, workers = self._config, position.workers
        count = max(1, config.num_workers) if config.streaming or self._saves_dataset else 0
        # A new worker process starts from the trainer's copy of the dataset, and carries nothing.
        carries = loader.persistent_workers or config.threaded or not config.num_workers
        if len(workers) != count or not (carries or position.batches or position.finished):
            workers = (Progress(),) * count
        if self._flaw:  # Release 0.1.0 saved such a state from inside the user's own class.
            workers = tuple(w._replace(saved=None) if _has_place(w) else w for w in workers)
        return position._replace(workers=workers)

    def _pick_up(self, position: Position) -> list[Progress]:
        """Where each worker starts."""
        config, tracker = self._config, self._tracker
        if config.num_workers and not config.threaded:
            return list(position.workers)
        # The program's own copy of the dataset is read, and stays where that leaves it.
        (start,), has_state = position.workers, keeps_state(config.dataset)
        first = tracker.first_state if has_state else None
        if has_state and not tracker.has_read_dataset:
            with suppress(Exception):  # Some streams have a state only once they are opened.
                tracker.first_state = SavedState.take(config.dataset, None, 0)
            tracker.has_read_dataset = True
        if tracker.goes_back or position.restored:
            return [start._replace(saved=start.saved or first)]
        return [start if config.threaded else Progress()]

    def _rewind_sampler(self, sampler: Any, position: Position) -> None:
        """A loaded position that holds no state of the sampler counts from the sampler's first."""
        tracker = self._tracker
        if is_stock(sampler) or not keeps_state(sampler):
            return
        goes_back = position.sampler is None and (tracker.goes_back or tracker.position.restored)
        if not tracker.has_read_sampler:
            with suppress(Exception):  # Some samplers have a state only once they are opened.
                tracker.first_sampler_state = SavedState.take(sampler, None, 0)
            tracker.has_read_sampler = True
        elif goes_back and tracker.first_sampler_state:
            sampler.load_state_dict(tracker.first_sampler_state.thaw()[0])

    def _begin_indexed(self, begins: list[Begin], position: Position, key: Key) -> list[Begin]:
        config, tracker = self._config, self._tracker
        starts = self._pick_up(position) if position.workers else [None] * len(begins)
        epoch = tracker.dataset_epoch
        # In a new loader's first pass, the dataset keeps whatever epoch it was given before.
        is_free = not (tracker.is_new or tracker.has_told_dataset)
        is_ours = is_free and bool(with_set_epoch(config.dataset))
        if is_ours:
            epoch = position.epoch
            with seeded(key):  # The sampler may depend on the trainer's copy of the dataset.
                enter_epoch(config.dataset, epoch, None)
        is_copy_stale = (is_ours or self._has_begun) and config.num_workers and not config.threaded
        # After a whole pass nothing was read ahead, and loading would undo the program's changes.
        is_whole = tracker.position.finished and not (tracker.goes_back or position.restored)
        goes_on = is_whole and (self._has_begun or config.threaded)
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
                f"which may be slow, and is exact only if they come in the same order. {advice}",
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
                save_every=self._tracker.save_every,
                quirks=self._quirks,
            )
            for begin, start in zip(begins, self._pick_up(position), strict=True)
        ]
