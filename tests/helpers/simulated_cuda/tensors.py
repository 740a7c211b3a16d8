"""Tensors on a simulated device: CPU tensors whose storage carries a `Block`."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_cuda.streams import Block, current_stream, index_of, machine

aten = torch.ops.aten
CPU = torch.device("cpu")
# The host needs a value from these, or the size of their result.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _memory(tensor):
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor  # Asking a deferred tensor for its storage would make its pixels.
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor


def block_of(tensor):
    return _memory(tensor).__dict__.get("simulated_block")


def index_of_tensor(tensor):
    """Its device's number, or None on the host."""
    return getattr(block_of(tensor), "index", None)


def place(tensor, index):
    """Have a new tensor be on a device, or in pinned memory if `index` is None."""
    memory = _memory(tensor)
    if index is None:
        memory.simulated_block = Block("pinned memory", None, None)
    else:
        extent = () if memory is tensor else (memory.data_ptr(), memory.nbytes())
        memory.simulated_block = Block("a tensor", index, current_stream(index), *extent)
    return memory.simulated_block


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _blocks(tensors):
    return [block for tensor in tensors if (block := block_of(tensor))]


def _device(tensor):
    index = index_of_tensor(tensor)
    return tensor.device if index is None else torch.device("cuda", index)


def _copied(source, target, non_blocking):
    """Account for a copy of which at least one end is on a device."""
    here, there = index_of_tensor(source), index_of_tensor(target)
    stream = current_stream(there if here is None else here)
    if None not in (here, there):
        stream.wait_stream(current_stream(there))
    stream.launch("a copy", _blocks([source]), _blocks([target]))
    name = "copy to device" if here is None else "copy to host"
    if None not in (here, there):
        current_stream(there).wait_stream(stream)
    elif not non_blocking:
        machine.wait(name, stream.clock)
    elif not (block_of(source) and block_of(target)):
        machine.wait(f"unpinned {name}")  # CUDA may wait here, and does not promise to


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = _device(args[0])
    here = there = index_of_tensor(tensor)
    if device is not None:
        there = index_of(device) if device.type == "cuda" else None
    if here is None and there is None and not copy:
        return _run(Tensor.to, (tensor, *args), kwargs)
    options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
    real = CPU if there is not None else device
    if here == there:
        return _run(Tensor.to, (tensor,), {"device": real, "copy": copy, **options})
    moved = Tensor.to(tensor, device=real, copy=True, **options)
    if there is not None or non_blocking:
        place(moved, there)
    _copied(tensor, moved, non_blocking)
    return moved


def _cuda(tensor, device=None, non_blocking=False, **options):
    return _to(tensor, torch.device("cuda", index_of(device)), non_blocking=non_blocking, **options)


def _pin_memory(tensor, device=None):
    if index_of_tensor(tensor) is not None:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if not block_of(tensor):
        tensor = tensor.clone()
        place(tensor, None)
    return tensor


def record_stream(tensor, stream):
    if index_of_tensor(tensor) is None:
        raise NotImplementedError("record_stream needs a CUDA tensor")
    block_of(tensor).recorded.add(stream)


def _on_host(method):
    def call(tensor, *args, **kwargs):
        if index_of_tensor(tensor) is not None:
            if method is not Tensor.tolist:
                raise TypeError(f"can't convert {_device(tensor)} device type tensor to numpy")
            tensor = _to(tensor, CPU)
        for block in _blocks([tensor]):
            block.check(method.__name__, machine.host_clock, writes=False)
        return method(tensor, *args, **kwargs)

    return call


def _from_data(function):
    def call(data, *args, device=None, pin_memory=False, **kwargs):
        tensor = _run(function, (data, *args), kwargs)
        if device is None and function is Tensor.new_tensor:
            device = _device(data)
        tensor = tensor if device is None else _to(tensor, device)
        return _pin_memory(tensor) if pin_memory else tensor

    return call


_OVERRIDES = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: index_of_tensor(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: _device(tensor) == CPU,
    Tensor.get_device: lambda tensor: -1 if (i := index_of_tensor(tensor)) is None else i,
    Tensor.is_pinned: lambda tensor: bool(block_of(tensor)) and index_of_tensor(tensor) is None,
    Tensor.to: _to,
    Tensor.type_as: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **options: _to(tensor, CPU, **options),
    Tensor.pin_memory: _pin_memory,
    torch._C._nn._parse_to: torch._C._nn._parse_to,
    **{method: _on_host(method) for method in (Tensor.tolist, Tensor.numpy, Tensor.__array__)},
    **{f: _from_data(f) for f in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)},
}


class Placement(TorchFunctionMode):
    """Answers for a tensor's device, and carries out the calls that name one."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not machine.running:
            return func(*args, **kwargs)
        if func in _OVERRIDES:
            return _OVERRIDES[func](*args, **kwargs)
        if kwargs.get("pin_memory"):
            place(tensor := func(*args, **kwargs | {"pin_memory": False}), None)
            return tensor
        if kwargs.get("device") is None:
            return _run(func, args, kwargs)
        if torch.device(kwargs["device"]).type != "cuda":
            return func(*args, **kwargs)
        index, tensor = index_of(kwargs["device"]), func(*args, **kwargs | {"device": CPU})
        # Even `empty` counts as a write: earlier work on its stream may be using the memory.
        current_stream(index).launch(func.__name__, writes=[place(tensor, index)])
        return tensor


def _run(func, args, kwargs):
    blocks = _blocks(_tensors((*args, *kwargs.values())))
    if not blocks:
        return func(*args, **kwargs)
    with _Kernels(next((block.index for block in blocks if block.index is not None), None)):
        return func(*args, **kwargs)


class _Kernels(TorchDispatchMode):
    """Accounts for the operators into which one call breaks down, by what their schemas say."""

    def __init__(self, index):
        super().__init__()
        self._index = index

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        inputs = list(_tensors((*args, *kwargs.values())))
        indices = {index_of_tensor(tensor) for tensor in inputs} if inputs else {self._index}
        if func is aten.copy_.default and len(indices) > 1:
            _copied(args[1], args[0], non_blocking=any(args[2:]))
            return result
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        written = _blocks(_tensors((given | kwargs).get(name) for name in _written_by(func)))
        if indices == {None}:
            for block in _blocks(inputs):
                block.check(str(func), machine.host_clock, writes=block in written)
            return result
        on_host = [tensor for tensor in inputs if index_of_tensor(tensor) is None]
        indexing = func.overloadpacket in _INDEXING and index_of_tensor(args[0]) is not None
        index, *others = indices - {None}
        if others or (not indexing and any(tensor.ndim for tensor in on_host)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        written += [place(tensor, index) for tensor in _tensors([result]) if not block_of(tensor)]
        stream = current_stream(index)
        stream.launch(str(func), _blocks(inputs), written)
        if _index_waits(args, on_host) if indexing else _waits(func, kwargs):
            machine.wait(func.overloadpacket.__name__, stream.clock)
        return result


def _written_by(func):
    arguments = func._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def _waits(func, kwargs):
    return not _WAITING_TAGS.isdisjoint(func.tags) and kwargs.get("output_size") is None


def _index_waits(args, on_host):
    """A mask must be counted, and indices or values on the host must be copied."""
    masks = [tensor for tensor in _tensors(args[1]) if tensor.dtype is torch.bool]
    fills = len(masks) == len(args[1]) == len(on_host) == 1 and on_host[0].ndim == 0
    return not fills and bool(masks or on_host)  # `x[mask] = 0` becomes a `masked_fill_`
