"""Named inputs, as a caller gives them and as DALI takes them."""

import os
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace._images.codecs.files import read_bytes


def check_inputs(inputs: Mapping[str, Any], names: Sequence[str]) -> None:
    right = f"The inputs are {', '.join(names)}."
    problems = [f"unknown input {name!r}" for name in inputs if name not in names]
    problems += [f"missing input {name!r}" for name in names if name not in inputs]
    if problems:
        raise TypeError(f"{', '.join(problems)}. {right}")
    for name, values in inputs.items():
        if not isinstance(values, Sized) or isinstance(values, str | bytes | os.PathLike):
            raise TypeError(
                f"input {name!r} must be a list, with an entry for each sample. {right}"
            )
    lengths = {name: len(values) for name, values in inputs.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the inputs must have equal lengths, not {lengths}. {right}")
    if not any(lengths.values()):
        raise ValueError(f"the batch is empty. {right}")


def as_array(value: Any) -> NDArray[Any]:
    """A path stands for its file. Python's numbers get the 32 bits that DALI's arguments need."""
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if isinstance(value, np.ndarray | np.generic):
        return np.array(value, order="C")
    if (data := read_bytes(value)) is not None:
        return np.frombuffer(data, np.uint8)
    kind = np.asarray(value).dtype.kind
    if kind not in "bif":
        raise TypeError(f"an input must be bytes, a path, numbers or an array, not {value!r}")
    narrow: NDArray[Any] = np.array(value, {"b": np.bool_, "i": np.int32, "f": np.float32}[kind])
    if kind == "i" and not np.array_equal(narrow, value):
        raise OverflowError(f"{value!r} does not fit 32 bits: pass a NumPy array")
    return narrow
