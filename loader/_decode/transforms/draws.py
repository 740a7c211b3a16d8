"""Random numbers, taken from torch's generator exactly as torchvision takes them."""

import threading
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import torch


class Draws:
    """Torchvision's `get_params` cannot be given a generator, and takes several times as long."""

    def __init__(self, source: Callable[[], torch.Generator | None]) -> None:
        """`source` is asked for the generator at the first draw. None is the global one."""
        self._source = source
        self._number, self._whole = _scratch(threading.get_ident(), torch.get_default_dtype())

    @cached_property
    def _generator(self) -> torch.Generator | None:
        return self._source()

    def uniform(self, low: float, high: float) -> float:
        return self._number.uniform_(low, high, generator=self._generator).item()

    def chance(self, probability: float, inclusive: bool = False) -> bool:
        """Torchvision compares in the default dtype, in which a tie can be common."""
        drawn, limit = self.uniform(0, 1), _rounded(probability, self._number.dtype)
        return drawn <= limit if inclusive else drawn < limit

    def aspect(self, ratio: Sequence[float]) -> float:
        low, high = _logarithms(self._number.dtype, *ratio)
        return self._number.uniform_(low, high, generator=self._generator).exp_().item()

    def up_to(self, most: int) -> int:
        return int(self._whole.random_(0, most + 1, generator=self._generator))

    def permutation(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator, device="cpu").tolist()

    def noise(self, *shape: int) -> torch.Tensor:
        noise = torch.empty(shape, dtype=torch.float32, device="cpu")
        return noise.normal_(generator=self._generator)


@lru_cache(maxsize=1024)
def _scratch(thread: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """A real and a whole number to draw into. Making them would take longer than most draws."""
    with torch.inference_mode(False):
        return torch.empty(1, dtype=dtype, device="cpu"), torch.empty(
            (), dtype=torch.int64, device="cpu"
        )


@lru_cache(maxsize=64)
def _rounded(number: float, dtype: torch.dtype) -> float:
    return torch.tensor(number, dtype=dtype, device="cpu").item()


@lru_cache(maxsize=64)
def _logarithms(dtype: torch.dtype, *ratio: float) -> list[float]:
    return torch.tensor(ratio, dtype=dtype, device="cpu").log().tolist()
