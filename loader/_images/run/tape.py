"""What a `collate_fn` has done to whole batches of images, as MixUp does, and its replay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torchvision import tv_tensors

from headrace.collate._walk import replace


@dataclass(frozen=True)
class Slot:
    """Stands for the result of a step, or for one row of it."""

    number: int
    row: int | None = None
    tv_image: bool = False


class Step(NamedTuple):
    """A method of a tensor and its arguments, or no method and the number of a plan's column."""

    method: str | None
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def replay(steps: Sequence[Step], columns: Sequence[Tensor], results: list[Any]) -> None:
    """Adds each step's result to `results`."""
    for step in steps:
        method, arguments, keywords = filled(step, results)
        if method is None:
            results.append(columns[arguments[0]])
        else:
            results.append(getattr(Tensor, method)(*arguments, **keywords))


def filled(data: Any, results: Sequence[Tensor]) -> Any:
    def value(slot: Slot) -> Tensor:
        images = results[slot.number] if slot.row is None else results[slot.number][slot.row]
        return images.as_subclass(tv_tensors.Image) if slot.tv_image else images

    return replace(data, Slot, value, objects=True)
