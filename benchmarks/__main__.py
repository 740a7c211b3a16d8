"""Runs each workload with headrace and its peers in turn, on the same cores.

Name workloads or whole parts to run only those. Their results join the earlier ones in the folder.
"""

import sys
import time
from dataclasses import replace

from benchmarks import chart, report, session
from benchmarks.compare import compare
from benchmarks.spec import Workload
from benchmarks.workloads import parts


def main() -> int:
    members = {part: [each.name for each in found] for part, found in parts(1, "cpu").items()}
    names = [name for found in members.values() for name in found]
    parser = session.parser("benchmarks", __doc__, [*members, *names])
    parser.add_argument("--no-peers", action="store_true", help="only headrace and the baselines")
    args = parser.parse_args()
    chosen = dict.fromkeys(name for each in args.workloads for name in members.get(each, [each]))

    failed = False
    with session.start(args) as run:
        print(f"{run.hardware}\n")
        documents = run.load("results.json")
        for name in chosen:
            began = time.monotonic()
            workload = _trimmed(run.workloads[name], args.no_peers, run.quick)
            results = compare(workload, run)
            failed |= any(result.failed for result in results)
            print(report.as_markdown(workload, results), flush=True)
            documents[name] = report.as_json(workload, results)
            run.save("results.json", documents)
            session.log(f"{name} took {time.monotonic() - began:.0f} s")

        done = [each for each in run.workloads.values() if each.name in documents]
        panels = {each.title: report.from_json(each, documents[each.name]) for each in done}
        sections = [report.as_markdown(each, panels[each.title]) for each in done]
        text = "\n".join([f"{run.hardware}\n", *sections])
        (run.out / "results.md").write_text(text, encoding="utf-8")
        chart.draw(panels, run.hardware, run.out / "results.png")
    session.log(f"The tables, JSON and chart are in {args.out}")
    return failed


def _trimmed(workload: Workload, no_peers: bool, quick: bool) -> Workload:
    baseline, *others = workload.contenders
    contenders = [baseline, *(each for each in others if each.ours or not no_peers)]
    job = replace(workload.job, samples=16, batch_size=8) if quick else workload.job
    return replace(workload, job=job, contenders=contenders)


if __name__ == "__main__":
    sys.exit(main())
