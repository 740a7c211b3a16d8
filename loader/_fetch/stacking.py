"""Makes `default_collate` in a worker process stack straight into the batch's buffer."""

from collections.abc import Sequence
from typing import Any

import torch

from headrace import _torch
from headrace.collate._memory import empty, is_dense


def redirect() -> None:
    """For a worker process. Torch's rule there would create a file in /dev/shm for each tensor."""
    if _torch.collate_rules.get(torch.Tensor) is _torch.stock_tensor_rule:
        _torch.collate_rules[torch.Tensor] = _stack


def stacks_as_torch_does() -> bool:
    return _torch.collate_rules.get(torch.Tensor) in (_torch.stock_tensor_rule, _stack)


def _stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if not (first.is_cpu and is_dense(first)):
        return _torch.stock_tensor_rule(batch, collate_fn_map=collate_fn_map)
    # The first sample's dtype, as in torch's workers.
    return torch.stack(tuple(batch), out=empty((len(batch), *first.shape), first.dtype))
