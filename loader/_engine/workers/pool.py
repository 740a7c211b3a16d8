"""Sends tasks to workers, and hands their results back in order. This is the CPU queue."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple, Protocol

from headrace._core.lifetime import TICK_SECONDS, Service
from headrace._core.mailbox import Mailbox
from headrace._core.messages import Begin, Failure, Result, Task
from headrace._core.stopwatch import WAITING, Stopwatch
from headrace._engine.workers.schedule import Schedule, Ticket, WorkerState


class Death(NamedTuple):
    """Says that a worker has died. It arrives after every result that the worker sent."""

    description: str
    advice: str = ""


class WorkerGroup(Service, Protocol):
    """Workers that are known by their numbers, from 0."""

    def start(self, worker: int) -> None:
        """Start a worker, or replace one that has died."""

    def retire(self, worker: int) -> None:
        """Tell a worker that holds no task to end, without waiting. No `Death` follows."""

    def worker_bytes(self) -> int:
        """The memory that one worker takes of its own."""

    def send(self, worker: int, message: Begin | Task) -> None:
        """Send without blocking. Raises `pickle.PicklingError` if the message cannot be pickled."""

    def receive(self, timeout: float) -> list[tuple[int, Result | Death]]:
        """Return what has arrived, each with its worker's number, or nothing after `timeout`.

        Only one thread may call this.
        """

    def stack(self, worker: int) -> str:
        """A traceback of what the worker is running now, for the warning about a stall."""


# `refresh` does nothing if results were read this recently.
_FRESH_SECONDS = 0.002


class Pool:
    """`submit` takes a ticket, which holds a task, and `take` returns it with its result.

    At most `depth` tickets have been sent to workers and not yet taken. The rest wait unsent.
    Whoever calls `take` also reads the workers' results, so by default no thread competes with
    the training loop for the GIL.
    """

    def __init__(
        self, workers: WorkerGroup, size: int, depth: int, in_order: bool, schedule: Schedule
    ) -> None:
        self.workers = workers
        self.depth = depth
        self.states = [WorkerState() for _ in range(size)]
        # Only this many workers get tickets. Any after them are about to retire.
        self.size = size
        self.deaths: dict[int, Death] = {}
        self.last_heard = 0.0  # This is when anything last arrived from a worker.
        self._in_order = in_order
        self._schedule = schedule
        # A `Condition` would do for both, but an interrupt can leave one locked for good.
        self._lock = threading.Lock()
        self._wake_ups: Mailbox[None] = Mailbox()
        # For each worker, the message that would start the epoch in a replacement.
        self._begins: list[Begin] = []
        self._unsent: deque[Ticket] = deque()
        # Tickets in the order of delivery: that of `submit` if `in_order`, or else of arrival.
        self._order: deque[Ticket] = deque()
        # Of the tickets that are yet to be taken, this many were sent, and this many answered.
        self._sent = self.ready = 0
        self._last_collected = 0.0
        self.collects_in_background = schedule.waits_for_results
        self.pins_tickets = schedule.pins_tickets
        self._stopped = False

    def start(self) -> None:
        for worker in range(len(self.states)):
            self.workers.start(worker)

    def collect_until_stopped(self, watch: Stopwatch) -> None:
        """Run this on a thread if the schedule gives a worker a task only once it has answered."""
        while not self._stopped:
            watch.enter(WAITING)
            self._collect(TICK_SECONDS)

    def begin(self, begins: Sequence[Begin], turn: int) -> None:
        """Start an epoch. Every earlier ticket must have been taken."""
        with self._lock:
            # Where workers come and go, they all get the same message.
            begins = list(islice(cycle(begins), len(self.states)))
            self._begins = [begin._replace(has_epoch=True, has_state=False) for begin in begins]
            self._schedule.begin(turn)
            for worker, begin in enumerate(begins):
                self.states[worker].ended = begin.ended
                self.workers.send(worker, begin)

    def resize(self, size: int, depth: int) -> None:
        """Start or retire workers, in a pool where any worker can take any ticket.

        A worker retires once its tickets have been taken, so call this until `states` has `size`.
        """
        with self._lock:
            self.size, self.depth = size, depth
            while (worker := len(self.states)) < size:
                self.states.append(WorkerState())
                self._begins.append(self._begins[0])
                self.workers.start(worker)
                self.workers.send(worker, self._begins[worker])
            while len(self.states) > size and not (self.states[-1].undelivered or self.deaths):
                del self.states[-1], self._begins[-1]
                self.workers.retire(len(self.states))
            self._dispatch()

    def submit(self, ticket: Ticket) -> None:
        with self._lock:
            self._unsent.append(ticket)
            if self._in_order:
                self._order.append(ticket)
            self._dispatch()

    def refresh(self) -> None:
        """Read what has arrived while the caller was away, without waiting."""
        stale = time.monotonic() > self._last_collected + _FRESH_SECONDS
        if stale and not self.collects_in_background:
            self._collect(0)

    def take(self, timeout: float) -> Ticket | None:
        """The next ticket to deliver, or None if `timeout` passes or another arrives first."""
        if not self._next_is_ready():
            self._wait(timeout)
        with self._lock:
            if self._stopped or not self._next_is_ready():
                return None
            ticket = self._order.popleft()
            assert ticket.result is not None
            state = self.states[ticket.worker]
            state.undelivered -= 1
            state.ended |= ticket.result.ended
            self._sent -= 1
            self.ready -= 1
            self._dispatch()
            return ticket

    def awaited(self) -> dict[int, list[Ticket]]:
        """The tickets that each busy worker holds, oldest first."""
        with self._lock:
            return {
                n: list(state.unanswered) for n, state in enumerate(self.states) if state.unanswered
            }

    def replace(self, worker: int, given_up: dict[Ticket, Failure]) -> None:
        """Start a worker in place of a dead one, and send its tickets out again.

        Those in `given_up` get that error instead. If tickets are pinned, the others go to the
        new worker, as only it can go on with the dead one's copy of the dataset.
        """
        with self._lock:
            self.workers.start(worker)
            del self.deaths[worker]
            self.workers.send(worker, self._begins[worker])
            state = self.states[worker]
            tickets, state.unanswered = state.unanswered, deque()
            again = [ticket for ticket in tickets if ticket not in given_up]
            for ticket, failure in given_up.items():
                self._answer(ticket, Result(error=failure))
            state.undelivered -= len(again)
            self._sent -= len(again)
            if self.pins_tickets:
                for ticket in again:
                    self._send(ticket, worker)
            else:
                self._unsent.extendleft(reversed(again))
            self._dispatch()

    def stop(self) -> None:
        self._stopped = True
        self.workers.stop()
        self._wake_ups.put(None)

    def join(self, deadline: float) -> None:
        self.workers.join(deadline)
        self._order.clear()
        self._unsent.clear()

    def _next_is_ready(self) -> bool:
        return bool(self._order) and self._order[0].result is not None

    def _wait(self, timeout: float) -> None:
        if self.collects_in_background:
            self._wake_ups.take(timeout)
        else:
            self._collect(timeout)

    def _dispatch(self) -> None:
        """Send the waiting tickets for which there is room. The caller holds the lock."""
        while self._unsent and self._sent < self.depth and not (self.deaths or self._stopped):
            worker = self._schedule.choose(self._unsent[0], self.states[: self.size])
            if worker is None:
                return
            self._send(self._unsent.popleft(), worker)

    def _send(self, ticket: Ticket, worker: int) -> None:
        ticket.worker = worker
        self._sent += 1
        self.states[worker].undelivered += 1
        try:
            self.workers.send(worker, ticket.task)
        except pickle.PicklingError as error:
            self._answer(ticket, Result(error=Failure.of(error, "while sending indices")))
        else:
            self.states[worker].unanswered.append(ticket)

    def _collect(self, timeout: float) -> None:
        arrived = self.workers.receive(timeout)
        self._last_collected = time.monotonic()
        if not arrived:
            return
        self.last_heard = self._last_collected
        with self._lock:
            for worker, answer in arrived:
                if isinstance(answer, Death):
                    if worker < len(self.states):  # It may have died just before it was retired.
                        self.deaths[worker] = answer
                    continue
                self._answer(self.states[worker].unanswered.popleft(), answer)
                if answer.progress and (earlier := self._begins[worker].progress):
                    # A replacement would pick the dataset up here.
                    progress = answer.progress.after(earlier)
                    self._begins[worker] = self._begins[worker]._replace(progress=progress)
            self._dispatch()

    def _answer(self, ticket: Ticket, result: Result) -> None:
        ticket.result = result
        self.ready += 1
        if not self._in_order:
            self._order.append(ticket)
        if self.collects_in_background and not self._wake_ups:
            self._wake_ups.put(None)
