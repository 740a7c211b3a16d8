"""Pickles an object with its CPU tensors set aside, so that their bytes can go another way.

They keep their strides and aliasing, and bring only the bytes that they need.
"""

import ctypes
import io
import itertools
import math
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from headrace._core.scoped import call_with
from headrace._engine.transport.memory import SMALL_BYTES, Block, Bytes, tensor_over
from headrace.collate._memory import is_dense

# An extent is a range of memory to send, as its address and length.
Extent = tuple[int, int]
# This describes a tensor by the number of its extent, and its dtype, storage offset, shape and
# strides. If the strides are None, the tensor is contiguous and fills the extent.
Strided = tuple[int, torch.dtype, int, tuple[int, ...], tuple[int, ...] | None]

# Sending this many unused bytes is cheaper than cutting them out.
_SLACK_BYTES = 256 * 1024
# An extent starts at a multiple of this, so that a view of any dtype has a whole storage offset.
_WIDEST_ELEMENT = 16
# A `Put` takes the address and length of some bytes, and adds them to the message.
Put = Callable[[int, int], Block]
# A packed message is its pickle, the bytes of its tensors, and a view of those for each tensor.
# This and its parts are plain tuples, which pickle faster than named ones.
Packet = tuple[Block, list[Block], list[Strided]]

_SHORT_PICKLE_BYTES = 4096
# A tensor is copied out of a buffer that it shares with one this many times its size, so that
# keeping the small one does not keep the large one.
_SMALL_SHARE = 8
# A subclass of `Tensor` that defines one of these needs its own way of pickling.
_HOOKS = {"__reduce_ex__", "__getstate__", "__setstate__", "__slots__", "__torch_dispatch__"}

# While a message is unpickled, this holds its tensors, which the pickle refers to by number.
_unpacking: ContextVar[Sequence[torch.Tensor]] = ContextVar("unpacking", default=())


def inline(address: int, nbytes: int) -> Block:
    """The `Put` for bytes that travel through the socket."""
    if nbytes < 2**31:  # `string_at` takes the length as a C int.
        return ctypes.string_at(address, nbytes)
    return bytes((ctypes.c_char * nbytes).from_address(address))


def pack(message: object, put: Put = inline) -> Packet:
    """Turn `message` into plain data, with the bytes of its tensors wherever `put` puts them."""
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
    extents, views = lay_out(pickler.tensors)
    return block, [put(*extent) for extent in extents], views


def unpack(packet: Packet, buffers: Mapping[int, Bytes], copy: bool = False) -> Any:
    """Rebuild a message. Its large tensors are views of `buffers`, unless `copy` is set."""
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
    if isinstance(body, bytes):
        return call_with(_unpacking, tensors, pickle.loads, body)
    identity, start, nbytes = body
    return call_with(_unpacking, tensors, pickle.loads, buffers[identity][start : start + nbytes])


def _open(
    block: Block,
    shape: Sequence[int],
    dtype: torch.dtype,
    buffers: Mapping[int, Bytes],
    least: float,
) -> torch.Tensor:
    """A tensor with the block's bytes. It is a copy if there are fewer than `least` of them."""
    data: bytes | Bytes
    if isinstance(block, bytes):
        data = block
    else:
        identity, offset, nbytes = block
        if nbytes >= least:
            return tensor_over(buffers[identity], offset, shape, dtype)
        data = buffers[identity][offset : offset + nbytes]
    if not len(data):
        return torch.empty(shape, dtype=dtype, device="cpu")
    # An ordinary tensor would free its memory under a NumPy view, when it is put on a queue.
    return tensor_over(np.frombuffer(data, np.uint8).copy(), 0, shape, dtype)


class _Pickler(ForkingPickler):
    """Collects CPU tensors in `tensors`. Other values go through multiprocessing's reducers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self._latest: object = None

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
            if value.is_quantized:  # The reducer of multiprocessing would lose the scale.
                return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        elif issubclass(kind, torch.Tensor) and self._only_adds_attributes(kind):
            if value.is_cpu and is_dense(value) and not value.requires_grad:
                return _subclass_tensor, (value.as_subclass(torch.Tensor), kind, vars(value))
        # Sparse, nested and quantized tensors and other subclasses reduce to their storages.
        elif kind is torch.UntypedStorage and value.device.type == "cpu":
            self.tensors.append(torch.empty(0, dtype=torch.uint8, device="cpu").set_(value))
            return _whole_storage, (len(self.tensors) - 1,)
        return NotImplemented

    def _only_adds_attributes(self, kind: type) -> bool:
        """Whether a subclass adds no more than attributes to a tensor, as torchvision's do."""
        own = itertools.takewhile(lambda base: base is not torch.Tensor, kind.__mro__)
        return kind not in self.dispatch_table and all(_HOOKS.isdisjoint(vars(k)) for k in own)

    def culprit(self) -> str:
        """Name the value that was being pickled, for an error message."""
        return getattr(self._latest, "__qualname__", f"a {type(self._latest).__qualname__} object")


def _tensor(number: int, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor = _unpacking.get()[number]
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _subclass_tensor(
    tensor: torch.Tensor, kind: type[torch.Tensor], state: dict[str, object]
) -> torch.Tensor:
    instance = tensor.as_subclass(kind)
    vars(instance).update(state)
    return instance


def _whole_storage(number: int) -> torch.UntypedStorage:
    return _unpacking.get()[number].untyped_storage()


def lay_out(tensors: list[torch.Tensor]) -> tuple[list[Extent], list[Strided]]:
    """Return the extents to send, and a view for each tensor.

    This may replace some of `tensors` with copies. The extents are valid while that list is alive.
    """
    sharing: dict[torch.UntypedStorage, list[int]] = {}
    for number, tensor in enumerate(tensors):
        sharing.setdefault(tensor.untyped_storage(), []).append(number)

    extents: list[Extent] = []
    views: dict[int, Strided] = {}

    def send(members: list[int], start: int, end: int) -> None:
        for number in members:
            tensor = tensors[number]
            offset = max(0, int(tensor.storage_offset()) - start // tensor.element_size())
            views[number] = len(extents), tensor.dtype, offset, tuple(tensor.shape), tensor.stride()
        extents.append((tensors[members[0]].untyped_storage().data_ptr() + start, end - start))

    for storage, members in sharing.items():
        tensor = tensors[members[0]]
        if len(members) == 1 and tensor.nbytes == storage.nbytes() and _is_in_order(tensor):
            views[members[0]] = len(extents), tensor.dtype, 0, tuple(tensor.shape), None
            extents.append((tensor.data_ptr(), tensor.nbytes))
            continue
        if not _is_wasteful(storage.nbytes(), members, tensors):
            send(members, 0, storage.nbytes())
            continue
        # These may be rows of a whole dataset, which must not be sent with every batch.
        for cluster, start, end in _clusters(members, tensors):
            if not _is_wasteful(end - start, cluster, tensors):
                send(cluster, start, end)
                continue
            for number in cluster:
                tensors[number] = tensors[number].detach().clone()
                send([number], 0, tensors[number].nbytes)
    return extents, [views[number] for number in range(len(tensors))]


def _is_in_order(tensor: torch.Tensor) -> bool:
    # `is_contiguous` lets an axis of one element have any stride.
    return tensor.is_contiguous() and min(tensor.shape, default=2) > 1


def _is_wasteful(nbytes: int, members: list[int], tensors: list[torch.Tensor]) -> bool:
    """Whether `nbytes` is far more than the tensors numbered in `members` need."""
    return nbytes > _SLACK_BYTES and (
        nbytes - _SLACK_BYTES > 4 * sum(tensors[number].nbytes for number in members)
    )


def _clusters(
    members: list[int], tensors: list[torch.Tensor]
) -> Iterator[tuple[list[int], int, int]]:
    """Groups of views that overlap, with the range of bytes that each group covers."""
    cluster: list[int] = []
    start = end = 0
    for first, last, number in sorted((*_reach(tensors[n]), n) for n in members):
        if cluster and first >= end:
            yield cluster, start, end
            cluster = []
        if not cluster:
            start = first - first % _WIDEST_ELEMENT
        cluster.append(number)
        end = max(end, last)
    yield cluster, start, end


def _reach(tensor: torch.Tensor) -> tuple[int, int]:
    """The range of its storage's bytes that a tensor touches."""
    if not tensor.numel():
        return 0, 0
    first = int(tensor.storage_offset())
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.element_size(), (first + reach + 1) * tensor.element_size()
