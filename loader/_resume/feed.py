"""Feeds the engine from a position, and moves the position on as batches are delivered."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe

from headrace import _torch
from headrace._fetch.hugging_face import has_shuffle_buffer
from headrace._fetch.recipe import Recipe
from headrace._messages import Begin, Progress, Task
from headrace._resume.epochs import Run
from headrace._resume.listening import unheard
from headrace._resume.sampling import Pass, may_carry
from headrace._seeds import derive, generators_kept, seed_generators
from headrace._workers.schedule import Ticket


class PositionFeed:
    positional = True

    def __init__(self, run: Run) -> None:
        self._run = run
        self._position = run.position

    @property
    def errors(self) -> int:
        return self._position.errors

    @errors.setter
    def errors(self, count: int) -> None:
        self._position.errors = count

    def open(self, loader: DataLoader[Any], recipe: Recipe) -> tuple[int, int | None]:
        self._recipe = recipe
        return derive((self._run.seed, recipe.rank, "workers")), None

    def begin(self, loader: DataLoader[Any]) -> tuple[list[Begin], int]:
        position = self._position = self._run.upcoming(loader)
        self._pulled = position.batches
        self._key = self._run.seed, position.epoch, self._recipe.rank
        keys = self._recipe.worker_keys(self._key)
        sampler = _torch.index_sampler(loader)
        if self._recipe.streaming:
            self._pass, self._slots = None, next(iter(sampler))
            begins = self._begin_streams(loader, keys)
        else:
            if position.history is None and may_carry(sampler):
                position.history = ()
            with unheard(loader):
                self._pass = Pass(sampler, self._run.seed, position)
            begins = [Begin(position.epoch, key) for key in keys]
        self._run.start(position, loader)
        return begins, position.turn

    def pull(self) -> Ticket | None:
        pulled = (self._slots, None) if self._pass is None else self._pass.pull()
        if pulled is None:
            return None
        self._pulled += 1
        return Ticket(Task(self._pulled - 1, pulled[0]), pulled[1])

    def advance(self, ticket: Ticket) -> None:
        position, result = self._position, ticket.result
        assert result is not None
        self._run.has_delivered = True
        position.batches += not result.ended
        if self._pass is not None:
            position.sampler, position.finished = ticket.mark
            position.latest = ticket.task.indices
            if position.sampler is not None:
                position.history = None
            return
        progress = result.progress or position.streams[ticket.worker]
        position.streams[ticket.worker] = progress._replace(ended=progress.ended or result.ended)
        position.turn = (ticket.worker + 1) % len(position.streams)
        position.finished = all(stream.ended for stream in position.streams)

    def end(self) -> None:
        self._position.finished = True

    @contextmanager
    def collating(self) -> Iterator[None]:
        with generators_kept():
            seed_generators((*self._key, "collate", self._position.batches))
            yield

    def _begin_streams(self, loader: DataLoader[Any], keys: list[Any]) -> list[Begin]:
        position, recipe = self._position, self._recipe
        # A new worker process starts from the trainer's copy of the dataset, and carries nothing.
        carries = loader.persistent_workers or recipe.threaded or not recipe.num_workers
        midway = position.batches or position.finished
        if len(position.streams) != len(keys) or not (carries or midway):
            position.streams = [Progress() for _ in keys]
        advice = "Give it state_dict and load_state_dict to go straight there."
        if has_shuffle_buffer(loader.dataset):
            advice = "Its own state leaves out its shuffle buffer, and would lose samples."
        replayed = sum(s.samples for s in position.streams if s.snapshot is None and not s.ended)
        if replayed:
            warnings.warn(
                f"Resuming reads {replayed} samples of {type(loader.dataset).__name__} again, "
                f"which may be slow, and is exact only if they come in the same order. {advice}",
                RuntimeWarning,
                stacklevel=2,
            )
        is_pipe = isinstance(loader.dataset, IterDataPipe)
        pipe_seed = derive((self._run.seed, position.epoch, "pipe")) if is_pipe else None
        return [
            Begin(position.epoch, key, pipe_seed, progress)
            for key, progress in zip(keys, position.streams, strict=True)
        ]
