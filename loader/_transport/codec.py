"""Pickles an object with its CPU tensors set aside, so that their bytes can go another way."""

import ctypes
import io
import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from headrace._transport.layout import View, lay_out
from headrace._transport.memory import SMALL_BYTES, Block, Bytes, tensor_over
from headrace.collate._memory import is_dense

Put = Callable[[int, int], Block]
# The pickle, the tensors' storages, and the tensors. Plain data, which pickles quickly.
Packet = tuple[Block, list[Block], list[View]]

_SHORT_PICKLE_BYTES = 4096
# A tensor is also small beside one that is this many times its size.
_SMALL_SHARE = 8
_HOOKS = {"__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__torch_dispatch__"}

_unpacking: ContextVar[list[torch.Tensor]] = ContextVar("unpacking")


def inline(address: int, nbytes: int) -> Block:
    if nbytes < 2**31:  # `string_at` takes the length as a C int
        return ctypes.string_at(address, nbytes)
    return bytes((ctypes.c_char * nbytes).from_address(address))


def pack(message: Any, put: Put = inline) -> Packet:
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(message)
    except Exception as error:
        raise pickle.PicklingError(f"cannot pickle {pickler.culprit()}: {error}") from error
    block: Block = (body := file.getvalue())
    if len(body) > _SHORT_PICKLE_BYTES and put is not inline:
        block = put(np.frombuffer(body, np.uint8).ctypes.data, len(body))
    if not pickler.tensors:
        return block, [], []
    spans, views = lay_out(pickler.tensors)
    return block, [put(*span) for span in spans], views


def unpack(packet: Packet, buffers: Mapping[int, Bytes], copy: bool = False) -> Any:
    body, blocks, views = packet
    storages: dict[int, torch.UntypedStorage] = {}
    tensors = []
    shared = [block[2] for block in blocks if not isinstance(block, bytes)]
    least = math.inf if copy else max(SMALL_BYTES, max(shared, default=0) / _SMALL_SHARE)
    for number, dtype, offset, shape, strides in views:
        block = blocks[number]
        if strides is None:
            tensors.append(_open(block, shape, dtype, buffers, least))
            continue
        if number not in storages:
            nbytes = len(block) if isinstance(block, bytes) else block[2]
            storages[number] = _open(block, [nbytes], torch.uint8, buffers, least).untyped_storage()
        tensor = torch.empty(0, dtype=dtype, device="cpu")
        tensors.append(tensor.set_(storages[number], offset, shape, strides))
    token = _unpacking.set(tensors)
    try:
        if isinstance(body, bytes):
            return pickle.loads(body)
        identity, start, nbytes = body
        return pickle.loads(buffers[identity][start : start + nbytes].data)
    finally:
        _unpacking.reset(token)


def _open(
    block: Block,
    shape: Sequence[int],
    dtype: torch.dtype,
    buffers: Mapping[int, Bytes],
    least: float,
) -> torch.Tensor:
    """A view of the buffer, or a copy if it has fewer than `least` bytes."""
    if isinstance(block, bytes):
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        ctypes.memmove(tensor.data_ptr(), block, len(block))
        return tensor
    identity, offset, nbytes = block
    tensor = tensor_over(buffers[identity], offset, shape, dtype)
    return tensor.clone() if nbytes < least else tensor


class _Pickler(ForkingPickler):
    """Multiprocessing's pickler, so that registered reducers apply, less torch's CPU sharing."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._latest: Any = None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is not type or "<locals>" in value.__qualname__:
            self._latest = value
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if value.is_cpu and is_dense(value) and value.is_leaf:
                lazy = value.is_conj() or value.is_neg()
                self.tensors.append(value.resolve_conj().resolve_neg() if lazy else value)
                number = len(self.tensors) - 1
                return _tensor, (number, kind is not torch.Tensor, value.requires_grad)
            if value.is_quantized:  # multiprocessing's reducer would lose the scale
                return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        elif issubclass(kind, torch.Tensor) and self._is_only_a_label(kind):
            if value.is_cpu and is_dense(value) and not value.requires_grad:
                return _labelled, (value.as_subclass(torch.Tensor), kind, vars(value))
        # Sparse, nested and quantized tensors and other subclasses reduce to their storages.
        elif kind is torch.UntypedStorage and value.device.type == "cpu":
            self.tensors.append(torch.empty(0, dtype=torch.uint8, device="cpu").set_(value))
            return _whole_storage, (len(self.tensors) - 1,)
        return NotImplemented

    def _is_only_a_label(self, kind: type) -> bool:
        """Whether a subclass adds no more than attributes to a tensor, as torchvision's do."""
        own = kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        return kind not in self.dispatch_table and all(_HOOKS.isdisjoint(vars(k)) for k in own)

    def culprit(self) -> str:
        return getattr(self._latest, "__qualname__", f"a {type(self._latest).__qualname__} object")


def _tensor(number: int, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor = _unpacking.get()[number]
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _labelled(tensor: torch.Tensor, kind: type[torch.Tensor], state: dict[str, Any]) -> Any:
    labelled = tensor.as_subclass(kind)
    vars(labelled).update(state)
    return labelled


def _whole_storage(number: int) -> torch.UntypedStorage:
    return _unpacking.get()[number].untyped_storage()
