"""The padding that length grouping saves, and the speed of `pad` and the samplers.

Run `python -m benchmarks.padding`. Lengths are synthetic: log-normal, median 120, at most 1,024.
"""

import argparse
import timeit
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from headrace.collate import pad
from headrace.samplers import BatchSampler, LengthGroupedBatchSampler, RandomSampler, ShuffleSampler

Lengths = NDArray[np.int64]
MULTIPLE = 8


def slots(lengths: Lengths, batches: Iterable[list[int]]) -> int:
    """Tokens and padding in an epoch."""
    return sum(
        len(batch) * -(-int(lengths[batch].max()) // MULTIPLE) * MULTIPLE for batch in batches
    )


def best(call: Callable[[], object], number: int = 1) -> float:
    """Seconds a call, in the best of seven rounds."""
    return min(timeit.repeat(call, number=number, repeat=7)) / number


def report_padding(lengths: Lengths, batch_size: int) -> None:
    shuffled = slots(lengths, BatchSampler(ShuffleSampler(lengths), batch_size, drop_last=False))
    totals = {"shuffled": shuffled}
    for window in (10, 50, 200):
        grouped = LengthGroupedBatchSampler(lengths, batch_size, window=window)
        totals[f"window={window}"] = slots(lengths, grouped)
    print(f"{'batches':12}{'padding':>10}{'slots saved':>14}")
    for name, total in totals.items():
        print(f"{name:12}{1 - lengths.sum() / total:10.1%}{1 - total / shuffled:14.1%}")


def with_pad_sequence(rows: list[Any]) -> torch.Tensor:
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def report_collate(lengths: Lengths) -> None:
    tokens = [torch.randint(50_000, (length,)) for length in lengths.tolist()]
    workloads: dict[str, list[Any]] = {
        "lists": [row.tolist() for row in tokens],
        "arrays": [row.numpy() for row in tokens],
        "tensors": tokens,
        "frames x 80": [torch.rand(length, 80) for length in lengths.tolist()],
    }
    print(f"\n{'us a batch':12}{'pad':>10}{'pad_sequence':>14}")
    for name, rows in workloads.items():
        ours, theirs = (best(partial(call, rows), 50) for call in (pad(), with_pad_sequence))
        print(f"{name:12}{ours * 1e6:10.0f}{theirs * 1e6:14.0f}")


def report_shuffle(size: int) -> None:
    ours, theirs = ShuffleSampler(size), RandomSampler(range(size))
    huge = ShuffleSampler(10**9)
    print(f"\nns an index: ShuffleSampler {best(lambda: sum(ours)) / size * 1e9:.0f}", end=", ")
    print(f"RandomSampler {best(lambda: sum(theirs)) / size * 1e9:.0f}")
    print(f"first index of a billion: {best(lambda: list(islice(huge, 1))) * 1e3:.2f} ms")
    print(f"state_dict: {best(huge.state_dict, 1000) * 1e6:.2f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--batch-size", type=int, default=32)
    args = parser.parse_args()
    torch.set_num_threads(1)  # as in a worker
    drawn = np.random.default_rng(0).lognormal(np.log(120), 0.8, args.samples)
    lengths = drawn.clip(1, 1024).astype(np.int64)
    report_padding(lengths, args.batch_size)
    report_collate(lengths[: args.batch_size])
    report_shuffle(args.samples)


if __name__ == "__main__":
    main()
