"""What runs in a worker process."""

import faulthandler
import pickle
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from headrace._config import Config
from headrace._core import seeds, torch_private
from headrace._core.datasets import seed_pipe
from headrace._core.messages import Begin, Failure, Result, Startup, Task, add_note
from headrace._engine.fetch import stacking
from headrace._engine.transport import codec, memory
from headrace._engine.transport.arena import Arena
from headrace._engine.transport.channel import WorkerEnd
from headrace._engine.workers import lifeline
from headrace._engine.workers.launch import leave_inherited_garbage
from headrace._engine.workers.worker import Worker

# This signal asks a worker for its stack. A process that has no handler for it yet ignores it.
STACK_SIGNAL: signal.Signals | None = getattr(signal, "SIGURG", None)


def main(
    config: Config,
    number: int,
    startup: Startup,
    connection: socket.socket,
    life: Connection,
    stacks: Connection,
) -> None:
    """Set the process up as torch sets up a worker, and answer tasks until the trainer hangs up.

    Tasks and results go through `connection`. `life` is the worker's end of its lifeline, and
    `stacks` is where it writes its traceback when it is asked for one.
    """
    leave_inherited_garbage()
    lifeline.hold(life)
    _set_signals(stacks)
    torch.set_num_threads(1)
    seeds.seed_worker(startup.seed, number)
    seed_pipe(config.dataset, startup.pipe_seed)
    _publish(config, number, startup.seed)
    stacking.redirect()
    if startup.setup:
        startup.setup()
    with suppress(ConnectionError):  # The trainer has hung up.
        _Link(config, number, startup, connection).serve()


def _publish(config: Config, number: int, seed: int) -> None:
    count = max(config.num_workers, number + 1)  # Under "auto", workers may have been added.
    torch_private.publish_worker_info(number, count, seed + number, config.dataset)


def _set_signals(stacks: Connection) -> None:
    # Ctrl-C reaches the whole process group, and is the trainer's to handle. A handler, unlike
    # SIG_IGN, is not passed on to programs that the dataset runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)  # Otherwise the trainer's event loop would get our signals.
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, stacks.fileno())


class _Link:
    """Connects a worker to its socket and its shared memory."""

    def __init__(
        self, config: Config, number: int, startup: Startup, connection: socket.socket
    ) -> None:
        self._config = config
        self._number = number
        self._channel = WorkerEnd(connection)
        self._arena = Arena()
        self._put = self._arena.put if memory.CAN_SHARE else codec.inline
        allocate = self._arena.empty if memory.CAN_SHARE else None
        self._worker = Worker(config, number, startup, allocate)

    def serve(self) -> None:
        self._worker.serve(self._receive, self._reply)

    def _receive(self) -> Begin | Task | None:
        if (data := self._channel.receive()) is None:
            return None
        message = codec.unpack(pickle.loads(data), {})
        if not isinstance(message, Begin):
            return Task(*message)
        if message.worker_seed is not None:
            _publish(self._config, self._number, message.worker_seed)
        return message

    def _reply(self, result: Result) -> None:
        try:
            packet = codec.pack(tuple(result), self._put)
        except Exception as error:
            add_note(error, "While sending a batch to the trainer.")
            packet = codec.pack(tuple(Result(error=Failure.of(error, self._worker.where))))
        manifest, descriptors = self._arena.seal()
        self._channel.send(pickle.dumps((tuple(manifest), packet)), descriptors)
