"""Books every moment of a thread's time to one stage, so that the figures of `stats()` add up."""

import threading
from collections.abc import Callable, Sequence
from time import perf_counter, thread_time
from typing import TypeVar

from headrace._core.machine import queued_seconds

T = TypeVar("T")

STAGES = (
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
) = range(len(STAGES))

# Times travel with every batch, so they are one flat list of seconds: the wall time of each stage
# at `stage`, its CPU time at `CPU + stage`, and the thread's wait for a core at `QUEUED`.
Times = list[float]
CPU = len(STAGES)
QUEUED = 2 * CPU

# Reading the CPU clock is a system call. A stretch as brief as this is taken to have computed.
_BRIEF_SECONDS = 50e-6
_QUEUE_LOOK_SECONDS = 0.02


def no_times() -> Times:
    return [0] * (QUEUED + 1)


class _Calls(threading.local):
    """For each stage, the wall and CPU time of this thread's `call_as`, until it is booked."""

    def __init__(self) -> None:
        self.spent: dict[int, tuple[float, float]] = {}


_calls = _Calls()


class Stopwatch:
    """One thread's clock. It is always in some stage, and adds that stage's time to `times`."""

    def __init__(self, times: Times | None = None) -> None:
        self.times = no_times() if times is None else times
        self.restart(OTHER)

    def restart(self, stage: int) -> None:
        """Enter `stage`, and drop the time since the last call. Another thread may take over."""
        self._stage, self._queued = stage, queued_seconds()
        self._wall = self._queue_seen = perf_counter()
        self._cpu = thread_time()

    def enter(self, stage: int) -> float:
        """Leave the current stage for another. Returns the seconds since the last call."""
        now, left, times = perf_counter(), self._stage, self.times
        cpu = seconds = now - self._wall
        self._stage, self._wall = stage, now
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
        """Book part of one stage's time to another, such as a transform that ran inside a fetch."""
        times = self.times
        for offset, amount in ((0, seconds), (CPU, cpu)):
            amount = min(amount, times[offset + source])
            times[offset + source] -= amount
            times[offset + target] += amount

    def explain_waiting(self, helper: Sequence[float]) -> None:
        """Book the time spent waiting for a helper thread to what the helper was doing."""
        for stage in (STARTUP, FETCH, SNAPSHOT):
            self.move(WAITING, stage, helper[stage])
            self.times[CPU + stage] += helper[CPU + stage]

    def count_queueing(self) -> None:
        """Now and then, add the wait for a core. That reads a file, and so lets go of the GIL."""
        if self._wall - self._queue_seen > _QUEUE_LOOK_SECONDS:
            before, self._queued, self._queue_seen = self._queued, queued_seconds(), self._wall
            self.times[QUEUED] += max(0.0, self._queued - before)

    def take(self) -> Times:
        """The times since the last `take`."""
        times, self.times = self.times, no_times()
        return times


def call_as(stage: int, function: Callable[..., T], *arguments: object) -> T:
    """Call `function`, and have this thread's stopwatch book it to `stage`, not the current one."""
    began, cpu_began = perf_counter(), thread_time()
    result = function(*arguments)
    seconds, cpu = _calls.spent.get(stage, (0.0, 0.0))
    _calls.spent[stage] = seconds + perf_counter() - began, cpu + thread_time() - cpu_began
    return result
