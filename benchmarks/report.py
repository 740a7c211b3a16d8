"""Results as Markdown tables and as JSON."""

from dataclasses import asdict, fields
from typing import Any

from benchmarks.compare import Result
from benchmarks.spec import Settings, Workload

MIB = 2**20
COLUMNS = [
    "Loader",
    "Samples/s",
    "Min to max",
    "Ratio",
    "CPU µs/sample",
    "PSS MiB",
    "With unmapped",
    "First batch ms",
    "Import ms",
]


def table(header: list[str], rows: list[list[str]]) -> str:
    """A Markdown table, aligned so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])]

    def line(cells: list[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def as_markdown(workload: Workload, results: list[Result]) -> str:
    rows = [_row(result, results[0]) for result in results if result.standing]
    notes = "\n".join(f"- {result.contender.name}: {_note(result)}" for result in results)
    return f"### {workload.name}: {workload.title}\n\n{table(COLUMNS, rows)}\n\n{notes}\n"


def as_json(workload: Workload, results: list[Result]) -> dict[str, Any]:
    loaders = {}
    for result in results:
        entry = asdict(result)
        del entry["contender"]
        if result.standing:
            entry["median"] = {figure: result.median(figure) for figure in result.rounds[0]}
            entry["ratio"] = result.ratio(results[0])
        loaders[result.contender.name] = entry
    return {
        "title": workload.title,
        "samples": workload.job.samples,
        "batch_size": workload.job.batch_size,
        "device": workload.job.device,
        "baseline": results[0].contender.name,
        "loaders": loaders,
    }


def from_json(workload: Workload, document: dict[str, Any]) -> list[Result]:
    names = [each.name for each in fields(Result) if each.name != "contender"]
    return [
        Result(contender, **{name: entry[name] for name in names})
        for contender in workload.contenders
        if (entry := document["loaders"].get(contender.name))
    ]


def _row(result: Result, baseline: Result) -> list[str]:
    ratio = result.ratio(baseline)
    return [
        result.contender.name,
        f"{result.median():,.0f}",
        f"{min(result.rates):,.0f} to {max(result.rates):,.0f}",
        "" if ratio is None else f"{ratio:.2f}",
        f"{result.median('cpu_seconds_per_sample') * 1e6:,.2f}",
        f"{result.peak_bytes['pss'] / MIB:,.0f}",
        f"{result.peak_bytes['with_unmapped'] / MIB:,.0f}",
        f"{result.median('first_batch_seconds') * 1e3:,.1f}",
        f"{result.median('import_seconds') * 1e3:,.0f}",
    ]


def _note(result: Result) -> str:
    if result.skipped:
        return f"skipped, {result.skipped}"
    if result.failed:
        return f"FAILED, {result.failed}"
    note = _spell(result.settings)
    if hit_rate := result.median("cache_hit_rate"):
        note += f", {hit_rate:.0%} hits"
    if result.tried:
        note += f", the best of {len(result.tried)} tried"
    for attempt in result.tried:
        if "failed" in attempt:
            note += f"; {_spell(attempt['settings'])} FAILED"
    return note


def _spell(settings: Settings) -> str:
    return "`" + ", ".join(f"{name}={value!r}" for name, value in settings.items()) + "`"
