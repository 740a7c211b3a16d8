"""`num_workers="auto"`: a fixed count where batches depend on it, and else one that adapts.

The scaler measures for a period, decides, and lets the change take effect before it measures
again. Workers that were added stay only if they raised the rate. A step that had to be taken back
is not tried again for a while, and each time for longer, so the count settles.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from headrace._config import Config
from headrace._core import machine
from headrace._core.stopwatch import CPU, QUEUED, SAMPLER, WAITING
from headrace._engine.tally import CHEAP_SECONDS, Tally, Totals, busy_seconds

# More than this seldom helps one rank, and a fixed count has no way to find out.
_MOST_FIXED = 16
_BYTES_FOR_A_WORKER = 2**30


class AutoCount(int):
    """`loader.num_workers` under "auto". Given to a loader, it means "auto" again.

    So a framework reads a number, and a loader that it rebuilds from that number still adapts.
    """

    reason: str
    # Whether batches have depended on it, so that it must not be chosen again.
    is_final: bool

    def __new__(cls, count: int, reason: str = "", is_final: bool = False) -> "AutoCount":
        number = super().__new__(cls, count)
        number.reason, number.is_final = reason, is_final
        return number


def as_count(num_workers: int | str) -> int:
    if not isinstance(num_workers, str):
        return num_workers
    if num_workers != "auto":
        raise ValueError(f'num_workers must be an integer or "auto", not {num_workers!r}')
    return AutoCount(1)


def fixed_count(config: Config, is_final: bool) -> AutoCount:
    """This goes by limits and never by load, so that equal jobs get equal batches."""
    cores = machine.usable_cores()
    bounds = {
        f"one for each of this rank's {cores} cores": cores,
        "the most that is chosen without measuring": _MOST_FIXED,
        "one for each GiB of this rank's memory": machine.usable_memory().limit
        / _BYTES_FOR_A_WORKER,
    }
    if config.worker_type == "thread" and config.streaming:
        bounds = {"threads cannot split a stream": 1}
    reason = min(bounds, key=bounds.__getitem__)
    count = max(1, int(bounds[reason]))
    return AutoCount(count, f"{reason}; fixed, as the count shapes the batches", is_final)


def needs_workers(config: Config) -> bool:
    """Without them there would be no timeout, no stage ahead, and the user's code in the trainer.

    A file that this code opened there would be shared, with its position, by every later fork.
    """
    collates = getattr(config.collate_fn, "__module__", "").startswith(("torch.", "headrace."))
    has_work = config.timeout or config.gpu_depth or config.transform or config.decoder
    return bool(has_work) or not (collates and _is_data(config.dataset))


def _is_data(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_data(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return all(map(_is_data, dataset.datasets))
    return type(dataset) in (list, tuple, range, np.ndarray, np.memmap, Tensor, TensorDataset)


_PERIOD_SECONDS = 0.2
_PERIOD_BATCHES = 8
# The consumer counts as waiting if it waits for more than this share of its time.
_SOME_WAITING = 0.02
# New workers must bring this share of the gain that their number promises.
_LEAST_GAIN = 0.1
# Workers must be spare for this many periods, so that one long step retires none.
_IDLE_PERIODS = 3
_MOST_WORKERS = 64
_LEAST_WORKER_BYTES = 16 * 2**20
# Reading a large process's size takes long, so a reading is used for this many seconds.
_SIZE_SECONDS = 60.0


class Period(NamedTuple):
    """What was measured with one count of workers."""

    workers: int
    rate: float  # This is in batches a second.
    wait_share: float
    # How many workers were busy, on average.
    busy: float
    # The share of a core that a busy worker needs. It is low if the dataset waits on storage.
    cpu_share: float
    cores_used: float

    @classmethod
    def of(cls, count: int, totals: Totals) -> "Period":
        loop, workers, seconds = totals.loop, totals.workers, totals.running
        busy, cpu = busy_seconds(workers), sum(workers[CPU + SAMPLER : QUEUED])
        return cls(
            count,
            rate=totals.batches / seconds,
            # No number of workers makes an epoch's first batch come sooner.
            wait_share=(loop[WAITING] - loop[CPU + WAITING] - totals.filling) / seconds,
            busy=busy / seconds,
            cpu_share=cpu / max(cpu, busy - workers[QUEUED]) if cpu else 1.0,
            cores_used=cpu / seconds,
        )


class _Pause:
    """Holds one kind of step back: for 5 seconds at first, and in the end for 4 minutes."""

    def __init__(self) -> None:
        self.until, self._seconds = 0.0, 5.0

    def begin(self, now: float) -> None:
        self.until, self._seconds = now + self._seconds, min(240.0, 4 * self._seconds)


class Scaler:
    """Its clock is the training loop's time, which stands still between epochs."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._cores = machine.usable_cores()
        self.count = first_count()
        # Called with each new `count`.
        self.report: Callable[[AutoCount], None] = lambda count: None
        self._period_began: Totals | None = None
        self._next_look = 0
        self._on_trial: Period | None = None  # This period came before workers were added.
        self._wait_share_in_vain = 0.0
        self._needs: list[int] = []  # These counts would have done in the latest periods.
        self._has_retired = False
        self._adding, self._retiring = _Pause(), _Pause()
        self._worker_bytes, self._size_read = 0, -math.inf

    def observe(self, worker_bytes: Callable[[], int]) -> None:
        """Call for each batch. `worker_bytes` tells how much memory one worker takes."""
        if self._tally.batches < self._next_look:
            return
        totals, count = self._tally.totals(), int(self.count)
        began = self._period_began = self._period_began or totals
        period = totals.since(began)
        if period.batches >= max(_PERIOD_BATCHES, 3 * count) and period.running >= _PERIOD_SECONDS:
            self._period_began = totals
            if totals.elapsed > self._size_read + _SIZE_SECONDS:
                self._worker_bytes, self._size_read = worker_bytes(), totals.elapsed
            self._decide(Period.of(count, period), totals.elapsed)
        else:
            # Workers tend to finish together, so a period has the same number of batches from each.
            self._next_look = totals.batches + count * (1 + period.batches // (4 * count))

    def end_epoch(self, *, needs_workers: bool, keeps_workers: bool) -> None:
        """Call when an epoch has run to its end. Only then do all workers go, or come back."""
        epoch = self._tally.epoch_totals()
        if self.count:
            if not needs_workers and epoch.is_too_cheap_for_workers(with_startup=not keeps_workers):
                self._change(0, "loading a batch takes less time than getting it from a worker")
        elif epoch.loading > 2 * CHEAP_SECONDS * epoch.batches:
            self._change(first_count(), "batches are no longer cheap")

    def _decide(self, period: Period, now: float) -> None:
        before, self._on_trial = self._on_trial, None
        count, waits = period.workers, period.wait_share > _SOME_WAITING
        # Each worker gets room for twice its size, as a fork grows when it touches shared pages.
        size = 2 * max(self._worker_bytes, _LEAST_WORKER_BYTES)
        fit = machine.usable_memory().free / size - 1
        if before and period.rate / before.rate - 1 < _LEAST_GAIN * (count / before.workers - 1):
            self._adding.begin(now)
            self._wait_share_in_vain = before.wait_share
            self._change(before.workers, f"{count} were no faster")
        elif fit < 0 and count > 1:
            self._change(count - 1, "memory is running out")
        elif waits and period.busy >= count / 2:
            self._needs.clear()
            # A failed trial says nothing about a consumer that now waits much longer.
            if now >= self._adding.until or period.wait_share > 2 * self._wait_share_in_vain + 0.1:
                self._add(period, now, fit)
        else:
            busy = period.busy
            need = math.ceil(2 * busy if waits else min(1.15 * busy, busy + 1))
            self._retire_down_to(max(1, need), now, waits)

    def _add(self, period: Period, now: float, fit: float) -> None:
        count, cores = period.workers, self._cores
        # Workers that wait do not take turns neatly, so filling a core takes more of them.
        for_each_core = 1.5 * (1 / period.cpu_share - 0.5) if period.cores_used < 0.9 * cores else 1
        bounds = {
            f"they fill this rank's {cores} cores": cores * max(1, for_each_core),
            "there is no memory for more": count + math.floor(min(fit, count)),
            "it never starts more": max(cores, _MOST_WORKERS),
        }
        bound = min(bounds, key=bounds.__getitem__)
        needed = period.busy / max(0.01, 1 - period.wait_share)
        wanted = math.ceil(min(max(count + 1, needed), 2 * count, bounds[bound]))
        if wanted <= count:
            self._keep(f"the consumer waits, but {bound}")
            return
        if self._has_retired:
            self._has_retired = False
            self._retiring.begin(now)
        self._on_trial = period
        self._change(
            wanted, f"with {count}, the consumer waited {period.wait_share:.0%} of the time"
        )

    def _retire_down_to(self, need: int, now: float, waits: bool) -> None:
        self._needs = [*self._needs, need][-_IDLE_PERIODS:]
        need, count = max(self._needs), int(self.count)
        if need < count and len(self._needs) == _IDLE_PERIODS and now >= self._retiring.until:
            self._has_retired = True
            self._change(need, f"with {count}, some were idle")
        else:
            self._keep("the consumer waits, but not for them" if waits else "they keep up")

    def _keep(self, reason: str) -> None:
        self.count = AutoCount(self.count, reason)
        self.report(self.count)

    def _change(self, count: int, reason: str) -> None:
        self.count = AutoCount(count, reason)
        self.report(self.count)
        self._needs.clear()
        # The batches that are in flight, and the first of each new worker, are not typical.
        self._period_began, self._next_look = None, self._tally.batches + 2 * count


def first_count() -> AutoCount:
    return AutoCount(min(2, machine.usable_cores()), "nothing has been measured yet")
