"""The CPU queue: sends tickets to workers, and hands them back in order."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence

from headrace._lifetime import TICK_SECONDS
from headrace._messages import Begin, Failure, Result
from headrace._workers.crew import Crew, Death
from headrace._workers.schedule import Desk, Schedule, Ticket

_FRESH_SECONDS = 0.002


class Pool:
    """At most `depth` tickets are at workers or waiting for their turn; the rest wait unsent.

    Whoever calls `take` reads the workers' answers, so by default no thread competes with the
    training loop for the GIL.
    """

    def __init__(
        self, crew: Crew, size: int, depth: int, in_order: bool, schedule: Schedule
    ) -> None:
        self.crew = crew
        self.depth = depth
        self.desks = [Desk() for _ in range(size)]
        self.deaths: dict[int, Death] = {}
        self.last_heard = 0.0
        self._in_order = in_order
        self._schedule = schedule
        self._changed = threading.Condition()
        self._begins: list[Begin] = []
        self._unsent: deque[Ticket] = deque()
        self._turns: deque[Ticket] = deque()
        self._sent = 0  # and not yet taken
        self.ready = 0  # answered and not yet taken
        self._last_collected = 0.0
        self.collects_in_background = False
        self._stopped = False

    def collect_until_stopped(self) -> None:
        """A thread's work, for a schedule that feeds a worker only once it has answered."""
        while not self._stopped:
            self._collect(TICK_SECONDS)

    def begin(self, begins: Sequence[Begin], turn: int) -> None:
        """Start an epoch. Every earlier ticket must have been taken."""
        with self._changed:
            self._begins = list(begins)
            self._schedule.begin(turn)
            for worker, begin in enumerate(begins):
                self.desks[worker].ended = begin.progress.ended
                self.crew.send(worker, begin)

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            self._unsent.append(ticket)
            if self._in_order:
                self._turns.append(ticket)
            self._dispatch()

    def refresh(self) -> None:
        """Read what has arrived while the caller was away, without waiting."""
        stale = time.monotonic() > self._last_collected + _FRESH_SECONDS
        if stale and not self.collects_in_background:
            self._collect(0)

    def take(self, timeout: float) -> Ticket | None:
        """The ticket whose turn it is. None after `timeout`, or sooner if another arrives."""
        if not (self.collects_in_background or self._has_turn()):
            self._collect(timeout)
        with self._changed:
            if self.collects_in_background:
                self._changed.wait_for(lambda: self._has_turn() or self._stopped, timeout)
            if self._stopped or not self._has_turn():
                return None
            ticket = self._turns.popleft()
            assert ticket.result is not None
            desk = self.desks[ticket.worker]
            desk.undelivered -= 1
            desk.ended |= ticket.result.ended
            self._sent -= 1
            self.ready -= 1
            self._dispatch()
            return ticket

    def awaited(self) -> dict[int, list[Ticket]]:
        """The tickets that each busy worker holds, oldest first."""
        with self._changed:
            return {
                n: list(desk.unanswered) for n, desk in enumerate(self.desks) if desk.unanswered
            }

    def replace(self, worker: int, given_up: dict[Ticket, Failure], pinned: bool) -> None:
        """Restart a dead worker, and send its tickets out again: to it, if they are `pinned`."""
        with self._changed:
            self.crew.start(worker)
            del self.deaths[worker]
            self.crew.send(worker, self._begins[worker])
            desk = self.desks[worker]
            tickets, desk.unanswered = desk.unanswered, deque()
            again = [ticket for ticket in tickets if ticket not in given_up]
            for ticket, failure in given_up.items():
                self._answer(ticket, Result(error=failure))
            desk.undelivered -= len(again)
            self._sent -= len(again)
            if pinned:
                for ticket in again:
                    self._send(ticket, worker)
            else:
                self._unsent.extendleft(reversed(again))
            self._dispatch()

    def stop(self) -> None:
        self._stopped = True
        self.crew.stop()
        with self._changed:
            self._changed.notify_all()

    def join(self, deadline: float) -> None:
        self.crew.join(deadline)
        self._turns.clear()
        self._unsent.clear()

    def _has_turn(self) -> bool:
        return bool(self._turns) and self._turns[0].result is not None

    def _dispatch(self) -> None:
        while self._unsent and self._sent < self.depth and not (self.deaths or self._stopped):
            worker = self._schedule.choose(self._unsent[0], self.desks)
            if worker is None:
                return
            self._send(self._unsent.popleft(), worker)

    def _send(self, ticket: Ticket, worker: int) -> None:
        ticket.worker = worker
        self._sent += 1
        self.desks[worker].undelivered += 1
        try:
            self.crew.send(worker, ticket.task)
        except pickle.PicklingError as error:
            self._answer(ticket, Result(error=Failure.of(error, "while sending indices")))
        else:
            self.desks[worker].unanswered.append(ticket)

    def _collect(self, timeout: float) -> None:
        arrived = self.crew.receive(timeout)
        self._last_collected = time.monotonic()
        if not arrived:
            return
        self.last_heard = self._last_collected
        with self._changed:
            for worker, answer in arrived:
                if isinstance(answer, Death):
                    self.deaths[worker] = answer
                    continue
                self._answer(self.desks[worker].unanswered.popleft(), answer)
                if answer.progress is not None:  # where a replacement would pick the stream up
                    self._begins[worker] = self._begins[worker]._replace(progress=answer.progress)
            self._dispatch()

    def _answer(self, ticket: Ticket, result: Result) -> None:
        ticket.result = result
        self.ready += 1
        if not self._in_order:
            self._turns.append(ticket)
        if self.collects_in_background:
            self._changed.notify_all()
