"""What a job that decodes on a GPU leaves to the host, as CPU time an image, beside torch's.

It needs no GPU: `backend="dali"` gives the workers and the stage the same work on the CPU.
"""

from dataclasses import replace

from benchmarks import isolation, session
from benchmarks.report import table
from benchmarks.spec import Job

RECIPES = ["crop", "trivial-augment", "timm-randaugment"]
# Without a GPU, the stage's thread also runs the kernels. On images this small they take next to
# no time, so what remains is its Python and the cost of making the calls.
TINY_SIDE = 16


def measure(job: Job, workers: int, epochs: int) -> dict[str, float]:
    def run(job: Job, build: str, **settings: object) -> dict[str, float]:
        settings["num_workers"] = workers
        return isolation.run("benchmarks.probes:cpu_time", job, build, settings, epochs)

    theirs, ours = run(job, "pytorch:stock"), run(job, "ours:staged", decode=True)
    tiny = replace(job, side=TINY_SIDE)
    stage = run(tiny, "ours:staged", decode=True) if job.device == "cpu" else ours
    return {
        "Workers: torch": theirs["workers"],
        "Workers: headrace": ours["workers"],
        "Times less": theirs["workers"] / ours["workers"],
        "The stage's Python": stage["stage"],
        "Trainer's other threads: torch": theirs["other"],
        "Trainer's other threads: headrace": stage["other"],
    }


def main() -> None:
    args = session.parser("benchmarks.host", __doc__, RECIPES).parse_args()
    with session.start(args) as run:
        workers, batch_size = (1, 4) if run.quick else (run.machine["cores"], 256)
        job = replace(run.workloads["images"].job, samples=workers * batch_size)
        job = run.photos.stage(replace(job, batch_size=batch_size))
        figures = {
            name: measure(replace(job, recipe=name), workers, run.rounds) for name in args.workloads
        }
        header = ["Recipe", *next(iter(figures.values()))]
        rows = [[name, *map("{:,.1f}".format, row.values())] for name, row in figures.items()]
        print(f"{run.hardware}\n\nCPU µs an image, in batches of {batch_size}\n")
        print(table(header, rows))
        run.save("host.json", figures)


if __name__ == "__main__":
    main()
