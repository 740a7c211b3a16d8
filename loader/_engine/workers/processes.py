"""Workers that are processes, as the trainer sees them."""

import multiprocessing
import os
import pickle
import selectors
import signal
import socket
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Protocol

import torch

from headrace._config import Config
from headrace._core.lifetime import GRACE_SECONDS, TICK_SECONDS, seconds_until
from headrace._core.machine import private_bytes
from headrace._core.messages import Begin, Failure, Result, Startup, Task
from headrace._engine.transport import codec
from headrace._engine.transport.channel import Selector, TrainerEnd
from headrace._engine.transport.leases import Leases
from headrace._engine.transport.memory import Manifest
from headrace._engine.workers import child, lifeline
from headrace._engine.workers.launch import launch
from headrace._engine.workers.pool import Death

_OUT_OF_MEMORY = (
    "The likely cause is that the machine or the job ran out of memory: "
    "lower num_workers, batch_size or the prefetch depth."
)


class Context(Protocol):
    """A context of `multiprocessing`, which stands for one way to start processes."""

    @property
    def Process(self) -> Callable[..., BaseProcess]: ...

    def get_start_method(self) -> str | None: ...


class _Process:
    """One worker process, with the trainer's ends of its socket, lifeline and shared memory."""

    def __init__(
        self,
        context: Context,
        arguments: tuple[Config, int, Startup],
        stacks: Connection,
        leases: Leases,
    ) -> None:
        self.leases = leases
        ours, theirs = socket.socketpair()
        self.channel = TrainerEnd(ours)
        life, self._life = lifeline.create()
        self._their_ends = theirs, life
        self._start_method = context.get_start_method()
        self.process = context.Process(
            target=child.main, args=(*arguments, theirs, life, stacks), daemon=True
        )

    def start(self) -> None:
        theirs, life = self._their_ends
        with _pickling_explained():
            launch(self.process, self._start_method, life)
        theirs.close()
        life.close()

    def results(self) -> list[Result]:
        if torch.is_inference_mode_enabled():  # These batches may be used outside that mode.
            with torch.inference_mode(False):
                return self.results()
        return [self._unpack(message) for message in self.channel.receive()]

    def death(self) -> Death:
        self.process.join(GRACE_SECONDS)
        code, pid = self.process.exitcode, self.process.pid
        who = f"DataLoader worker (pid {pid})"  # Programs look for these words of torch's.
        if code is None or code >= 0:
            return Death(f"{who} exited unexpectedly with exit code {code}")
        name = {int(known): known.name for known in signal.Signals}.get(-code, -code)
        return Death(
            f"{who} is killed by signal: {name} ({signal.strsignal(-code)})",
            _OUT_OF_MEMORY if name == "SIGKILL" else "",
        )

    def close(self, deadline: float) -> None:
        if self.process.pid is not None:
            self.process.join(seconds_until(deadline))
            self.process.kill()
            self.process.join(GRACE_SECONDS)
        for held in (self.channel, self._life, self.leases, *self._their_ends):
            held.close()

    def _unpack(self, message: bytearray) -> Result:
        manifest, packet = pickle.loads(message)
        buffers = self.leases.open(Manifest(*manifest), self.channel.descriptors)
        try:
            return Result(*codec.unpack(packet, buffers, copy=self.leases.exhausted))
        except Exception as error:
            return Result(error=Failure.of(error, "while unpickling a batch", remote=False))


class ProcessWorkers:
    """A `WorkerGroup` of processes.

    While the trainer holds more than `buffers` of a worker's buffers, it copies further batches
    out, so that shared memory stays bounded.
    """

    def __init__(
        self, config: Config, context: Context | None, startup: Startup, buffers: int
    ) -> None:
        # The iterator keeps the config alive. The user's objects in it may refer to the iterator,
        # which a strong reference from here would then keep from being collected.
        self._config = weakref.ref(config)
        self._context: Context = context or multiprocessing.get_context()
        self._startup = startup
        self._buffers = buffers
        self._processes: dict[int, _Process] = {}
        self._retired: set[_Process] = set()  # These have been told to end.
        self._selector = Selector()
        # Every worker writes its tracebacks to this pipe. The read end comes first.
        self._stack_pipe = list(multiprocessing.Pipe(duplex=False))
        self._next_check = 0.0
        self._stopped = False

    def start(self, worker: int) -> None:
        if dead := self._processes.get(worker):
            dead.close(0.0)
        config = self._config()
        assert config is not None
        arguments = config, worker, self._startup._replace(is_replacement=dead is not None)
        process = _Process(self._context, arguments, self._stack_pipe[1], Leases(self._buffers))
        self._processes[worker] = process  # If it started first, an interrupt could lose it.
        process.start()
        self._selector.register(process.channel.socket, selectors.EVENT_READ, (worker, process))

    def retire(self, worker: int) -> None:
        process = self._processes[worker]
        self._retired.add(process)
        del self._processes[worker]
        process.channel.hang_up()  # `receive` sees the socket end, and closes the process.

    def worker_bytes(self) -> int:
        pid = self._processes[0].process.pid
        return private_bytes(pid) if pid else 0

    def send(self, worker: int, message: Begin | Task) -> None:
        if type(message) is Begin:
            self._processes[worker].leases.begin_epoch()
        packet: codec.Packet
        if type(message) is Task and _is_plain(message.indices):
            packet = pickle.dumps(tuple(message)), [], []  # This is several times as fast.
        else:
            packet = codec.pack(message)
        self._processes[worker].channel.send(pickle.dumps(packet))

    def receive(self, timeout: float) -> list[tuple[int, Result | Death]]:
        self._hang_up_on_dead()
        arrived: list[tuple[int, Result | Death]] = []
        for key, _ in self._selector.select(timeout):
            worker, process = key.data
            try:
                arrived += [(worker, result) for result in process.results()]
            except BlockingIOError:
                pass
            except EOFError:
                if self._stopped:
                    continue
                self._selector.unregister(key.fileobj)
                if process in self._retired:
                    process.close(time.monotonic() + GRACE_SECONDS)
                    self._retired.discard(process)
                else:
                    arrived.append((worker, process.death()))
        return arrived

    def stack(self, worker: int) -> str:
        process = self._processes[worker].process
        if child.STACK_SIGNAL is None or process.pid is None or not process.is_alive():
            return ""
        os.kill(process.pid, child.STACK_SIGNAL)
        text, patience = b"", GRACE_SECONDS
        while self._stack_pipe[0].poll(patience):
            text += os.read(self._stack_pipe[0].fileno(), 2**16)
            patience = TICK_SECONDS
        # The threads of `item_concurrency` often have the same stack, so show each stack once.
        threads = {part.partition("\n")[2]: part for part in text.decode().strip().split("\n\n")}
        return "\n\n".join(threads.values())

    def stop(self) -> None:
        self._stopped = True
        for process in self._processes.values():
            process.channel.hang_up()

    def join(self, deadline: float) -> None:
        for process in (*self._processes.values(), *self._retired):
            process.close(deadline)
        self._processes, self._retired = {}, set()
        self._selector.close()
        # Drop the ends now. Left for later, their `__del__` could swallow a Ctrl-C.
        while self._stack_pipe:
            self._stack_pipe.pop().close()

    def _hang_up_on_dead(self) -> None:
        """End each dead worker's socket, which a child process of that worker may keep open."""
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + 5 * TICK_SECONDS
        for process in list(self._processes.values()):
            if not process.process.is_alive():
                process.channel.hang_up()


def _is_plain(indices: object) -> bool:
    """Whether `pickle` alone can carry these indices, because they hold no tensor."""
    return type(indices) is list and set(map(type, indices)) <= {int, type(None)}


@contextmanager
def _pickling_explained() -> Iterator[None]:
    try:
        yield
    except (TypeError, AttributeError, pickle.PicklingError):
        warnings.warn(
            "Got pickle error when attempting to start a worker Process. Unless workers are "
            "forked, the dataset and the loader's functions must be picklable: define them at the "
            "top of a module, or pass multiprocessing_context='fork' or worker_type='thread'.",
            stacklevel=2,
        )
        raise
