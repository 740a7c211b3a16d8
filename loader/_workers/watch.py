"""Looks after the pool while the trainer waits: deaths, the timeout and stalls."""

import time
import warnings

from headrace._fetch.recipe import Recipe
from headrace._messages import Failure, show
from headrace._workers.crew import Death
from headrace._workers.pool import Pool
from headrace._workers.schedule import Ticket

STALL_SECONDS = 60.0
_MOST_DEATHS = 3


class TimedOut(RuntimeError):
    """Unlike any other error in the engine, this one leaves it usable."""


class Watch:
    """Runs on the trainer's thread: a fork from any other could copy a lock that is held."""

    def __init__(self, pool: Pool, recipe: Recipe, timeout: float) -> None:
        self._pool = pool
        self._recipe = recipe
        self._timeout = timeout
        self._warned_since = 0.0

    def replace_dead(self) -> int:
        """Where randomness follows position, a new worker makes the same batches."""
        if not (self._pool.deaths and self._recipe.positional):
            return 0
        deaths = dict(self._pool.deaths)
        for worker, death in deaths.items():
            self._replace(worker, death)
        return len(deaths)

    def check(self, waiting_since: float) -> None:
        """Call when the next batch is not there."""
        if self._pool.deaths and not self._recipe.positional:
            worker, death = next(iter(self._pool.deaths.items()))
            raise RuntimeError(self._obituary(worker, death))
        since = max(waiting_since, self._pool.last_heard)
        silence = time.monotonic() - since
        if 0 < self._timeout < silence:
            raise TimedOut(f"DataLoader timed out after {self._timeout} seconds. {self._awaited()}")
        if silence > STALL_SECONDS and since != self._warned_since:
            self._warned_since = since
            stacks = (
                f"Worker {worker} is at:\n{self._pool.crew.stack(worker)}"
                for worker in self._pool.awaited()
            )
            headline = f"No batch has arrived for {silence:.0f} seconds. {self._awaited()}"
            warnings.warn("\n".join([headline, *stacks]), RuntimeWarning, stacklevel=2)

    def _replace(self, worker: int, death: Death) -> None:
        obituary = self._obituary(worker, death)
        streaming = self._recipe.streaming
        held = self._pool.awaited().get(worker, [])
        given_up = {}
        for ticket in held[:1] if streaming else held:
            ticket.deaths += 1
            if ticket.deaths >= _MOST_DEATHS:
                text = f"Loading {self._name([ticket])} killed a worker {ticket.deaths} times."
                if streaming:  # there is no way past the batch
                    raise RuntimeError(f"{text} {obituary}")
                given_up[ticket] = Failure(RuntimeError, f"{text} {obituary}")
        self._pool.replace(worker, given_up, pinned=streaming)
        warnings.warn(f"{obituary} A new worker takes its place.", RuntimeWarning, stacklevel=2)

    def _obituary(self, worker: int, death: Death) -> str:
        held = self._name(self._pool.awaited().get(worker, []))
        return (
            f"{death.description}. It was worker {worker}, and held {held}. {death.advice}".strip()
        )

    def _awaited(self) -> str:
        awaited = self._pool.awaited()
        if not awaited:
            return "The workers are idle: the decode and transfer stage is awaited."
        each = (f"{self._name(held[:1])} from worker {worker}" for worker, held in awaited.items())
        return f"Waiting for {'; '.join(each)}."

    def _name(self, tickets: list[Ticket]) -> str:
        if not tickets:
            return "no samples"
        if self._recipe.streaming:
            return "the next samples of its stream"
        return "samples " + ", ".join(show(ticket.task.indices) for ticket in tickets)
