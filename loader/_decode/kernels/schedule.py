"""Turns the operations of many images into a few kernel calls, and makes those calls."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace._core.decoder import Upload
from headrace._decode.kernels import tensors
from headrace._decode.kernels.kernel import Kernel, Op


class Call(NamedTuple):
    """One kernel, for some images of a batch."""

    kernel: Kernel
    own: list[NDArray[Any]]
    shared: tuple[Hashable, ...]
    rows: NDArray[np.int64] | None = None  # None stands for every image.


def reshaping(ops: Sequence[Op]) -> tuple[Hashable, ...]:
    """Images of one shape can share a batch if this is equal for their operations."""
    return tuple((op.kernel, op.shared) for op in ops if op.kernel.reshapes)


def schedule(programs: Sequence[Sequence[Op]]) -> list[Call]:
    """One call for all the images that are due the same kernel, in each image's own order."""
    if len(programs) == 1:
        return [_call([op]) for op in programs[0]]
    remaining = [iter(ops) for ops in programs]
    due: dict[tuple[Kernel, Hashable], dict[int, Op]] = {}
    calls: list[Call] = []
    rows: Sequence[int] = range(len(programs))
    while True:
        for row in rows:
            if op := next(remaining[row], None):
                due.setdefault((op.kernel, op.shared), {})[row] = op
        if not due:
            return calls
        # A kernel that reshapes waits until every image is due it.
        ops = due.pop(max(due, key=lambda key: (not key[0].reshapes, len(due[key]))))
        rows = sorted(ops)
        call = _call([ops[row] for row in rows])
        calls.append(call if len(rows) == len(programs) else call._replace(rows=np.array(rows)))


def run(
    images: Tensor, calls: Sequence[Call], upload: Upload | None = None, out: Tensor | None = None
) -> Tensor:
    """Never changes `images`. With `out`, the result is made there."""

    def tensor(array: NDArray[Any]) -> Tensor:
        return upload(torch.from_numpy(array)) if upload else torch.from_numpy(array)

    given = images.untyped_storage()
    for kernel, own, shared, rows in calls:
        if (
            out is not None
            and kernel is tensors.cast
            and (out.shape, out.dtype) == (images.shape, *shared)
        ):
            images = out.copy_(images)  # The rest can then work in place, in the CPU's cache.
            continue
        if (kernel.in_place or rows is not None) and images.untyped_storage() is given:
            images = images.clone()
        if rows is None:
            images = kernel.run(images, *map(tensor, own), *shared)
        else:
            index = tensor(rows)
            changed = kernel.run(images.index_select(0, index), *map(tensor, own), *shared)
            images.index_copy_(0, index, changed)
    return images if out is None or images is out else out.copy_(images)


def _call(ops: Sequence[Op]) -> Call:
    columns: Any = zip(*[op.own for op in ops], strict=True)
    own = [np.concatenate(c) if isinstance(c[0], np.ndarray) else np.array(c) for c in columns]
    return Call(ops[0].kernel, own, ops[0].shared)
