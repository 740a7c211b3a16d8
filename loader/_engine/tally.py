"""A loader's running totals, from which `stats()` and `num_workers="auto"` work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from operator import add, sub
from typing import NamedTuple

from headrace._core.messages import Line, Result
from headrace._core.stopwatch import (
    CPU,
    FETCH,
    OTHER,
    SAMPLER,
    SNAPSHOT,
    STARTUP,
    TRANSPORT,
    WAITING,
    Stopwatch,
    Times,
    no_times,
)

# A batch that takes longer than this to load is always worth a worker.
CHEAP_SECONDS = 0.002


class Totals(NamedTuple):
    """What has been delivered up to some moment, and the time that it took."""

    batches: int
    loop: Times
    workers: Times
    # The training loop's time, multiplied by the number of workers that there were.
    worker_seconds: float
    # The part of the loop's waiting that was for each worker's first batch of an epoch.
    filling: float

    def since(self, earlier: Totals) -> Totals:
        return Totals(
            self.batches - earlier.batches,
            list(map(sub, self.loop, earlier.loop)),
            list(map(sub, self.workers, earlier.workers)),
            self.worker_seconds - earlier.worker_seconds,
            self.filling - earlier.filling,
        )

    @property
    def elapsed(self) -> float:
        return sum(self.loop[:CPU])

    @property
    def running(self) -> float:
        """The training loop's time, without that of starting and stopping."""
        return self.elapsed - self.loop[STARTUP]

    @property
    def loading(self) -> float:
        """The time of the work that workers take off the loop, wherever it ran."""
        return sum(self.workers[FETCH:SNAPSHOT]) + sum(self.loop[FETCH:SNAPSHOT])

    def is_too_cheap_for_workers(self, *, with_startup: bool) -> bool:
        """Whether the loop spent clearly longer on getting batches than loading them took."""
        stages = TRANSPORT, WAITING, OTHER, *([STARTUP] if with_startup else [])
        getting = sum(self.loop[stage] for stage in stages)
        return self.loading < min(0.8 * getting, CHEAP_SECONDS * self.batches)


class Tally:
    """Each list of times has one thread that writes to it, so there is no lock."""

    def __init__(self) -> None:
        self.batches = self.samples = 0
        self.loop = Stopwatch()  # This one runs on the thread that calls `next()`.
        self.workers = no_times()
        self.collector = no_times()
        self.device_stage = no_times()
        self.num_workers = self.cpu_depth = self.gpu_depth = 0
        self.samples_by_worker: Counter[int] = Counter()
        self.ended_workers: set[int] = set()  # Their streams have run out at some time.
        # The share of each queue that held finished batches, summed over `looks` calls of `next()`.
        self.looks = 0
        self.cpu_fill = self.gpu_fill = 0.0
        self.skipped_samples = self.replaced_samples = self.replaced_workers = 0
        self.lines: Counter[Line] = Counter()
        self.notices: set[str] = set()  # These warnings have been given.
        self._at_last_layout = Totals(0, no_times(), no_times(), 0.0, 0.0)
        self._filling = 0.0
        self._at_epoch_start = self.totals()

    def totals(self) -> Totals:
        loop, before = self.loop.times[:], self._at_last_layout
        worker_seconds = before.worker_seconds + self.num_workers * (
            sum(loop[:CPU]) - before.elapsed
        )
        return Totals(self.batches, loop, self.workers, worker_seconds, self._filling)

    def epoch_totals(self) -> Totals:
        return self.totals().since(self._at_epoch_start)

    def set_layout(self, num_workers: int, cpu_depth: int, gpu_depth: int) -> None:
        self._at_last_layout = self.totals()
        self.num_workers, self.cpu_depth, self.gpu_depth = num_workers, cpu_depth, gpu_depth

    def begin_epoch(self) -> None:
        """The time between epochs is neither the loader's nor the training step's."""
        self._at_epoch_start = self.totals()
        self.loop.restart(STARTUP)

    def add_work(self, worker: int, result: Result, waited: float) -> None:
        """Count what a worker has sent, batch or not, for which the loop `waited` so long."""
        self.samples_by_worker[worker] += result.size
        if result.ended:
            self.ended_workers.add(worker)
        if not result.times:
            return
        self.workers = list(map(add, self.workers, result.times))
        if result.times[STARTUP]:  # This is the worker's first result of the epoch.
            # What the batch's own loading does not explain was the wait for its worker to start.
            loop = self.loop.times
            waited = min(waited, loop[WAITING] - loop[CPU + WAITING])  # Reading is not waiting.
            filling = min(waited, busy_seconds(result.times))
            self.loop.move(WAITING, STARTUP, waited - filling)
            self._filling += filling

    def add_batch(self, result: Result) -> None:
        self.batches += 1
        self.samples += result.size
        for line, images in result.lines:
            self.lines[line] += images

    def add_error(self, on_error: str) -> None:
        if on_error == "skip":
            self.skipped_samples += 1
        else:
            self.replaced_samples += 1


def busy_seconds(times: Sequence[float]) -> float:
    """The time that went into batches. A thread that waits uses the CPU only to read messages."""
    return sum(times[SAMPLER:WAITING]) + times[CPU + WAITING]
