"""The scaler's decisions, on a modelled machine whose time is only a number."""

import math
import random
from dataclasses import dataclass
from itertools import groupby

import pytest

from headrace._core import machine
from headrace._core.stopwatch import CONSUMER, CPU, FETCH, QUEUED, TRANSPORT, WAITING
from headrace._engine.auto import Scaler
from headrace._engine.tally import Tally

GIB = 2**30


@dataclass
class Job:
    """Times are seconds for one batch."""

    cpu: float = 0.0
    wait: float = 0.0
    step: float = 0.0
    cores: int = 8
    connections: float = math.inf  # The storage serves this many workers at once.
    memory: float = math.inf  # Each worker takes a GiB of it.
    noise: float = 0.0

    def start(self, monkeypatch):
        monkeypatch.setattr(machine, "usable_cores", lambda: self.cores)
        monkeypatch.setattr(
            machine, "usable_memory", lambda: machine.Memory(0, self.memory - GIB * self.count)
        )
        self.tally, self.rng = Tally(), random.Random(0)
        self.scaler = Scaler(self.tally)
        return self

    @property
    def count(self):
        return self.scaler.count

    def run(self, seconds):
        """Returns the counts that there were, in order."""
        tally, counts = self.tally, []
        while seconds > 0:
            count, luck = self.count, 1 + self.rng.uniform(-self.noise, self.noise)
            cpu, wait = self.cpu * luck, self.wait * luck * max(1, count / self.connections)
            period = max(self.step, (cpu + wait) / max(1, count), cpu / self.cores) + 1e-4
            queued = max(0.0, count * cpu / self.cores - cpu - wait)
            times = tally.workers = tally.workers[:]
            if not count:
                times, period = tally.loop.times, self.step
                seconds -= cpu + wait
            times[FETCH] += cpu + wait + queued
            times[CPU + FETCH] += cpu
            times[QUEUED] += queued
            tally.loop.times[CONSUMER] += self.step
            tally.loop.times[TRANSPORT] += 1e-4 * bool(count)
            tally.loop.times[WAITING] += max(0.0, period - self.step - 1e-4)
            tally.batches += 1
            seconds -= period
            if count:
                self.scaler.observe(lambda: GIB)
            counts.append(count)
        return [count for count, _ in groupby(counts)]

    def epoch(self, needs_workers=False):
        self.tally.begin_epoch()
        self.run(0.1)
        self.scaler.end_epoch(needs_workers=needs_workers, keeps_workers=True)
        return self.count


@pytest.mark.parametrize(
    ("job", "counts", "reason"),
    [
        (Job(cpu=0.1), [2, 4, 8], "8 cores"),
        (Job(cpu=0.1, cores=1), [1], "1 cores"),
        (Job(cpu=0.05, wait=0.15, cores=2), [2, 4, 8], "2 cores"),
        (Job(cpu=0.001, wait=0.5), [2, 4, 8, 16, 32, 64], "never starts more"),
        (Job(cpu=0.1, memory=8 * GIB), [2, 4, 5], "no memory"),
        (Job(cpu=0.45, step=0.1), [2, 4, 5], "keep up"),
        (Job(cpu=0.01, step=0.1), [2, 1], "keep up"),
    ],
)
def test_it_goes_straight_to_the_count_that_suits(monkeypatch, job, counts, reason):
    assert job.start(monkeypatch).run(60) == counts
    assert reason in job.count.reason


def test_workers_that_do_not_help_go_again_and_are_tried_ever_more_seldom(monkeypatch):
    job = Job(cpu=0.001, wait=0.2, connections=4).start(monkeypatch)
    assert job.run(5) == [2, 4, 8, 4]
    job.run(400)
    assert job.run(480) == [4, 8, 4, 8, 4]


@pytest.mark.parametrize("cpu", [0.085, 0.1, 0.2, 0.26, 0.3, 0.61])
def test_behind_a_step_it_settles_within_one_of_the_need_despite_noise(monkeypatch, cpu):
    job = Job(cpu=cpu, step=0.1, noise=0.3).start(monkeypatch)
    job.run(400)
    counts = job.run(400)
    assert len(counts) <= 5
    assert math.floor(cpu / 0.1) <= min(counts) <= max(counts) <= math.ceil(cpu / 0.1) + 1


def test_it_follows_a_change_both_ways_but_not_one_long_step(monkeypatch):
    job = Job(cpu=0.55, step=0.1).start(monkeypatch)
    job.run(30)
    job.step = 100
    job.run(1)
    job.step = 0.1
    assert job.run(30) == [6]
    job.cpu = 0.05
    assert job.run(30)[-1] == 1
    job.cpu = 0.35
    assert job.run(30)[-1] == 4


def test_it_retires_workers_when_memory_runs_out(monkeypatch):
    job = Job(cpu=0.1, memory=64 * GIB).start(monkeypatch)
    job.run(10)
    job.memory = 6 * GIB
    assert job.run(30) == [8, 7, 6, 5, 4]


def test_cheap_batches_get_no_workers_until_they_are_dear(monkeypatch):
    job = Job(cpu=1e-5).start(monkeypatch)
    assert job.epoch(needs_workers=True) > 0
    assert job.epoch() == job.epoch() == 0
    job.cpu = 0.01
    assert job.epoch() == 2
