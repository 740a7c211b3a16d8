"""Books each moment of a thread's time to one activity, so that the figures of `stats()` add up."""

import threading
from collections.abc import Callable, Sequence
from time import perf_counter, thread_time
from typing import TypeVar

from headrace._core.machine import queued_seconds

T = TypeVar("T")

ACTIVITIES = (
    "startup",
    "sampler",
    "fetch",
    "transform",
    "collate",
    "decode",
    "snapshot",
    "transport",
    "transfer",
    "other",
    "waiting",
    "consumer",
)
(
    STARTUP,
    SAMPLER,
    FETCH,
    TRANSFORM,
    COLLATE,
    DECODE,
    SNAPSHOT,
    TRANSPORT,
    TRANSFER,
    OTHER,
    WAITING,
    CONSUMER,
) = range(len(ACTIVITIES))

# Times travel with every batch, so they are one flat list of seconds: an activity's wall time at
# its number, its CPU time at `CPU` plus that, and the thread's wait for a core at `QUEUED`.
Times = list[float]
CPU = len(ACTIVITIES)
QUEUED = 2 * CPU

# Reading the CPU clock is a system call. A stretch as brief as this is taken to have computed.
_BRIEF_SECONDS = 50e-6
_QUEUE_LOOK_SECONDS = 0.02


def no_times() -> Times:
    return [0] * (QUEUED + 1)


class _Calls(threading.local):
    """For each activity, the wall and CPU time of this thread's `call_as`, until it is booked."""

    def __init__(self) -> None:
        self.spent: dict[int, tuple[float, float]] = {}


_calls = _Calls()


class Stopwatch:
    """One thread's clock. It is always in some activity, whose time it adds to `times`."""

    def __init__(self, times: Times | None = None) -> None:
        self.times = no_times() if times is None else times
        self.restart(OTHER)

    def restart(self, activity: int) -> None:
        """Enter `activity`, and drop the time since the last call. Another thread may take over."""
        self._activity, self._queued = activity, queued_seconds()
        self._wall = self._queue_seen = perf_counter()
        self._cpu = thread_time()

    def enter(self, activity: int) -> float:
        """Leave the current activity for another. Returns the seconds since the last call."""
        now, left, times = perf_counter(), self._activity, self.times
        cpu = seconds = now - self._wall
        self._activity, self._wall = activity, now
        if seconds < _BRIEF_SECONDS:
            self._cpu += seconds
        else:
            before, self._cpu = self._cpu, thread_time()
            if (used := self._cpu - before) < seconds:
                cpu = used if used > 0 else 0.0
        times[left] += seconds
        times[CPU + left] += cpu
        while _calls.spent:
            target, spent = _calls.spent.popitem()
            self.move(left, target, *spent)
        return seconds

    def move(self, source: int, target: int, seconds: float, cpu: float = 0.0) -> None:
        """Book part of one activity's time to another, such as a transform inside a fetch."""
        times = self.times
        for offset, amount in ((0, seconds), (CPU, cpu)):
            amount = min(amount, times[offset + source])
            times[offset + source] -= amount
            times[offset + target] += amount

    def explain_waiting(self, helper: Sequence[float]) -> None:
        """Book the time spent waiting for a helper thread to what the helper was doing."""
        for activity in (STARTUP, FETCH, SNAPSHOT):
            self.move(WAITING, activity, helper[activity])
            self.times[CPU + activity] += helper[CPU + activity]

    def count_queueing(self) -> None:
        """Now and then, add the wait for a core. That reads a file, and so lets go of the GIL."""
        if self._wall - self._queue_seen > _QUEUE_LOOK_SECONDS:
            before, self._queued, self._queue_seen = self._queued, queued_seconds(), self._wall
            self.times[QUEUED] += max(0.0, self._queued - before)

    def take(self) -> Times:
        """The times since the last `take`."""
        times, self.times = self.times, no_times()
        return times


def call_as(activity: int, function: Callable[..., T], *arguments: object) -> T:
    """Call `function`, and have this thread's stopwatch book it to `activity`."""
    began, cpu_began = perf_counter(), thread_time()
    result = function(*arguments)
    seconds, cpu = _calls.spent.get(activity, (0.0, 0.0))
    _calls.spent[activity] = seconds + perf_counter() - began, cpu + thread_time() - cpu_began
    return result
