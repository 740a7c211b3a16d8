"""The job that every contender does, and the files that it reads."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WEIGHTS = (0.6, 0.3, 0.1)
LENGTH, BATCH_SIZE = 2048, 8

Document = dict[str, NDArray[np.uint16]]


class TokenFile:
    """Tokenized documents in a memory-mapped file. It costs so little that the loader shows."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def write(cls, path: Path, count: int, seed: int) -> "TokenFile":
        """Lengths are log-normal, with a median of 300 tokens and at most 8,192."""
        rng = np.random.default_rng(seed)
        lengths = rng.lognormal(np.log(300), 1.0, count).clip(1, 8192).astype(np.int64)
        np.save(path.with_suffix(".bounds.npy"), np.concatenate([[0], lengths.cumsum()]))
        np.save(path.with_suffix(".npy"), rng.integers(50_000, size=lengths.sum(), dtype=np.uint16))
        return cls(path)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Document:
        return {"input_ids": self._tokens[self._bounds.item(index) : self._bounds.item(index + 1)]}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return TokenFile, (self.path,)

    @cached_property
    def _tokens(self) -> NDArray[np.uint16]:
        return np.asarray(np.load(self.path.with_suffix(".npy"), mmap_mode="r"))

    @cached_property
    def _bounds(self) -> NDArray[np.int64]:
        return np.asarray(np.load(self.path.with_suffix(".bounds.npy"), mmap_mode="r"))


@dataclass(frozen=True)
class Job:
    """Shuffle each file, mix them without end, pack the documents and batch the sequences."""

    files: list[TokenFile]
    window: int | None  # files are read in order and shuffled in windows, or else read at random
    workers: int
