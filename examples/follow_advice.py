"""Starts from a slow loader, and follows the advice that `stats()` gives.

python examples/follow_advice.py
"""

import re
import time

import torch
from torch.utils.data import Dataset

from headrace import DataLoader


class NetworkDisk(Dataset):
    """Each read waits 5 ms."""

    def __len__(self) -> int:
        return 640

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.005)
        return torch.full((256,), float(index))


def main() -> None:
    options: dict[str, int] = {}
    rates = []
    for _ in range(5):
        loader = DataLoader(NetworkDisk(), batch_size=16, **options)
        for _ in loader:
            time.sleep(0.01)  # a training step, while the GPU works
        stats = loader.stats()
        rates.append(stats.samples_per_second)
        print(f"With {options or 'the defaults'}:\n{stats}\n")
        # A person would read the advice. This picks out the setting that it names.
        advised = re.search(r"(item_concurrency|num_workers)=(\d+)", stats.advice)
        if advised is None:
            break
        options[advised[1]] = int(advised[2])
    print(f"{rates[-1] / rates[0]:.1f} times as fast as at the start")


if __name__ == "__main__":
    main()
