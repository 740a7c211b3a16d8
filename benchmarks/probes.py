"""The trials of `benchmarks.overheads` and `benchmarks.host`, each run in its own process."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks import usage
from benchmarks.spec import Job, Settings
from benchmarks.trials import Trial

STEP_SECONDS = 0.02


@contextmanager
def memory_by_epoch(job: Job, build: str, settings: Settings, epochs: int) -> Iterator[list[int]]:
    """The tree's PSS at the end of each epoch."""
    with Trial(job, build, settings) as trial:
        sizes = []
        for _ in range(epochs):
            trial.drain(trial.epoch())
            sizes.append(usage.memory(psutil.Process()).pss)
        yield sizes


@contextmanager
def dataset_alone(job: Job, build: str, settings: Settings) -> Iterator[None]:
    """Holds the dataset and imports with no loader: the floor under a trial's memory."""
    trial = Trial(job, build, settings)
    yield
    del trial


@contextmanager
def idle_cpu(job: Job, build: str, settings: Settings, seconds: float) -> Iterator[float]:
    """The share of one core that the tree uses once its queues have had time to fill."""
    with Trial(job, build, settings) as trial:
        batches = iter(trial.epoch())
        next(batches)
        time.sleep(seconds)

        def others() -> float:
            # This thread only sleeps and takes the readings.
            return usage.cpu_seconds() - time.thread_time()

        cpu, start = others(), time.perf_counter()
        time.sleep(seconds)
        yield max(0.0, others() - cpu) / (time.perf_counter() - start)


@contextmanager
def cpu_time(job: Job, build: str, settings: Settings, epochs: int) -> Iterator[dict[str, float]]:
    """The median microseconds an image. The threads that DALI starts are counted nowhere."""
    with Trial(job, build, settings) as trial:
        trial.drain(trial.epoch())
        spent = []
        for _ in range(epochs):
            before = _cpu_by_place()
            trial.drain(trial.epoch())
            spent.append({place: now - before[place] for place, now in _cpu_by_place().items()})
        scale = 1e6 / job.samples
        yield {place: scale * statistics.median(each[place] for each in spent) for place in before}


def _cpu_by_place() -> dict[str, float]:
    seconds = {"stage": 0.0, "other": 0.0}
    for thread in threading.enumerate():
        clock = time.pthread_getcpuclockid(thread.ident)
        seconds["stage" if thread.name == "headrace-stage" else "other"] += time.clock_gettime(
            clock
        )
    return {**seconds, "workers": usage.cpu_seconds() - time.process_time()}


@contextmanager
def python_step(job: Job, build: str, settings: Settings) -> Iterator[dict[str, float]]:
    """Mean seconds of a step that never lets go of the GIL, beside a loader and alone."""
    trial = Trial(job, build, settings)
    probe = 200_000
    length = int(probe * STEP_SECONDS / min(_step(probe)[0] for _ in range(5)))
    steps = job.samples // job.batch_size
    # Alone both before and after, which cancels a steady drift in the machine's speed.
    alone = [_step(length) for _ in range(steps // 2)]
    with trial:
        trial.drain(trial.epoch())
        start = time.perf_counter()
        beside = [_step(length) for _ in trial.epoch()]
        elapsed = time.perf_counter() - start
    alone += [_step(length) for _ in range(steps - len(alone))]

    wall, blocked = map(statistics.fmean, zip(*beside, strict=True))
    wall_alone, blocked_alone = map(statistics.fmean, zip(*alone, strict=True))
    yield {
        "alone": wall_alone,
        "beside": wall,
        "ratio": wall / wall_alone,
        "blocked_alone": blocked_alone,
        "blocked_beside": blocked,
        "in_next": elapsed / steps - wall,
    }


def _step(length: int) -> tuple[float, float]:
    """The step's wall time, and the part spent neither on a core nor waiting for one."""
    # Reading /proc lets go of the GIL, so a turn that another thread takes then must count too.
    start, cpu = time.perf_counter(), time.thread_time()
    queued = _seconds_queued()
    total = 0
    for number in range(length):
        total += number % 7
    queued = _seconds_queued() - queued
    cpu, wall = time.thread_time() - cpu, time.perf_counter() - start
    return wall, max(0.0, wall - cpu - queued)


def _seconds_queued() -> float:
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
