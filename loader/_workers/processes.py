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
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch

from headrace._fetch.recipe import Recipe
from headrace._lifetime import GRACE_SECONDS, TICK_SECONDS, seconds_until
from headrace._messages import Begin, Failure, Result, Task
from headrace._transport import codec
from headrace._transport.channel import Selector, TrainerEnd
from headrace._transport.leases import Leases
from headrace._transport.memory import Manifest
from headrace._workers import child, lifeline
from headrace._workers.crew import Death
from headrace._workers.launch import launch

_OUT_OF_MEMORY = (
    "The likely cause is that the machine or the job ran out of memory: "
    "lower num_workers, batch_size or the prefetch depth."
)


class _Process:
    def __init__(
        self, context: Any, arguments: tuple[Any, ...], stacks: Connection, leases: Leases
    ) -> None:
        self.leases = leases
        ours, theirs = socket.socketpair()
        self.channel = TrainerEnd(ours)
        life, self._life = lifeline.create()
        self.process = context.Process(
            target=child.main, args=(*arguments, theirs, life, stacks), daemon=True
        )
        with theirs, life:
            try:
                with _pickling_explained():
                    launch(self.process, context.get_start_method(), life)
            except BaseException:
                self.channel.close()
                self._life.close()
                raise

    def results(self) -> list[Result]:
        if torch.is_inference_mode_enabled():  # later batches may be for training
            with torch.inference_mode(False):
                return self.results()
        return [self._unpack(message) for message in self.channel.receive()]

    def death(self) -> Death:
        self.process.join(GRACE_SECONDS)
        code, pid = self.process.exitcode, self.process.pid
        who = f"DataLoader worker (pid {pid})"  # in torch's words, which programs look for
        if code is None or code >= 0:
            return Death(f"{who} exited unexpectedly with exit code {code}")
        name = {int(known): known.name for known in signal.Signals}.get(-code, -code)
        return Death(
            f"{who} is killed by signal: {name} ({signal.strsignal(-code)})",
            _OUT_OF_MEMORY if name == "SIGKILL" else "",
        )

    def close(self, deadline: float) -> None:
        try:
            self.process.join(seconds_until(deadline))
        finally:
            self.process.kill()
            self.process.join(GRACE_SECONDS)
            self.channel.close()
            self._life.close()
            self.leases.close()

    def _unpack(self, message: bytearray) -> Result:
        manifest, packet = pickle.loads(message)
        buffers = self.leases.open(Manifest(*manifest), self.channel.descriptors)
        try:
            return Result(*codec.unpack(packet, buffers, copy=self.leases.exhausted))
        except Exception as error:
            return Result(error=Failure.of(error, "while unpickling a batch", remote=False))


class ProcessCrew:
    def __init__(
        self, recipe: Recipe, context: Any, seeds: tuple[int, int | None], buffers: int
    ) -> None:
        """`buffers` is how many of one worker's may be out before batches are delivered by copy."""
        self._recipe = weakref.ref(recipe)  # the iterator keeps it, and it may refer back to that
        self._context = context or multiprocessing.get_context()
        self._seeds = seeds
        self._buffers = buffers
        self._processes: dict[int, _Process] = {}
        self._selector = Selector()
        self._stacks, self._stacks_in = multiprocessing.Pipe(duplex=False)
        self._next_roll_call = 0.0
        self._stopped = False

    def start(self, worker: int) -> None:
        if dead := self._processes.pop(worker, None):
            dead.close(0.0)
        arguments = self._recipe(), worker, self._seeds
        process = _Process(self._context, arguments, self._stacks_in, Leases(self._buffers))
        self._processes[worker] = process
        self._selector.register(process.channel.socket, selectors.EVENT_READ, (worker, process))

    def send(self, worker: int, message: Begin | Task) -> None:
        packet: codec.Packet
        if type(message) is Task and _is_plain(message.indices):
            packet = pickle.dumps(tuple(message)), [], []  # several times as fast
        else:
            packet = codec.pack(message)
        self._processes[worker].channel.send(pickle.dumps(packet))

    def receive(self, timeout: float) -> list[tuple[int, Result | Death]]:
        self._call_roll()
        arrived: list[tuple[int, Result | Death]] = []
        for key, _ in self._selector.select(timeout):
            worker, process = key.data
            try:
                arrived += [(worker, result) for result in process.results()]
            except BlockingIOError:
                pass
            except EOFError:
                if not self._stopped:
                    self._selector.unregister(key.fileobj)
                    arrived.append((worker, process.death()))
        return arrived

    def stack(self, worker: int) -> str:
        process = self._processes[worker].process
        if child.STACK_SIGNAL is None or not process.is_alive():
            return ""
        os.kill(process.pid, child.STACK_SIGNAL)
        text, patience = b"", GRACE_SECONDS
        while self._stacks.poll(patience):
            text += os.read(self._stacks.fileno(), 2**16)
            patience = TICK_SECONDS
        # Idle lanes all look alike.
        threads = {part.partition("\n")[2]: part for part in text.decode().strip().split("\n\n")}
        return "\n\n".join(threads.values())

    def stop(self) -> None:
        self._stopped = True
        for process in self._processes.values():
            process.channel.hang_up()

    def join(self, deadline: float) -> None:
        while self._processes:
            self._processes.popitem()[1].close(deadline)
        self._selector.close()
        self._stacks.close()
        self._stacks_in.close()

    def _call_roll(self) -> None:
        """A dead worker's socket stays open if it left a child. Make it read as ended."""
        if (now := time.monotonic()) < self._next_roll_call:
            return
        self._next_roll_call = now + 5 * TICK_SECONDS
        for process in list(self._processes.values()):
            if not process.process.is_alive():
                process.channel.hang_up()


def _is_plain(indices: Any) -> bool:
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
