"""What the two entry points share: their options, the machine, and the images."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import isolation
from benchmarks.photos import Photos
from benchmarks.spec import Workload
from benchmarks.workloads import parts

PACKAGES = (
    "headrace",
    "torch",
    "torchvision",
    "pillow",
    "nvidia-dali-cuda120",
    "nvidia-dali-cuda130",
    "av",
    "timm",
    "torchcodec",
    "spdl",
    "turboloader",
)


@dataclass(frozen=True)
class Session:
    machine: dict[str, Any]
    workloads: dict[str, Workload]
    photos: Photos
    rounds: int
    quick: bool
    out: Path

    @property
    def seconds(self) -> float:
        """The least that a timed stretch lasts."""
        return 0.0 if self.quick else 0.5

    @property
    def hardware(self) -> str:
        return "{cores} cores of {cpu}, ".format(**self.machine) + (self.machine["gpu"] or "no GPU")

    def save(self, name: str, results: Any) -> None:
        document = {**self._conditions(), "results": results}
        (self.out / name).write_text(json.dumps(document, indent=2) + "\n")

    def load(self, name: str) -> dict[str, Any]:
        """What an earlier run saved, if that was under the same conditions."""
        if not (self.out / name).exists():
            return {}
        document = json.loads((self.out / name).read_text())
        results = document.pop("results")
        return results if document == self._conditions() else {}

    def _conditions(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "versions": _versions(),
            "images": "generated" if self.photos.source is None else self.photos.source.name,
            "quick": self.quick,
        }


def parser(program: str, description: str | None, workloads: list[str]) -> argparse.ArgumentParser:
    # argparse's `choices` refuses a list as the default, in the older Pythons that we support.
    def known(name: str) -> str:
        if name not in workloads:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(workloads)}")
        return name

    options = argparse.ArgumentParser(f"python -m {program}", description=description)
    options.add_argument(
        "workloads",
        nargs="*",
        type=known,
        default=workloads,
        metavar="WORKLOAD",
        help=f"any of {', '.join(workloads)}; by default, all",
    )
    options.add_argument(
        "--images", type=Path, metavar="FOLDER", help="JPEGs to repeat or sample into an epoch"
    )
    options.add_argument(
        "--rounds", type=_positive, default=3, metavar="N", help="timed runs of each loader"
    )
    options.add_argument(
        "--quick", action="store_true", help="only check that it runs: the figures mean nothing"
    )
    options.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), metavar="DIR", help="for the results"
    )
    return options


@contextmanager
def start(args: argparse.Namespace) -> Iterator[Session]:
    args.out.mkdir(parents=True, exist_ok=True)
    machine = isolation.run("benchmarks.trials:machine")
    cores, device = machine["cores"], "cuda" if machine["gpu"] else "cpu"
    found = parts(1, device, in_flight=2) if args.quick else parts(cores, device)
    workloads = {workload.name: workload for part in found.values() for workload in part}
    with tempfile.TemporaryDirectory(prefix="headrace-benchmark-") as scratch:
        photos = Photos(args.images, Path(scratch))
        rounds = 1 if args.quick else args.rounds
        yield Session(machine, workloads, photos, rounds, args.quick, args.out)


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
