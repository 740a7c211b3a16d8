"""What a loader costs besides time: leaks, growth with the job, idle CPU and the GIL."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import isolation, session
from benchmarks.report import MIB, table
from benchmarks.session import Session
from benchmarks.spec import Contender, Job

Figures = dict[str, float]

WORKLOADS = ["images", "large", "dicts"]
# At ten times the batch size, an epoch still fills the queues of two workers.
SAMPLES, BATCH_SIZE = 400, 8


@dataclass(frozen=True)
class Case:
    """A loader with two workers on a workload."""

    run: Session
    contender: Contender
    job: Job

    def arguments(self, **changes: int) -> tuple[Any, ...]:
        job = self.run.photos.stage(replace(self.job, **changes))
        return job, self.contender.build, {**self.contender.candidates[0], "num_workers": 2}

    def medians(self, trial: str, *arguments: Any) -> Figures:
        rounds = [isolation.run(trial, *arguments) for _ in range(self.run.rounds)]
        return {name: statistics.median(run[name] for run in rounds) for name in rounds[0]}


def leaks(case: Case) -> Figures:
    """PSS of the whole tree at the end of an epoch, in MiB."""
    epochs = (1, 2) if case.run.quick else (1, 2, 5, 10, 20)
    sizes = isolation.run("benchmarks.probes:memory_by_epoch", *case.arguments(), epochs[-1])
    return {f"Epoch {epoch}": sizes[epoch - 1] / MIB for epoch in epochs}


def scaling(case: Case) -> Figures:
    """An epoch's time and the loader's peak memory (unmapped included, the dataset's not)."""

    def cost(**changes: int) -> tuple[float, float]:
        arguments = case.arguments(**changes)
        timing = isolation.run("benchmarks.trials:timing", *arguments, case.run.seconds)
        peak = isolation.peak_memory("benchmarks.trials:audit", *arguments, case.run.seconds)
        floor = isolation.peak_memory("benchmarks.probes:dataset_alone", *arguments)
        return arguments[0].samples / timing["samples_per_second"], peak.with_unmapped - floor.pss

    seconds, memory = cost()
    figures = {"Epoch ms": seconds * 1e3, "MiB": memory / MIB}
    for label, name in (("samples", "samples"), ("batch", "batch_size")):
        more_seconds, more_memory = cost(**{name: 10 * getattr(case.job, name)})
        figures[f"10x {label}: time ratio"] = more_seconds / seconds
        figures[f"10x {label}: memory ratio"] = more_memory / memory
    return figures


def idle(case: Case) -> Figures:
    """CPU use of the whole tree while its queues are full."""
    share = isolation.run("benchmarks.probes:idle_cpu", *case.arguments(), 3 * case.run.seconds)
    return {"% of a core": 100 * share}


def gil(case: Case) -> Figures:
    """A pure-Python step's wall time. Blocked is neither running nor waiting for a core."""
    # Tiny batches keep the workers light, so that they and the step do not contend for cores.
    steps = 4 if case.run.quick else 64
    arguments = case.arguments(samples=2 * steps, batch_size=2)
    seconds = case.medians("benchmarks.probes:python_step", *arguments)
    return {
        "Alone ms": seconds["alone"] * 1e3,
        "Beside the loader ms": seconds["beside"] * 1e3,
        "Ratio": seconds["ratio"],
        "Blocked alone ms": seconds["blocked_alone"] * 1e3,
        "Blocked beside ms": seconds["blocked_beside"] * 1e3,
        "Then in next() ms": seconds["in_next"] * 1e3,
    }


MEASURES: list[Callable[[Case], Figures]] = [leaks, scaling, idle, gil]


def cases(run: Session, names: list[str]) -> dict[str, Case]:
    found = {}
    for name in names:
        workload = run.workloads[name]
        samples, batch_size = (10, 1) if run.quick else (SAMPLES, BATCH_SIZE)
        job = replace(workload.job, samples=samples, batch_size=batch_size)
        ours = next(contender for contender in workload.contenders if contender.ours)
        contenders = [workload.contenders[0], ours]
        if job.recipe:
            contenders.append(replace(ours, name="headrace, in the stage", build="ours:staged"))
        for contender in contenders:
            found[f"{name}: {contender.name}"] = Case(run, contender, job)
    return found


def main() -> None:
    args = session.parser("benchmarks.overheads", __doc__, WORKLOADS).parse_args()
    results = {}
    with session.start(args) as run:
        print(f"{run.hardware}\n")
        chosen = cases(run, args.workloads)
        for measure in MEASURES:
            figures = {name: measure(case) for name, case in chosen.items()}
            header = ["Loader", *next(iter(figures.values()))]
            rows = [[name, *map("{:,.2f}".format, row.values())] for name, row in figures.items()]
            print(f"{measure.__doc__}\n\n{table(header, rows)}\n", flush=True)
            results[measure.__name__] = figures
        run.save("overheads.json", results)


if __name__ == "__main__":
    main()
