"""Writes arrays, tensors and plain values as bytes, and reads them back without running any code.

The bytes are the length of a JSON outline, the outline, and then each array's own bytes.
"""

import json
import struct
from typing import Any

import numpy as np
import torch

from headrace._cache.store import Bytes
from headrace.collate._memory import is_dense

_ALIGNMENT, _LENGTH = 64, struct.Struct("<Q")
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}


def encode(value: object) -> bytes:
    """Raises `TypeError` for a value that would not come back the same."""
    buffers: list[Any] = []
    end = 0

    def put(data: Any) -> list[int]:
        nonlocal end
        start, end = end, end + len(data) + -len(data) % _ALIGNMENT
        buffers.extend([data, bytes(end - start - len(data))])
        return [start, start + len(data)]

    def outline(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind in (tuple, list):
            return [kind.__name__, *map(outline, value)]
        if kind is dict:
            return ["dict", *(outline(item) for item in value.items())]
        if kind in (float, complex):
            return ["number", outline(np.array(value))]
        if kind is bytes:
            return ["bytes", put(value)]
        if isinstance(value, np.generic):
            return ["scalar", outline(np.array(value))]
        if kind in (np.ndarray, np.memmap) and value.dtype.kind in "biufcSUMm":
            order = _by_stride(value.strides)
            flat = np.ascontiguousarray(value.transpose(order)).reshape(-1).view(np.uint8)
            return ["array", put(flat), value.dtype.str, value.shape, order]
        if kind is torch.Tensor and value.is_cpu and is_dense(value) and not value.requires_grad:
            order = _by_stride(value.stride())
            dense = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
            dense.view([value.shape[axis] for axis in order]).copy_(value.permute(order))
            dtype = str(value.dtype).removeprefix("torch.")
            return ["tensor", put(dense.view(torch.uint8).numpy()), dtype, value.shape, order]
        raise TypeError(
            f"{kind.__module__}.{kind.__name__} cannot be stored: use numbers, text, bytes, "
            "numeric arrays, plain CPU tensors, and tuples, lists or dicts of them"
        )

    text = json.dumps(outline(value)).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % _ALIGNMENT)
    return b"".join([_LENGTH.pack(len(text)), text, *buffers])


def decode(data: Bytes) -> Any:
    """Its arrays and tensors lie in `data`."""
    end = _LENGTH.size + _LENGTH.unpack_from(data.data)[0]
    return _value(json.loads(data[_LENGTH.size : end].tobytes()), data[end:])


def _value(outline: Any, data: Bytes) -> Any:
    match outline:
        case ["tuple" | "list" as kind, *items]:
            return _SEQUENCES[kind](_value(item, data) for item in items)
        case ["dict", *items]:
            return dict(_value(item, data) for item in items)
        case ["number", array]:
            return _value(array, data).item()
        case ["scalar", array]:
            return _value(array, data)[()]
        case ["bytes", [start, end]]:
            return data[start:end].tobytes()
        case [kind, [start, end], dtype, shape, order]:
            stored, back = [shape[axis] for axis in order], np.argsort(order).tolist()
            if kind == "array":
                return np.ndarray(stored, dtype, data[start:end]).transpose(back)
            if start == end:
                return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
            flat = torch.from_numpy(data[start:end]).view(getattr(torch, dtype))
            return flat.view(stored).permute(back)
    return outline


def _by_stride(strides: tuple[int, ...]) -> list[int]:
    """The axes as they lie in memory. Later results can depend on that order."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
