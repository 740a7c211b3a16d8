"""Which worker gets the next batch."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from headrace._messages import Result, Task


@dataclass(slots=True, eq=False)
class Ticket:
    """The trainer's record of one batch, from the sampler to `next()`."""

    task: Task
    # Where the sampler stood after this batch. State travels with the batch that it describes.
    mark: Any = None
    worker: int = 0
    result: Result | None = None
    deaths: int = 0


@dataclass(slots=True)
class Desk:
    """The trainer's record of one worker."""

    unanswered: deque[Ticket] = field(default_factory=deque)
    undelivered: int = 0
    ended: bool = False  # its stream has run out


class Schedule(Protocol):
    def begin(self, turn: int) -> None: ...

    def choose(self, ticket: Ticket, desks: list[Desk]) -> int | None:
        """None if no worker should have the ticket yet."""


class Rotation:
    """Torch's order. With a `window`, workers that hold their share of it are passed over."""

    def __init__(self, window: int | None = None) -> None:
        self._window = window
        self._turn = 0

    def begin(self, turn: int) -> None:
        self._turn = turn

    def choose(self, ticket: Ticket, desks: list[Desk]) -> int | None:
        for step in range(len(desks)):
            worker = (self._turn + step) % len(desks)
            if not desks[worker].ended and self._has_room(desks[worker], desks):
                self._turn = worker + 1
                return worker
        # When every stream has ended, any worker can say so.
        return 0 if all(desk.ended for desk in desks) else None

    def _has_room(self, desk: Desk, desks: list[Desk]) -> bool:
        if self._window is None:
            return True
        return desk.undelivered * sum(not other.ended for other in desks) < self._window


class FirstFree:
    """Any worker that holds fewer than `most` tickets, so that none waits behind a slow one."""

    def __init__(self, most: int) -> None:
        self._most = most

    def begin(self, turn: int) -> None:
        pass

    def choose(self, ticket: Ticket, desks: list[Desk]) -> int | None:
        # A suspect in a worker's death runs alone, so that the next death has one cause.
        most = 1 if ticket.deaths else self._most
        free = [
            (len(desk.unanswered), worker)
            for worker, desk in enumerate(desks)
            if len(desk.unanswered) < most and not any(held.deaths for held in desk.unanswered)
        ]
        return min(free)[1] if free else None
