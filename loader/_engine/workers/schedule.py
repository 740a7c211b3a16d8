"""Chooses the worker that loads each batch."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from headrace._core.messages import Result, Task


@dataclass(slots=True, eq=False)
class Ticket:
    """A task in flight, from the sampler to `next()`, with what has become of it so far."""

    task: Task
    # The task source's state after this batch, which becomes the loader's state on delivery.
    place: Any = None
    worker: int = 0
    result: Result | None = None
    deaths: int = 0  # This many workers have died while they held the task.


@dataclass(slots=True)
class WorkerState:
    """The trainer's record of one worker."""

    # The tickets that the worker holds, oldest first.
    unanswered: deque[Ticket] = field(default_factory=deque)
    # How many it holds, or has answered without the trainer having taken them yet.
    undelivered: int = 0
    # Whether its copy of an iterable dataset has run out.
    ended: bool = False


class Schedule(Protocol):
    """A rule that gives each ticket to a worker."""

    # Whether a worker gets its next task only once its last result has been read.
    waits_for_results: bool
    # Whether a ticket stays with its worker, and passes to that worker's replacement.
    pins_tickets: bool

    def begin(self, turn: int) -> None:
        """Start an epoch. If workers take turns, worker number `turn` goes first."""

    def choose(self, ticket: Ticket, states: list[WorkerState]) -> int | None:
        """The number of the worker that gets the ticket, or None if it has to wait."""


class Rotation:
    """Workers take turns, as in torch.

    `window` is the number of batches in flight, and is given with `in_order=False`. A worker that
    already has its share of them is then passed over.
    """

    waits_for_results = False
    pins_tickets = True

    def __init__(self, window: int | None = None) -> None:
        self._window = window
        self._turn = 0

    def begin(self, turn: int) -> None:
        self._turn = turn

    def choose(self, ticket: Ticket, states: list[WorkerState]) -> int | None:
        for step in range(len(states)):
            worker = (self._turn + step) % len(states)
            if not states[worker].ended and self._has_room(states[worker], states):
                self._turn = worker + 1
                return worker
        # When every stream has ended, any worker can say so.
        return 0 if all(state.ended for state in states) else None

    def _has_room(self, state: WorkerState, states: list[WorkerState]) -> bool:
        if self._window is None:
            return True
        return state.undelivered * sum(not other.ended for other in states) < self._window


class FirstFree:
    """Chooses the least busy of the workers that hold fewer than `most` tickets.

    So no task waits behind a slow one while another worker is idle.
    """

    waits_for_results = True
    pins_tickets = False

    def __init__(self, most: int) -> None:
        self._most = most

    def begin(self, turn: int) -> None:
        pass

    def choose(self, ticket: Ticket, states: list[WorkerState]) -> int | None:
        # A task that may have killed a worker runs alone, so that another death proves it.
        most = 1 if ticket.deaths else self._most
        free = [
            (len(state.unanswered), worker)
            for worker, state in enumerate(states)
            if len(state.unanswered) < most and not any(held.deaths for held in state.unanswered)
        ]
        return min(free)[1] if free else None
