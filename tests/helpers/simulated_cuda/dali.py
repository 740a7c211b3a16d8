"""DALI on a simulated device.

A graph is defined with its real devices. Only as it passes to DALI's C++ side does each operator
become its CPU version. The outputs that would be on the GPU come back as `TensorListGPU`.
"""

import ctypes
import math

import numpy as np
import torch

from simulated_cuda import tensors
from simulated_cuda.streams import DEFAULT_STREAMS, Block, current_device, machine


def _stream(handle, index):
    if not handle:
        return DEFAULT_STREAMS[index]
    if machine.streams[handle].device_index != index:
        raise RuntimeError(f"CUDA error: {machine.streams[handle]} is not on cuda:{index}")
    return machine.streams[handle]


class _OnDevice:
    """A `TensorListGPU` or a `TensorGPU`, around its CPU counterpart."""

    def __init__(self, data, block):
        self._data, self._block = data, block

    @property
    def __class__(self):
        from nvidia.dali import tensors

        return getattr(tensors, type(self._data).__name__.replace("CPU", "GPU"))

    def __getattr__(self, name):
        if name not in ("dtype", "is_dense_tensor", "layout", "ndim", "shape", "source_info"):
            raise AttributeError(f"the simulated GPU's outputs have no {name}")
        return getattr(self._data, name)

    def __len__(self):
        return len(self._data)

    def __getitem__(self, row):
        return _OnDevice(self._data[row], self._block)

    def as_tensor(self):
        return _OnDevice(self._data.as_tensor(), self._block)

    def device_id(self):
        return self._block.index

    def as_cpu(self):
        machine.wait("copy to host")
        return self._data

    def copy_to_external(self, ptr, cuda_stream=None, non_blocking=False, use_copy_kernel=False):
        if not isinstance(cuda_stream, ctypes.c_void_p | None):
            raise TypeError("DALI documents cuda_stream as a ctypes.c_void_p")
        shapes = self.shape() if hasattr(self._data, "as_tensor") else [self.shape()]
        first = np.asarray(self._data[0] if hasattr(self._data, "as_tensor") else self._data)
        size = sum(map(math.prod, shapes)) * first.itemsize
        target = machine.block_at(ptr.value, size)
        self._data.copy_to_external(ptr)
        stream = _stream(cuda_stream and cuda_stream.value, self._block.index)
        stream.launch("copy_to_external", [self._block], [target])
        if not non_blocking:
            machine.wait("copy_to_external", stream.clock)


def install(patches):
    from nvidia.dali import Pipeline, backend, ops, types

    def around(owner, name):
        def patch(wrapper):
            original = getattr(owner, name)
            patches.setattr(owner, name, lambda *args, **kw: wrapper(original, *args, **kw))

        return patch

    @around(backend.OpSpec, "AddArg")
    def add_argument(original, spec, name, value):
        return original(spec, name, "cpu" if name == "device" else value)

    def add_edge(original, spec, name, device, *args, **kwargs):
        return original(spec, name, "cpu", *args, **kwargs)

    around(backend.OpSpec, "AddInput")(add_edge)
    around(backend.OpSpec, "AddOutput")(add_edge)

    @around(Pipeline, "_get_params")
    def parameters(original, pipeline):
        if pipeline._device_id is not None:
            pipeline.simulated_index, pipeline._device_id = pipeline._device_id, None
        return original(pipeline)

    @around(Pipeline, "_generate_build_args")
    def outputs_to_build(original, pipeline):
        offered = {"gpu": ops.gpu_ops(), "mixed": ops.mixed_ops()}
        for operator in pipeline._ops:
            name, device = str(operator.spec).split()[2].rstrip(":"), operator._op.device
            if device != "cpu" and name not in offered[device]:
                raise RuntimeError(f'Operator "{name}" not registered for {device}')
            if device != "cpu" and not hasattr(pipeline, "simulated_index"):
                pipeline.simulated_index = current_device()
        if hasattr(pipeline, "simulated_index"):
            machine.use(pipeline.simulated_index)
        return [(name, "cpu", *rest) for name, _, *rest in original(pipeline)]

    def outputs(original, pipeline, cuda_stream=None):
        """Without a stream, DALI finishes them first, and may reuse them once they are dropped."""

        def on_device(data):
            index = pipeline.simulated_index
            stream = cuda_stream and _stream(types._raw_cuda_stream(cuda_stream), index)
            block = Block("DALI's output", index, stream)
            if stream:
                stream.launch("DALI", writes=[block])
            return _OnDevice(data, block)

        pairs = zip(original(pipeline), pipeline._graph_outputs, strict=True)
        return tuple(on_device(data) if node.device == "gpu" else data for data, node in pairs)

    around(Pipeline, "share_outputs")(outputs)
    around(Pipeline, "_outputs")(outputs)

    @around(torch, "from_dlpack")
    def from_dlpack(original, source):
        if type(source) is not _OnDevice:
            return original(source)
        machine.wait("from_dlpack")  # dropping such a tensor synchronises the device
        tensor = original(source._data)
        tensors.place(tensor, source.device_id())
        return tensor
