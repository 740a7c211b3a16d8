"""Datasets whose samples compute or wait for a given time."""

import asyncio
import time
from typing import Any

from torch.utils.data import Dataset


def compute(seconds: float) -> None:
    """Use this much CPU time, and hold the GIL."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


class Costs(Dataset[int]):
    def __init__(self, length: int, *, cpu: float = 0.0, wait: float = 0.0) -> None:
        self.length, self.cpu, self.wait = length, cpu, wait

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        if self.wait:
            time.sleep(self.wait)
        if self.cpu:
            compute(self.cpu)
        return index


class Awaits(Costs):
    async def __getitem__(self, index: int) -> int:
        await asyncio.sleep(self.wait)
        return index
