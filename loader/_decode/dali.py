"""Drives a DALI pipeline. No other module imports DALI, and this one only when asked to.

The pipeline has depth 1 and named inputs, so each `start` is exactly one iteration. DALI never
sees the end of an epoch, and has nothing to drain or reset.
"""

import os
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from headrace import _lifetime
from headrace._machine import usable_cores

Define = Callable[[bool], Mapping[str, Any]]
Outputs = dict[str, list[torch.Tensor]]

INSTALL_ADVICE = (
    "Install NVIDIA DALI with `pip install nvidia-dali-cuda120`, or nvidia-dali-cuda130 for a "
    "CUDA 13 build of torch."
)

_pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
_inherited: list[Any] = []
_forked_from_cuda = False


def _before_fork() -> None:
    global _cuda_was_up
    _cuda_was_up = torch.cuda.is_initialized()


def _in_child() -> None:
    global _forked_from_cuda
    _forked_from_cuda |= _cuda_was_up
    # Destroying an inherited pipeline waits for threads that the child does not have.
    _inherited.extend(_pipelines)


_cuda_was_up = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def is_safe_here() -> bool:
    """DALI does not support a process that was forked from one with a CUDA context."""
    return not _forked_from_cuda


@cache
def library() -> Any:
    try:
        import nvidia.dali
    except ImportError as error:
        raise ImportError(f"DALI cannot be imported ({error}). {INSTALL_ADVICE}") from None
    _lifetime.shut_down_first_at_exit()  # DALI's own hook must not find our thread inside it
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


class Graph:
    """Several batches may be started before the first is collected. Collect them in order."""

    def __init__(self, define: Define, device: torch.device | None, threads: int | None) -> None:
        self._define = define
        self._device = gpu_or_none(device)
        self._threads = threads or default_threads()
        self._pipeline: Any = None
        self._names: list[str] = []
        self._failed: weakref.WeakSet[Any] = weakref.WeakSet()

    def twin(self) -> "Graph":
        """The same graph, with none of this one's batches in the way."""
        return Graph(self._define, self._device, self._threads)

    def start(self, inputs: Mapping[str, Sequence[Any]]) -> Callable[[], Outputs]:
        """Raises if DALI cannot run at all. Errors in the data come from the returned function."""
        pipeline = self._pipeline_for(len(next(iter(inputs.values()))))
        try:
            # Only NumPy arrays will do: a torch tensor makes DALI ask for a CUDA stream.
            for name, samples in inputs.items():
                if isinstance(samples, np.ndarray):  # spares DALI's slow checks of each row
                    samples = library().tensors.TensorListCPU(samples)
                pipeline.feed_input(name, samples)
            pipeline.schedule_run()
        except (RuntimeError, TypeError, ValueError) as error:
            self._pipeline = None  # it is half fed
            return _raising(error)
        started = [pipeline]  # emptied, since a kept traceback may keep the function
        return lambda: self._collect(started.pop(), inputs)

    def close(self) -> None:
        """End DALI's threads, whoever still refers to this graph. It can be started again."""
        self._pipeline = None

    def _pipeline_for(self, count: int) -> Any:
        if self._pipeline is None or count > self._pipeline.max_batch_size:
            device_id = None
            if self._device is not None:
                index = self._device.index
                device_id = torch.cuda.current_device() if index is None else index
            capacity = 1 << (count - 1).bit_length()
            pipeline, outputs = make_pipeline(
                self._define, device_id is not None, device_id, capacity, self._threads
            )
            _pipelines.add(pipeline)  # first, since another thread may fork
            pipeline.build()
            self._pipeline, self._names = pipeline, list(outputs)
        return self._pipeline

    def _collect(self, pipeline: Any, inputs: Mapping[str, Sequence[Any]]) -> Outputs:
        if pipeline in self._failed:  # DALI promises nothing of the batches behind a failure
            return self.twin().start(inputs)()
        try:
            outputs = pipeline.share_outputs()  # waits for the GPU too
            pipeline.release_outputs()  # the dynamic executor's outputs own their memory
        except BaseException as error:
            self._failed.add(pipeline)
            if pipeline is self._pipeline:
                self._pipeline = None
            del pipeline  # or the error's frames would keep its threads alive
            raise error.with_traceback(None) from None
        return {
            name: [_as_tensor(batch[row]) for row in range(len(batch))]
            for name, batch in zip(self._names, outputs, strict=True)
        }


def _as_tensor(sample: Any) -> torch.Tensor:
    # A GPU pipeline's CPU outputs are pinned, a kind of DLPack memory that torch does not take.
    if isinstance(sample, library().tensors.TensorCPU):
        return torch.from_numpy(np.asarray(sample))
    return torch.from_dlpack(sample)  # type: ignore[attr-defined]


def _raising(error: Exception) -> Callable[[], Outputs]:
    def collect() -> Outputs:
        raise error

    return collect


def gpu_or_none(device: torch.device | None) -> torch.device | None:
    return device if device is not None and device.type == "cuda" else None


def settled(batch: torch.Tensor) -> torch.Tensor:
    """Wait for the GPU's current stream: DALI reuses an output's memory once it is dropped."""
    if batch.is_cuda:
        torch.cuda.current_stream(batch.device).synchronize()
    return batch


def default_threads() -> int:
    return min(usable_cores(), 8)
