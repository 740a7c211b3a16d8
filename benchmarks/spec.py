"""What is measured, as plain data.

Code is named by strings, so that the driver imports no loader, and each trial only its own.
"""

import itertools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Settings = dict[str, Any]


def grid(**choices: list[Any]) -> list[Settings]:
    """Every combination of the choices, starting with the first of each."""
    distinct = [dict.fromkeys(values) for values in choices.values()]
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*distinct)]


@dataclass(frozen=True)
class Contender:
    name: str
    build: str
    """`module:function` in `benchmarks.loaders`, called with the job, dataset and settings."""
    candidates: list[Settings] = field(default_factory=lambda: [{}])
    """Short trials choose among these. With none, it runs at the baseline's settings."""
    requires: str | None = None
    """The optional module without which it is skipped."""
    scale: int = 1
    """How many times the job's samples its epoch has."""

    @property
    def ours(self) -> bool:
        return self.name.startswith("headrace")


@dataclass(frozen=True)
class Job:
    """One epoch's work, the same for every contender."""

    dataset: str
    """`module:factory` in `benchmarks`, called with the job."""
    samples: int
    batch_size: int
    device: str = "cpu"
    """Where the first field of each batch must end up."""
    id_field: int | str = 1
    """The field of a batch whose rows start with their sample's index."""
    recipe: str | None = None
    """For images, the augmentation."""
    side: int = 224
    """For images, their height and width in a batch."""
    photos: Literal["ordinary", "12-megapixel"] | None = None
    """Which JPEGs it reads, if any."""
    variant: str = ""
    """Which of its kinds the dataset is to make, such as a format."""
    folder: Path | None = None
    """Where those are laid out."""


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    job: Job
    contenders: list[Contender]
    """The first is the baseline."""
