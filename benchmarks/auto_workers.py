"""Compares `num_workers="auto"`, once it has settled, with every fixed count.

Run `python -m benchmarks.auto_workers [case ...]`. A case fails if "auto" is more than 15% slower
than the best fixed count. Behind a training step, it also fails if "auto" keeps more than one
worker above the fewest that keep up.
"""

import argparse
import statistics
import sys
import time
import warnings
from typing import Literal, NamedTuple

import torch

from benchmarks.synthetic import Costs
from headrace import StatefulDataLoader

BATCH_SIZE = 8
LEAST_RATIO = 0.85
KEEPS_UP = 0.97
SETTLING_SECONDS = 6


class Case(NamedTuple):
    dataset: Costs | range
    counts: list[int]
    step: float = 0.0  # The training step sleeps this long, as if a GPU worked.


CASES = {
    "computes": Case(Costs(1024, cpu=0.001), [0, 1, 2, 3, 4, 8, 16]),
    "waits": Case(Costs(4096, wait=0.008), [16, 32, 64]),
    "both": Case(Costs(1024, cpu=0.001, wait=0.003), [2, 4, 8, 12, 16, 32]),
    "free": Case(Costs(2**15), [0, 1, 2, 4]),
    "in-memory": Case(range(2**15), [0, 1, 2]),
    "step-computes": Case(Costs(256, cpu=0.001), [0, 1, 2], step=0.02),
    "step-waits": Case(Costs(512, wait=0.008), [2, 3, 4, 5, 6], step=0.02),
}


def epoch_rate(loader: StatefulDataLoader[int], step: float) -> float:
    began = time.perf_counter()
    for _ in loader:
        if step:
            time.sleep(step)
    return len(loader) / (time.perf_counter() - began)


def make(case: Case, count: int | Literal["auto"]) -> StatefulDataLoader[int]:
    return StatefulDataLoader(
        case.dataset, BATCH_SIZE, seed=0, num_workers=count, persistent_workers=count != 0
    )


def compare(name: str, case: Case, rounds: int) -> bool:
    rates = {}
    for count in case.counts:
        with make(case, count) as loader:
            epoch_rate(loader, case.step)
            rates[count] = epoch_rate(loader, case.step)
    best = max(rates, key=rates.__getitem__)
    with make(case, "auto") as auto, make(case, best) as fixed:
        epoch_rate(fixed, case.step)
        while auto.stats().seconds < SETTLING_SECONDS:
            epoch_rate(auto, case.step)
        ratios, counts = [], []
        for _ in range(rounds):  # They take turns, which cancels a drift in the machine's speed.
            ratios.append(epoch_rate(auto, case.step) / epoch_rate(fixed, case.step))
            counts.append(auto.num_workers)
    ratio = statistics.median(ratios)
    enough = min(count for count, rate in rates.items() if rate >= KEEPS_UP * rates[best])
    passed = ratio >= LEAST_RATIO and (not case.step or max(counts) <= enough + 1)
    print(
        f"{name:<15}{ratio:5.2f} times the best count, {best}; {enough} came within 3% of that; "
        f"auto had {counts}{'' if passed else '  FAILED'}",
        flush=True,
    )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    passed = [compare(name, CASES[name], args.rounds) for name in args.cases or CASES]
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
