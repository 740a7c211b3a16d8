"""Runs each workload with headrace and its peers in turn, on the same cores."""

import sys
from dataclasses import replace

from benchmarks import chart, report, session
from benchmarks.compare import Result, compare
from benchmarks.workloads import catalogue


def main() -> int:
    parser = session.parser("benchmarks", __doc__, list(catalogue(cores=1, device="cpu")))
    parser.add_argument("--no-peers", action="store_true", help="only headrace and the baselines")
    args = parser.parse_args()

    panels: dict[str, list[Result]] = {}
    documents = {}
    with session.start(args) as run:
        sections = [f"{run.hardware}\n"]
        print(sections[0])
        for name in args.workloads:
            workload = run.workloads[name]
            if args.no_peers:
                baseline, *others = workload.contenders
                ours = [contender for contender in others if contender.ours]
                workload = replace(workload, contenders=[baseline, *ours])
            if run.quick:
                workload = replace(workload, job=replace(workload.job, samples=16, batch_size=8))
            results = panels[workload.title] = compare(workload, run)
            documents[name] = report.as_json(workload, results)
            sections.append(report.as_markdown(workload, results))
            print(sections[-1], flush=True)
        run.save("results.json", documents)
        (run.out / "results.md").write_text("\n".join(sections), encoding="utf-8")
        chart.draw(panels, run.hardware, run.out / "results.png")
    session.log(f"The tables, JSON and chart are in {args.out}")
    return any(result.failed for results in panels.values() for result in results)


if __name__ == "__main__":
    sys.exit(main())
