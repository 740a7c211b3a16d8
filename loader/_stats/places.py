"""Sorts the running totals by place: the threads and processes that run side by side."""

from collections.abc import Sequence
from typing import NamedTuple

from headrace._core.stopwatch import ACTIVITIES, CPU, QUEUED, TRANSPORT, WAITING
from headrace._engine.tally import Tally

LOOP, WORKERS, COLLECTOR, DEVICE_STAGE = "loop", "workers", "collector", "device stage"


class Spent(NamedTuple):
    """The seconds of one activity, and the parts of them in which it ran or was ready to run."""

    seconds: float
    computing: float
    no_core: float

    @property
    def waiting(self) -> float:
        """The rest: it waited for storage, a lock, the GIL or a device."""
        return max(0.0, self.seconds - self.computing - self.no_core)


Timings = dict[str, Spent]


def places_of(tally: Tally) -> dict[str, Timings]:
    """Each place's activities add up to the loop's time, or for workers to that of all of them."""
    totals = tally.totals()
    places = {LOOP: _activities(totals.loop)}
    for name, times, lifetime in (
        (WORKERS, totals.workers, totals.worker_seconds),
        (COLLECTOR, tally.collector, totals.elapsed),
        (DEVICE_STAGE, tally.device_stage, totals.elapsed),
    ):
        if any(times):
            # A worker that has nothing to do sends nothing, so idle time is whatever is left.
            place = places[name] = _activities(times)
            del place["waiting"], place["consumer"]
            idle = max(0.0, lifetime - sum(time.seconds for time in place.values()))
            place["idle"] = Spent(idle, 0.0, 0.0)
    return places


def _activities(times: Sequence[float]) -> Timings:
    seconds, cpu = list(times[:CPU]), list(times[CPU:QUEUED])
    # A thread that waits for a message uses the CPU only to read it.
    reading, cpu[WAITING] = min(cpu[WAITING], seconds[WAITING]), 0.0
    seconds[WAITING] -= reading
    seconds[TRANSPORT] += reading
    cpu[TRANSPORT] += reading
    # The wait for a core is known only for the thread as a whole. It falls on those that compute.
    crowding = times[QUEUED] / sum(cpu) if any(cpu) else 0.0
    return {
        activity: Spent(float(wall), float(min(wall, used)), _within(used * crowding, wall - used))
        for activity, wall, used in zip(ACTIVITIES, seconds, cpu, strict=True)
    }


def _within(value: float, most: float) -> float:
    return max(0.0, min(value, most))
