"""All the code that needs a GPU: pinning, and copies on a side stream."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from headrace import _torch
from headrace._engine.transfer import Movable, Transfer
from headrace.collate._memory import is_dense
from headrace.collate._walk import replace


def callers_stream() -> AbstractContextManager[Any]:
    """Gives another thread this one's device and stream."""
    if not torch.cuda.is_initialized():
        return nullcontext()
    return torch.cuda.stream(torch.cuda.current_stream())


class Pinning(Transfer):
    """Copies into memory from torch's pinned allocator, which sees the user's own later copies."""

    works_ahead = True

    def __init__(self) -> None:
        super().__init__(None)
        # Pinning on a thread that has no device would create a context on GPU 0.
        self._index = torch.get_device_module().current_device()

    def enter_thread(self) -> None:
        torch.set_num_threads(1)  # or each copy would take every core from the workers
        torch.get_device_module().set_device(self._index)

    def send(self, batch: Any) -> Any:
        return _torch.pin(batch)

    def send_now(self, batch: Any) -> Any:
        return _torch.pin(batch)


class Upload(Transfer):
    """Copies batches to the GPU while the trainer's stream computes."""

    works_ahead = True

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._index = index
        self._stream = torch.cuda.Stream(index)
        self._sources: list[torch.Tensor] = []

    def enter_thread(self) -> None:
        torch.set_num_threads(1)
        torch.cuda.set_device(self._index)

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            # Once this event has passed, the batch is complete for any stream, and the buffers
            # that it was read from, ours and DALI's, can be filled again.
            done = torch.cuda.Event(blocking=True)
            done.record(self._stream)
            done.synchronize()
            self._sources.clear()

    def send(self, batch: Any) -> Any:
        return replace(batch, Movable, self._copy)

    def claim(self, batch: Any) -> None:
        stream = torch.cuda.current_stream(self._index)

        def record(tensor: torch.Tensor) -> torch.Tensor:
            # Without this, the side stream could reuse the memory while the trainer's reads it.
            if tensor.device == self.device and is_dense(tensor):
                tensor.record_stream(stream)
            return tensor

        replace(batch, torch.Tensor, record)

    def _copy(self, tensor: Any) -> Any:
        if not (isinstance(tensor, torch.Tensor) and tensor.is_cpu and is_dense(tensor)):
            return tensor  # `finish` moves it, as there is no telling which memory to record
        # Only from pinned memory does a copy leave the GPU free to compute.
        source = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        self._sources.append(source)
        return source.to(self.device, non_blocking=True)
