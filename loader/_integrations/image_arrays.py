"""Reads CIFAR and MNIST straight from their arrays.

Their `__getitem__` only wraps a row in a PIL image and transforms it. For images this small, that
image and the deferred tensor cost more than all of the pixels' arithmetic.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset
from torchvision.datasets import CIFAR10, MNIST

from headrace._decode import recording
from headrace._decode.lazy_image import LazyImage
from headrace._decode.program import Program
from headrace._decode.transforms.compile import Step, compile_steps
from headrace._decode.transforms.run import Ending, Run

Label = Callable[[Any], Any]


class _Rows:
    """Gives the dataset's samples, with a bare program in place of each tensor."""

    def __init__(self, pixels: torch.Tensor, label: Label, steps: list[Step]) -> None:
        self._pixels, self._label = pixels, label
        self._steps, self._ending = Ending.split(steps)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        current, pixels = recording.current(), self._pixels[index]
        assert current is not None
        channels, height, width = pixels.shape
        program = Program(pixels, channels, channels, height, width)
        image = Run(current).record(self._steps, program, self._ending)
        if type(image) is Program and image.pil:
            image = LazyImage(image, {})
        return image, self._label(index)


def stand_in(dataset: Any) -> Any:
    """What to read one batch from. It is `dataset` if any code of the user's would have to run."""
    if type(dataset) is Subset:
        inner = stand_in(dataset.dataset)
        return dataset if inner is dataset.dataset else Subset(inner, dataset.indices)
    if (columns := _columns(dataset)) is None or dataset.target_transform is not None:
        return dataset
    steps = list(compile_steps(dataset.transform))
    return _Rows(*columns, steps) if all(step.is_planned for step in steps) else dataset


def _columns(dataset: Any) -> tuple[torch.Tensor, Label] | None:
    """The images as (N, C, H, W), and the labels. Users replace `data` with all sorts of things."""
    if _reads_as(dataset, CIFAR10) and _holds_rgb_bytes(dataset.data):
        return torch.from_numpy(dataset.data).permute(0, 3, 1, 2), dataset.targets.__getitem__
    if _reads_as(dataset, MNIST) and _holds_grey_bytes(dataset.data):
        return dataset.data[:, None], lambda index: int(dataset.targets[index])
    return None


def _reads_as(dataset: Any, kind: type) -> bool:
    """Whether its samples come from the method that torchvision wrote for `kind`."""
    if not isinstance(dataset, kind) or hasattr(dataset, "__getitems__"):
        return False
    if not vars(dataset).keys() >= {"data", "targets", "transform"}:  # A property may vary.
        return False
    method = getattr(type(dataset), "__getitem__", None)
    is_unpatched = getattr(method, "__globals__", {}).get("__name__") == kind.__module__
    return is_unpatched and method is vars(kind)["__getitem__"]


def _holds_rgb_bytes(data: object) -> bool:
    if type(data) is not np.ndarray or data.dtype != np.uint8 or data.shape[3:] != (3,):
        return False
    return data.flags.writeable and min(data.strides) > 0  # Torch can share no other array.


def _holds_grey_bytes(data: object) -> bool:
    return (
        type(data) is torch.Tensor and (data.dtype, data.ndim) == (torch.uint8, 3) and data.is_cpu
    )
