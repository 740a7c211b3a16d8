"""Random numbers, taken from torch's generator exactly as torchvision takes them."""

from collections.abc import Sequence
from functools import lru_cache

import torch


class Draws:
    """Torchvision's `get_params` cannot be given a generator, and takes several times as long."""

    def __init__(self, generator: torch.Generator | None) -> None:
        self._generator = generator
        self._number = torch.empty(1, device="cpu")
        self._whole = torch.empty((), dtype=torch.int64, device="cpu")

    def uniform(self, low: float, high: float) -> float:
        return self._number.uniform_(low, high, generator=self._generator).item()

    def chance(self, probability: float) -> bool:
        return self.uniform(0, 1) < probability

    def aspect(self, ratio: Sequence[float]) -> float:
        low, high = _logarithms(*ratio)
        return self._number.uniform_(low, high, generator=self._generator).exp_().item()

    def up_to(self, most: int) -> int:
        return int(self._whole.random_(0, most + 1, generator=self._generator))

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator, device="cpu").tolist()

    def noise(self, *shape: int) -> torch.Tensor:
        noise = torch.empty(shape, dtype=torch.float32, device="cpu")
        return noise.normal_(generator=self._generator)


@lru_cache(maxsize=64)
def _logarithms(*ratio: float) -> list[float]:
    return torch.tensor(ratio, device="cpu").log().tolist()
