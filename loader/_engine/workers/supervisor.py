"""Deals with dead workers, the `timeout` option and stalls, while the trainer waits for a batch."""

import time
import warnings

from headrace._core.messages import Failure, show
from headrace._engine.workers.pool import Death, Pool
from headrace._engine.workers.schedule import Ticket

# After this long without a result, a warning shows what the workers are running.
STALL_SECONDS = 60.0
# A task fails once this many workers have died while they held it.
_MOST_DEATHS = 3


class TimedOut(RuntimeError):
    """The loader's `timeout` has passed. The iterator can still be used, as in torch."""


class Supervisor:
    """Watches a pool. With `can_retry`, a dead worker is replaced. Otherwise it is an error.

    It runs on the thread that calls `next()`, since a fork from any other thread could copy a lock
    that the training loop holds.
    """

    def __init__(self, pool: Pool, streaming: bool, timeout: float, can_retry: bool) -> None:
        self._pool = pool
        self._streaming = streaming
        self._timeout = timeout
        self._can_retry = can_retry
        self._warned_since = 0.0

    def replace_dead(self) -> int:
        """Start a new worker for each that has died, if tasks can be retried. Returns how many."""
        if not (self._pool.deaths and self._can_retry):
            return 0
        deaths = dict(self._pool.deaths)
        for worker, death in deaths.items():
            self._replace(worker, death)
        return len(deaths)

    def check(self, waiting_since: float) -> None:
        """Raise or warn if the next batch, which has not arrived yet, is overdue or lost."""
        if self._pool.deaths and not self._can_retry:
            worker, death = next(iter(self._pool.deaths.items()))
            raise RuntimeError(self._describe_death(worker, death))
        since = max(waiting_since, self._pool.last_heard)
        silence = time.monotonic() - since
        if 0 < self._timeout < silence:
            raise TimedOut(
                f"DataLoader timed out after {self._timeout} seconds. {self._describe_wait()}"
            )
        if silence > STALL_SECONDS and since != self._warned_since:
            self._warned_since = since
            stacks = (
                f"Worker {worker} is at:\n{self._pool.workers.stack(worker)}"
                for worker in self._pool.awaited()
            )
            headline = f"No batch has arrived for {silence:.0f} seconds. {self._describe_wait()}"
            warnings.warn("\n".join([headline, *stacks]), RuntimeWarning, stacklevel=2)

    def _replace(self, worker: int, death: Death) -> None:
        cause = self._describe_death(worker, death)
        held = self._pool.awaited().get(worker, [])
        given_up = {}
        # A worker may load several batches at once, but its replacement does not.
        was_alone = self._pool.pins_tickets and any(ticket.deaths for ticket in held)
        for ticket in held[:1] if was_alone else held:
            ticket.deaths += 1
            if ticket.deaths >= _MOST_DEATHS:
                samples = self._describe_samples([ticket])
                text = f"Loading {samples} killed a worker {ticket.deaths} times."
                if self._streaming:  # A stream cannot skip the batch.
                    raise RuntimeError(f"{text} {cause}")
                given_up[ticket] = Failure(RuntimeError, f"{text} {cause}")
        self._pool.replace(worker, given_up)
        warnings.warn(f"{cause} A new worker takes its place.", RuntimeWarning, stacklevel=2)

    def _describe_death(self, worker: int, death: Death) -> str:
        held = self._describe_samples(self._pool.awaited().get(worker, []))
        return (
            f"{death.description}. It was worker {worker}, and held {held}. {death.advice}".strip()
        )

    def _describe_wait(self) -> str:
        awaited = self._pool.awaited()
        if not awaited:
            return "The workers are idle: the decode and transfer stage is awaited."
        each = (
            f"{self._describe_samples(held[:1])} from worker {worker}"
            for worker, held in awaited.items()
        )
        return f"Waiting for {'; '.join(each)}."

    def _describe_samples(self, tickets: list[Ticket]) -> str:
        if not tickets:
            return "no samples"
        if self._streaming:
            return "the next samples of its stream"
        return "samples " + ", ".join(show(ticket.task.indices) for ticket in tickets)
