"""Drives a DALI pipeline. No other module imports DALI, and this one only when asked to.

The pipeline has depth 1 and named inputs, so each `start` is exactly one iteration. DALI never
sees the end of an epoch, and has nothing to drain or reset.
"""

import ctypes
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace._core import lifetime
from headrace._core.finalizers import WeakSet
from headrace._core.machine import usable_cores
from headrace._images.codecs.without_gpu import only_cpu_codecs

# Builds a graph's named outputs: with mixed and GPU operators if its argument is true.
Define = Callable[[bool], Mapping[str, Any]]
# For each name, an array with a row for each sample, or a list of arrays.
Inputs = Mapping[str, NDArray[Any] | Sequence[NDArray[Any]]]
# What DALI raises, for bad data and for a graph that it cannot build alike.
ERRORS = RuntimeError, TypeError, ValueError

INSTALL_ADVICE = (
    "Install NVIDIA DALI with `pip install nvidia-dali-cuda120`, or nvidia-dali-cuda130 for a "
    "CUDA 13 build of torch."
)

_pipelines: WeakSet[Any] = WeakSet()
_inherited: list[Any] = []
# Destroying an inherited pipeline waits for threads that a forked child does not have.
os.register_at_fork(after_in_child=partial(_inherited.extend, _pipelines))


@cache
def library() -> Any:
    try:
        import nvidia.dali
    except ImportError as error:
        raise ImportError(f"DALI cannot be imported ({error}). {INSTALL_ADVICE}") from None
    lifetime.shut_down_first_at_exit()  # DALI's own hook must not find our thread inside it
    return nvidia.dali


@cache
def is_installed_or_warn() -> bool:
    try:
        library()
    except ImportError as error:
        warnings.warn(f"Decoding with Pillow, which is slower. {error}", stacklevel=2)
        return False
    return True


def make_pipeline(
    define: Define, gpu: bool, device_id: int | None = None, capacity: int = 1, threads: int = 1
) -> tuple[Any, Mapping[str, Any]]:
    """An unbuilt pipeline and its outputs. This much needs no GPU."""
    pipeline = library().Pipeline(
        capacity, threads, device_id, prefetch_queue_depth=1, exec_dynamic=True
    )
    with pipeline:
        outputs = define(gpu)
        if not (isinstance(outputs, Mapping) and outputs):
            raise TypeError(f"define must return a dict of named DALI outputs, not {outputs!r}")
        pipeline.set_outputs(*outputs.values())
    return pipeline, outputs


def operators(outputs: Mapping[str, Any]) -> list[Any]:
    """Every operator that the outputs depend on."""
    found: dict[int, Any] = {}
    nodes = list(outputs.values())
    while nodes:
        operator = getattr(nodes.pop(), "source", None)
        if operator is not None and id(operator) not in found:
            found[id(operator)] = operator
            nodes += operator.inputs
    return list(found.values())


def input_names(outputs: Mapping[str, Any]) -> list[str]:
    return sorted(
        operator.name
        for operator in operators(outputs)
        if str(operator.spec).startswith("OpSpec for ExternalSource")
        and not operator.name.startswith("__")  # unnamed, so fed by a `source` of its own
    )


class Output:
    """One output of one batch, in DALI's memory."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def arrays(self) -> list[NDArray[Any]]:
        """A view of each sample of an output that is on the CPU."""
        return [np.asarray(self._batch[row]) for row in range(len(self._batch))]

    def flat(self, count: int, dtype: torch.dtype, gpu: torch.device | None) -> torch.Tensor:
        """All `count` values, copied into torch's memory on its current stream.

        Keep this object until that stream has passed the copy. Sharing the memory through DLPack
        would save the copy, but dropping such a tensor synchronises the whole device.
        """
        on_gpu = isinstance(self._batch, library().tensors.TensorListGPU)
        flat = torch.empty(count, dtype=dtype, device=gpu if on_gpu else "cpu")
        address = ctypes.c_void_p(flat.data_ptr())
        if count and on_gpu:
            stream = ctypes.c_void_p(torch.cuda.current_stream(gpu).cuda_stream)
            self._batch.copy_to_external(address, cuda_stream=stream, non_blocking=True)
        elif count:
            self._batch.copy_to_external(address)
        return flat

    def tensors(self, gpu: torch.device | None) -> list[torch.Tensor]:
        """The same, as a tensor for each sample."""
        shapes = self._batch.shape()
        sizes = [math.prod(shape) for shape in shapes]
        dtype = getattr(torch, np.dtype(library().types.to_numpy_type(self._batch.dtype)).name)
        parts = self.flat(sum(sizes), dtype, gpu).split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


class Graph:
    """Several batches may be started before the first is collected. Collect them in order."""

    def __init__(self, define: Define, gpu: torch.device | None, threads: int | None) -> None:
        self._define = define
        self._gpu = gpu
        self._threads = threads or default_threads()
        self._pipeline: Any = None
        self._names: list[str] = []
        self._failed: WeakSet[Any] = WeakSet()

    def twin(self) -> "Graph":
        """The same graph, with none of this one's batches in the way."""
        return Graph(self._define, self._gpu, self._threads)

    def start(self, inputs: Inputs) -> Callable[[], dict[str, Output]]:
        """Any error comes from the returned function. The inputs must not change until then."""
        try:
            pipeline = self._pipeline_for(len(next(iter(inputs.values()))))
            fed = {name: _as_batch(samples) for name, samples in inputs.items()}
            for name, batch in fed.items():
                pipeline.feed_input(name, batch)
            pipeline.schedule_run()
        except ERRORS as error:
            self._pipeline = None  # It may be half fed.
            return _raising(error.with_traceback(None))
        started = [pipeline]  # Emptied later, since a kept traceback may keep the function.
        return lambda: self._collect(started.pop(), inputs, fed)

    def refusals(self, each: Iterator[Inputs]) -> list[Exception | None]:
        """The error of each of these batches, if any. DALI does not say what it refused."""
        twin = self.twin()
        errors: list[Exception | None] = []
        for inputs in each:
            try:
                twin.start(inputs)()
                errors.append(None)
            except ERRORS as error:
                errors.append(error.with_traceback(None))
        twin.close()
        return errors

    def close(self) -> None:
        """End DALI's threads, whoever still refers to this graph. It can be started again."""
        self._pipeline = None

    def _pipeline_for(self, count: int) -> Any:
        if self._pipeline is None or count > self._pipeline.max_batch_size:
            device_id = None
            if self._gpu is not None:
                index = self._gpu.index
                device_id = torch.cuda.current_device() if index is None else index
            capacity = 1 << (count - 1).bit_length()
            with only_cpu_codecs() if device_id is None else nullcontext():
                pipeline, outputs = make_pipeline(
                    self._define, device_id is not None, device_id, capacity, self._threads
                )
                _pipelines.add(pipeline)  # This comes first, since another thread may fork.
                pipeline.build()
            self._pipeline, self._names = pipeline, list(outputs)
        return self._pipeline

    def _collect(self, pipeline: Any, inputs: Inputs, fed: object) -> dict[str, Output]:
        """`fed` is only kept alive, since DALI may read it in place."""
        if pipeline in self._failed:  # DALI promises nothing of the batches behind a failure.
            return self.twin().start(inputs)()
        try:
            outputs = pipeline.share_outputs()  # This waits until DALI's own streams are done.
            pipeline.release_outputs()  # The dynamic executor's outputs own their memory.
        except BaseException as error:
            self._failed.add(pipeline)
            if pipeline is self._pipeline:
                self._pipeline = None
            del pipeline  # Otherwise the error's frames would keep its threads alive.
            raise error.with_traceback(None) from None
        return dict(zip(self._names, map(Output, outputs), strict=True))


def _as_batch(samples: NDArray[Any] | Sequence[NDArray[Any]]) -> Any:
    """DALI's own type, which spares its slow checks of each sample in Python."""
    tensors = library().tensors
    if isinstance(samples, np.ndarray):
        return tensors.TensorListCPU(np.ascontiguousarray(samples))
    return tensors.TensorListCPU(list(map(tensors.TensorCPU, samples)), contiguous=False)


def _raising(error: Exception) -> Callable[[], dict[str, Output]]:
    def collect() -> dict[str, Output]:
        raise error

    return collect


def cause(error: Exception) -> str:
    """The line of DALI's long message that says what went wrong."""
    text = re.split(r"encountered:\s*", str(error))[-1].strip()
    return text.partition("\n")[0][:200] or type(error).__name__


def gpu_or_none(device: torch.device | None) -> torch.device | None:
    return device if device is not None and device.type == "cuda" else None


def default_threads() -> int:
    return min(usable_cores(), 8)
