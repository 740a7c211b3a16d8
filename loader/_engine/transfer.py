"""Moves a batch to where the trainer wants it: a device, or pinned memory."""

import abc
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from headrace._core import torch_private
from headrace.collate._memory import is_dense
from headrace.collate._walk import replace

# These `to` methods only move a mapping's entries, which can be done ahead.
_ENTRYWISE = {
    "transformers.tokenization_utils_base.BatchEncoding.to",
    "transformers.feature_extraction_utils.BatchFeature.to",
}


class Movable(abc.ABC):  # noqa: B024
    """Whatever its own `to` method must move: tensors, and classes such as `PackedSequence`."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        to = getattr(kind, "to", None)
        name = f"{getattr(to, '__module__', '')}.{getattr(to, '__qualname__', '')}"
        return callable(to) and name not in _ENTRYWISE


class Transfer:
    """Calls `to(device)` inside `next()`. Its subclasses do the work ahead, in the device stage."""

    works_ahead = False

    def __init__(self, device: torch.device | None) -> None:
        self.device = None if device is None or device.type == "cpu" else device

    def enter_thread(self) -> None:
        """Prepare the stage's thread."""

    def side_stream(self) -> AbstractContextManager[Any]:
        """Surround the stage's work on one batch. Gives the event that marks its end, if any."""
        return nullcontext()

    def keep(self, buffer: object) -> None:
        """In the stage, hold what the device reads until it has finished the batch."""

    def close(self) -> None:
        """Wait until everything that is kept can be let go."""

    def send(self, batch: Any) -> Any:
        """In the stage, start to move what can be moved ahead."""
        return batch

    def claim(self, batch: Any, ready: Any) -> None:
        """In `next()`, make what the stage has made safe to use on the caller's stream."""

    def send_now(self, batch: Any) -> Any:
        """In `next()`, move a batch that was collated there."""
        return self.finish(batch)

    def finish(self, batch: Any) -> Any:
        """In `next()`, move what `send` has left."""
        if self.device is None:
            return batch
        return replace(batch, Movable, lambda value: value.to(self.device))


# How many batches the side stream may fall behind. Each holds its pinned and DALI's buffers.
_MOST_UNFINISHED = 3


class Pinning(Transfer):
    """Uses torch's pinned allocator, which keeps the memory until the user's own copy is done."""

    works_ahead = True

    def __init__(self) -> None:
        super().__init__(None)
        # Pinning on a thread that has no device would create a context on GPU 0.
        self._index = torch.get_device_module().current_device()

    def enter_thread(self) -> None:
        torch.set_num_threads(1)  # or each copy would take every core from the workers
        torch.get_device_module().set_device(self._index)

    def send(self, batch: Any) -> Any:
        return torch_private.pin(batch)

    def send_now(self, batch: Any) -> Any:
        return torch_private.pin(batch)


class Upload(Transfer):
    """Copies batches to the GPU while the trainer's stream computes."""

    works_ahead = True

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._index = index
        self._stream = _side_stream(index)
        # What the device reads for the batch that is being made, and for earlier ones.
        self._kept: list[object] = []
        self._unfinished: deque[tuple[torch.cuda.Event, list[object]]] = deque()

    def enter_thread(self) -> None:
        torch.set_num_threads(1)
        torch.cuda.set_device(self._index)

    @contextmanager
    def side_stream(self) -> Iterator[torch.cuda.Event]:
        done = torch.cuda.Event(blocking=True)
        try:
            # Left by itself, the stream's block would make a context on the previous device.
            with torch.cuda.device(self._index), torch.cuda.stream(self._stream):
                yield done
        finally:
            done.record(self._stream)
            self._unfinished.append((done, self._kept))
            self._kept = []
            self._let_go(_MOST_UNFINISHED)

    def keep(self, buffer: object) -> None:
        self._kept.append(buffer)

    def close(self) -> None:
        self._let_go(0)

    def _let_go(self, most: int) -> None:
        """Drop the buffers of finished batches. The host waits only if more than `most` remain."""
        while self._unfinished:
            done, _ = self._unfinished[0]
            if not done.query():
                if len(self._unfinished) <= most:
                    return
                done.synchronize()
            self._unfinished.popleft()

    def send(self, batch: Any) -> Any:
        return replace(batch, Movable, self._copy)

    def claim(self, batch: Any, ready: Any) -> None:
        stream = torch.cuda.current_stream(self._index)
        stream.wait_event(ready)

        def record(tensor: torch.Tensor) -> torch.Tensor:
            # Without this, the side stream could reuse the memory while the trainer's reads it.
            if tensor.device == self.device and is_dense(tensor):
                tensor.record_stream(stream)
            return tensor

        replace(batch, torch.Tensor, record, objects=True)  # a decoder fills plain objects too

    def _copy(self, value: Any) -> Any:
        if not _is_plain_cpu_tensor(value):
            return value  # `finish` moves it, as there is no telling which memory to record
        # Only from pinned memory does a copy return before the GPU has done it.
        plain = value.as_subclass(torch.Tensor)
        source = torch.empty_like(plain, pin_memory=True).copy_(plain)
        self.keep(source)
        if type(value) is not torch.Tensor:  # so that the subclass decides what `to` keeps
            source = source.as_subclass(type(value))
            vars(source).update(vars(value))
        return source.to(self.device, non_blocking=True)


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for all epochs and loaders, since torch reuses freed memory on its own stream only."""
    return torch.cuda.Stream(index)


def _is_plain_cpu_tensor(value: object) -> bool:
    """Whether one copy of its storage moves it. A subclass may have other ways or other parts."""
    return (
        isinstance(value, torch.Tensor)
        and type(value).to is torch.Tensor.to
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and value.is_cpu
        and is_dense(value)
    )
