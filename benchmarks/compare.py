"""Runs one workload: chooses each contender's settings, audits it, and times them all in turn."""

import importlib.util
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks import isolation
from benchmarks.session import Session, log
from benchmarks.spec import Contender, Job, Settings, Workload


@dataclass
class Result:
    contender: Contender
    settings: Settings = field(default_factory=dict)
    tried: list[dict[str, Any]] = field(default_factory=list)
    rounds: list[dict[str, float]] = field(default_factory=list)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    skipped: str | None = None
    failed: str | None = None

    @property
    def standing(self) -> bool:
        return not (self.skipped or self.failed)

    @property
    def rates(self) -> list[float]:
        return [run["samples_per_second"] for run in self.rounds]

    def median(self, figure: str = "samples_per_second") -> float:
        return statistics.median(run[figure] for run in self.rounds)

    def ratio(self, baseline: "Result") -> float | None:
        return self.median() / baseline.median() if self.standing and baseline.standing else None


def compare(workload: Workload, session: Session) -> list[Result]:
    results = [Result(contender) for contender in workload.contenders]

    def job_of(result: Result) -> Job:
        samples = workload.job.samples * result.contender.scale
        return session.photos.stage(replace(workload.job, samples=samples))

    for result in results:
        contender, job = result.contender, job_of(result)
        if contender.requires and not _installed(contender.requires):
            result.skipped = f"{contender.requires} is not installed"
            continue
        log(f"{workload.name}: preparing {contender.name}")
        with _recording_failure(result):
            _choose_settings(result, contender.candidates or [results[0].settings], job, session)
            result.peak_bytes = isolation.peak_memory(
                "benchmarks.trials:audit", job, contender.build, result.settings, session.seconds
            )._asdict()

    for number in range(session.rounds):
        log(f"{workload.name}: round {number + 1} of {session.rounds}")
        # Back and forth, so that a drift in the machine's speed favours nobody.
        for result in results[:: -1 if number % 2 else 1]:
            if result.standing:
                with _recording_failure(result):
                    figures = _time(result, result.settings, job_of(result), session.seconds)
                    result.rounds.append(figures)
    return results


def _choose_settings(
    result: Result, candidates: list[Settings], job: Job, session: Session
) -> None:
    result.settings = candidates[0]
    if session.quick or len(candidates) == 1:
        return
    short = session.photos.stage(replace(job, samples=job.samples // 2))
    best = 0.0
    for settings in candidates:
        try:
            rate = _time(result, settings, short, session.seconds / 2)["samples_per_second"]
        except isolation.TrialError as error:
            result.tried.append({"settings": settings, "failed": _reason(error)})
            continue
        result.tried.append({"settings": settings, "samples_per_second": rate})
        if rate > best:
            best, result.settings = rate, settings


def _time(result: Result, settings: Settings, job: Job, seconds: float) -> dict[str, float]:
    return isolation.run("benchmarks.trials:timing", job, result.contender.build, settings, seconds)


@contextmanager
def _recording_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except isolation.TrialError as error:
        log(str(error))
        result.failed = _reason(error)


def _reason(error: isolation.TrialError) -> str:
    return str(error).splitlines()[-1]


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing too.
        return False
