"""Three sources are shuffled, mixed and packed into batches of 8 sequences of 2,048 tokens.

The contenders take turns, and each figure is the median of the rounds. A resume is timed from a
pickled state to the first batch, and that batch must be the one that the uncut run gives.
"""

import argparse
import gc
import pickle
import tempfile
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.streams.corpus import BATCH_SIZE, LENGTH, WEIGHTS, Job, TokenFile
from benchmarks.streams.readers import Running

CONTENDERS = ("headrace", "torchdata", "grain")
Start = Callable[[Job, object], Running]


class Figures(NamedTuple):
    tokens_a_second: float
    seconds_to_resume: float
    state_bytes: float


def measure(start: Start, job: Job, batches: int) -> Figures:
    running = start(job, None)
    list(islice(running.batches, 2 * job.workers + 1))  # every worker has started after these
    began = perf_counter()
    shapes = {tuple(batch["input_ids"].shape) for batch in islice(running.batches, batches)}
    speed = batches * BATCH_SIZE * LENGTH / (perf_counter() - began)
    state = pickle.dumps(running.state())
    expected = np.array(next(running.batches)["input_ids"].tolist())
    del running
    gc.collect()

    began = perf_counter()
    resumed = start(job, pickle.loads(state))
    first = next(resumed.batches)["input_ids"]
    seconds = perf_counter() - began
    if shapes != {expected.shape} or not np.array_equal(first, expected):
        raise RuntimeError(f"{start.__module__} gave a short batch, or did not resume exactly")
    del resumed
    gc.collect()
    return Figures(speed, seconds, len(state))


def compare(starts: dict[str, Start], job: Job, batches: int, rounds: int) -> None:
    runs: dict[str, list[Figures]] = {name: [] for name in starts}
    for _ in range(rounds):
        for name, start in starts.items():
            runs[name].append(measure(start, job, batches))
    shuffle = f"windows of {job.window:,}" if job.window else "whole files"
    for name, figures in runs.items():
        speed, seconds, size = map(median, zip(*figures, strict=True))
        cells = f"{speed / 1e6:.1f} | {seconds * 1e3:.1f} | {size:,.0f}"
        print(f"| {shuffle} | {job.workers} | {name} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.streams", description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--documents", type=int, default=100_000, help="in each source")
    parser.add_argument("--window", type=int, default=10_000)
    parser.add_argument("--batches", type=int, default=2000, help="timed, before the resume")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)  # as in a worker
    starts = {name: import_module(f"{__package__}.with_{name}").start for name in args.contenders}

    print("| Shuffle | Workers | Loader | Million tokens/s | Resume, ms | State, bytes |")
    print("|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory(prefix="headrace-benchmark-") as folder:
        files = [
            TokenFile.write(Path(folder, str(number)), args.documents, seed=number)
            for number in range(len(WEIGHTS))
        ]
        for workers in args.workers:
            for window in (args.window, None):
                compare(starts, Job(files, window, workers), args.batches, args.rounds)


if __name__ == "__main__":
    main()
