"""Follows each piece of advice that `stats()` can give, and measures what that gains.

Run `python -m benchmarks.advice [case ...]`. A case fails if its loader does not get the advice, or
if following it gains less than a tenth. Where the advice names a setting, the case takes it as is.
"""

import argparse
import ast
import io
import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info
from torchvision.transforms import v2

from benchmarks.synthetic import Awaits, Costs, compute
from headrace import DataLoader, ImageDecoder, StatefulDataLoader, cached
from headrace._stats.advice import CURES

LEAST_GAIN = 1.1
Keywords = dict[str, Any]


@dataclass(frozen=True)
class Case:
    before: Keywords
    # What to change besides the setting that the advice names.
    change: Keywords = field(default_factory=dict)
    step: float = 0.0  # The training step sleeps this long, as if a GPU worked.
    epochs: int = 1
    needs_gpu: bool = False


class Shards(IterableDataset[int]):
    """256 items, in shards that are dealt out to the workers."""

    def __init__(self, shards: int, load: Callable[[int], int]) -> None:
        self.shards, self.load = shards, load

    def __iter__(self) -> Iterator[int]:
        info = get_worker_info()
        for shard in range(self.shards)[
            slice(info.id, None, info.num_workers) if info else slice(None)
        ]:
            yield from map(self.load, range(shard, 256, self.shards))


class Cursor(IterableDataset[int]):
    """A cheap stream with a large state, as one with a shuffle buffer has."""

    def __init__(self) -> None:
        self.state = {"buffer": [str(number) for number in range(50_000)]}

    def __iter__(self) -> Iterator[int]:
        return iter(range(2048))

    def state_dict(self) -> dict[str, list[str]]:
        return self.state

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self.state = state


class Weighted:
    """A sampler that draws `size` indices at a time."""

    def __init__(self, size: int) -> None:
        self.size, self.weights = size, torch.rand(20_000)

    def __iter__(self) -> Iterator[int]:
        for _ in range(2048 // self.size):
            yield from torch.multinomial(self.weights, self.size, replacement=True).tolist()


class Uneven(Costs):
    def __getitem__(self, index: int) -> int:
        time.sleep(0.15 if index % 256 == 255 else 0)
        return index


class Photos(Dataset[Any]):
    """JPEGs of 500 by 375 pixels, as their bytes or through `transform`."""

    def __init__(self, transform: Callable[[Any], Any] | None = None) -> None:
        self.transform, self.files = transform, []
        for seed in range(256):
            coarse = np.random.default_rng(seed).integers(0, 256, (94, 125, 3), np.uint8)
            Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG")
            self.files.append(file.getvalue())

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Any:
        if self.transform is None:
            return self.files[index]
        return self.transform(Image.open(io.BytesIO(self.files[index])).convert("RGB"))


@cached
def slow_reader(data: bytes) -> int:
    compute(0.002)
    return len(data)


class Decoded(Costs):
    def __init__(self) -> None:
        super().__init__(256)

    def __getitem__(self, index: int) -> int:
        return slow_reader(bytes(index))


def read(*arguments: int) -> int:
    time.sleep(0.004)
    return arguments[-1]


def boxes(samples: list[int]) -> list[torch.Tensor]:
    return list(torch.zeros(2000, 4).unbind())


def heavy(*arguments: Any) -> Any:
    compute(0.004)
    return arguments[-1]


def heavy_collate(samples: list[Any]) -> Any:
    return default_collate([heavy(sample) for sample in samples])


def cases() -> dict[str, Callable[[], Case]]:
    """One for each entry of `CURES`."""
    crop = v2.Compose([v2.RandomResizedCrop(224), v2.PILToTensor()])
    centre = v2.Compose([v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()])
    two, on_gpu = {"num_workers": 2}, {"num_workers": 2, "device": "cuda"}
    staged = ImageDecoder(crop, backend="dali")
    threaded = {"item_concurrency": 2, **two}
    large = torch.zeros(3, 1024, 1024)
    return {
        "workers": lambda: Case({"dataset": Costs(512, cpu=0.002)}),
        "no workers": lambda: Case({"dataset": range(2**15), **two}),
        "processes": lambda: Case(
            {"dataset": Costs(512, cpu=0.002), "worker_type": "thread", **two}
        ),
        "persistent": lambda: Case({"dataset": Costs(32, cpu=1e-4), **two}, epochs=20),
        "threads": lambda: Case({"dataset": Costs(256, wait=0.004)}),
        "tasks": lambda: Case({"dataset": Awaits(256, wait=0.004)}),
        "prefetch": lambda: Case({"dataset": Uneven(1024), **two}, step=0.005),
        "keys": lambda: Case(
            {"dataset": Shards(1, read)},
            {"dataset": Shards(1, int), "transform": read, "item_concurrency": 8},
        ),
        "shards": lambda: Case({"dataset": Shards(1, heavy), **two}, {"dataset": Shards(2, heavy)}),
        "sampler": lambda: Case(
            {"dataset": range(20_000), "sampler": Weighted(1)}, {"sampler": Weighted(1024)}
        ),
        "snapshots": lambda: Case({"dataset": Cursor(), "seed": 0, "num_workers": 1}),
        "tensors": lambda: Case(
            {"dataset": Costs(512, cpu=3e-4), "collate_fn": boxes, **two},
            {"collate_fn": lambda samples: torch.stack(boxes(samples))},
        ),
        "early collate": lambda: Case(
            {"dataset": Photos(), "decode": crop, "collate_fn": heavy_collate, **threaded},
            {"transform": heavy, "collate_fn": None},
            epochs=2,
        ),
        "decode": lambda: Case({"dataset": Photos(crop), **two}, epochs=4),
        "cached": lambda: Case({"dataset": Decoded(), **two}, epochs=4),
        "cache": lambda: Case({"dataset": Photos(), "decode": centre, **two}, epochs=6),
        "decode in workers": lambda: Case(
            {"dataset": Photos(), "decode": staged, **two},
            {"decode": ImageDecoder(crop)},
            epochs=4,
        ),
        "gpu": lambda: Case({"dataset": Photos(), "decode": crop, **two}, epochs=8, needs_gpu=True),
        "bytes": lambda: Case(
            {"dataset": [large] * 256, **on_gpu, "num_workers": 8},
            {"dataset": [large.byte()] * 256},
            needs_gpu=True,
        ),
    }


def run(case: Case, keywords: Keywords) -> tuple[float, str]:
    """Seconds by the wall clock, and the advice."""
    kind: Any = StatefulDataLoader if "seed" in keywords else DataLoader
    with kind(batch_size=8, **keywords) as loader:
        began = time.perf_counter()
        for _ in itertools.chain(*[loader] * case.epochs):
            if case.step:
                time.sleep(case.step)
        return time.perf_counter() - began, loader.stats().advice


def setting_in(advice: str, name: str) -> Keywords | None:
    """The setting that the cure names, if any. None if the advice lacks the cure."""
    found = re.search(r"\d+".join(map(re.escape, re.split(r"{\w+}", CURES[name]))), advice)
    if found is None:
        return None
    named = re.findall(r'try (\w+)=(\d+|True|"\w+")', found[0])
    return {option: ast.literal_eval(value) for option, value in named}


def follow(name: str, case: Case, rounds: int) -> bool:
    _, advice = run(case, case.before)  # This also imports what the case needs.
    if (setting := setting_in(advice, name)) is None:
        print(f"{name:<19}FAILED, as the advice was: {advice}")
        return False
    after = case.before | setting | case.change
    gain = statistics.median(run(case, case.before)[0] / run(case, after)[0] for _ in range(rounds))
    verdict = "" if gain >= LEAST_GAIN else "  FAILED"
    print(f"{name:<19}{gain:5.2f} times as fast  {setting or ''}{verdict}", flush=True)
    return gain >= LEAST_GAIN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of: {', '.join(CURES)}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CURES):
        parser.error(f"there is no case {min(unknown)!r}")
    torch.set_num_threads(1)
    passed = []
    for name in args.cases or CURES:
        case = cases()[name]()
        if case.needs_gpu and not torch.cuda.is_available():
            print(f"{name:<19}not run: it needs a GPU")
        else:
            passed.append(follow(name, case, args.rounds))
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
