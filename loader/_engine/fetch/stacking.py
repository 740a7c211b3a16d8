"""Faster rules for `default_collate`, which give the same batches as torch's own."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info

from headrace._core import torch_private
from headrace.collate._memory import empty, is_dense

# Joining arrays copies them twice. For larger ones, that costs more than a tensor for each.
_MOST_ARRAY_BYTES = 16 * 1024
# Torch takes scalars of these types unchanged. It refuses or rounds some of the others.
_EXACT_SCALARS = frozenset(
    np.dtype(name).type
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
)
_traits = attrgetter("__class__", "dtype", "shape", "strides")


def faster(collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """An equivalent of `collate_fn`. It changes nothing for other code in the process."""
    return _collate if collate_fn is default_collate else collate_fn


def redirect() -> None:
    """In a worker process, make every `default_collate` stack straight into the batch's buffer.

    Torch's rule for tensors would create a file in /dev/shm for each one there.
    """
    torch_private.collate_rules.update(_rules())
    if torch_private.collate_rules.get(torch.Tensor) is torch_private.stock_tensor_rule:
        torch_private.collate_rules[torch.Tensor] = _stack_tensors


def stacks_as_torch_does() -> bool:
    """Whether the user has left the rule for tensors alone."""
    rule = torch_private.collate_rules.get(torch.Tensor)
    return rule is torch_private.stock_tensor_rule or rule is _stack_tensors


class _Rules(NamedTuple):
    """What follows from torch's table of rules, which a program may change at any time."""

    theirs: dict[Any, Callable[..., Any]]
    ours: dict[Any, Callable[..., Any]]
    # Of dict and tuple, those that no rule covers.
    containers: tuple[type, ...]


_latest = _Rules({}, {}, ())


def _collate(samples: Sequence[Any]) -> Any:
    """Torch asks several abstract classes about a container, in the time of a small stack."""
    global _latest
    if (known := _latest).theirs != (theirs := torch_private.collate_rules):
        containers = (kind for kind in (dict, tuple) if not issubclass(kind, (*theirs,)))
        known = _latest = _Rules(theirs.copy(), _rules(), (*containers,))
    rules = known.ours
    if type(samples) is list and samples and type(first := samples[0]) in known.containers:
        if type(first) is dict:
            return {key: _column([*map(itemgetter(key), samples)], rules) for key in first}
        if set(map(len, samples)) == {len(first)}:
            return [_column(column, rules) for column in zip(*samples, strict=False)]
    return torch_private.collate_by_rules(samples, collate_fn_map=rules)


def _column(values: Any, rules: dict[Any, Callable[..., Any]]) -> Any:
    rule = rules.get(type(values[0]), torch_private.collate_by_rules)
    if rule is torch_private.stock_tensor_rule and is_dense(values[0]) and not get_worker_info():
        return torch.stack(values)
    return rule(values, collate_fn_map=rules)


def _rules() -> dict[Any, Callable[..., Any]]:
    """The rules of `default_collate`, with ours for NumPy wherever the user has not set one."""
    rules = torch_private.collate_rules.copy()
    for kind, rule in rules.items():
        if rule is torch_private.stock_array_rule:
            rules[kind] = _stack_arrays
        elif rule is torch_private.stock_scalar_rule:
            rules[kind] = _stack_scalars
    return rules


def _stack_tensors(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if _has_own_dispatch(batch) or not (first.is_cpu and is_dense(first)):
        return torch_private.stock_tensor_rule(batch, collate_fn_map=collate_fn_map)
    # The batch takes the first sample's dtype, as in torch's workers.
    return torch.stack(tuple(batch), out=empty((len(batch), *first.shape), first.dtype))


def _has_own_dispatch(batch: Sequence[torch.Tensor]) -> bool:
    """Such a subclass may have no memory to copy from."""
    plain = torch.Tensor.__torch_dispatch__
    return torch.overrides.has_torch_function(batch) and any(
        getattr(type(each), "__torch_dispatch__", plain) is not plain for each in batch
    )


def _stack_arrays(batch: Sequence[NDArray[Any]], *, collate_fn_map: Any = None) -> Any:
    """Copy arrays that are alike into one tensor, where torch would first make one for each."""
    first = batch[0]
    tensor_rule = (collate_fn_map or {}).get(torch.Tensor)
    if _are_alike(batch) and tensor_rule in (torch_private.stock_tensor_rule, _stack_tensors):
        sample = torch.as_tensor(first)  # If torch refuses one of them, it refuses this one.
        if type(sample) is torch.Tensor and sample.is_cpu:  # A fake tensor has no memory.
            out = empty((len(batch), *first.shape), sample.dtype)
            # For short rows this is several times as fast as any of NumPy's ways to stack.
            rows: Iterable[Any] = (
                batch if first.flags.c_contiguous else map(np.ndarray.tobytes, batch)
            )
            ctypes.memmove(out.data_ptr(), b"".join(rows), out.nbytes)
            return out
    return torch_private.stock_array_rule(batch, collate_fn_map=collate_fn_map)


def _stack_scalars(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    kind = type(batch[0])
    if kind in _EXACT_SCALARS and set(map(type, batch)) == {kind}:
        values = np.fromiter(batch, kind, len(batch))
        # Torch passes each through a Python float, which can change the bits of a NaN.
        if not (kind is np.float32 and np.isnan(values).any()):
            return torch.tensor(values)
    return torch_private.stock_scalar_rule(batch, collate_fn_map=collate_fn_map)


def _are_alike(batch: Sequence[NDArray[Any]]) -> bool:
    """Whether these are small numeric arrays of one layout, which torch stacks contiguously."""
    first = batch[0]
    if not (
        type(first) in (np.ndarray, np.memmap)
        and first.dtype.kind in "biufc"
        and 0 < first.nbytes <= _MOST_ARRAY_BYTES
        # With more axes and other strides, torch may choose a channels-last batch.
        and (first.ndim <= 2 or first.strides == np.empty(first.shape, first.dtype).strides)
    ):
        return False
    try:
        return list(map(_traits, batch)).count(_traits(first)) == len(batch)
    except AttributeError:  # One of them is not an array.
        return False
