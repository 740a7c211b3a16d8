"""What runs in a worker process."""

import faulthandler
import gc
import pickle
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from headrace import _seeds, _torch
from headrace._fetch import hugging_face, stacking
from headrace._fetch.datasets import seed_pipe
from headrace._fetch.recipe import Recipe
from headrace._messages import Begin, Failure, Result, Task, add_note
from headrace._transport import codec, memory
from headrace._transport.arena import Arena
from headrace._transport.channel import WorkerEnd
from headrace._workers import lifeline
from headrace._workers.worker import Worker

# Asks a worker for its stack. A process that has not set it up yet ignores this signal.
STACK_SIGNAL: signal.Signals | None = getattr(signal, "SIGURG", None)


def main(
    recipe: Recipe,
    number: int,
    seeds: tuple[int, int | None],
    connection: socket.socket,
    life: Connection,
    stacks: Connection,
) -> None:
    # Collecting what a fork inherited would copy its pages and run the trainer's finalizers.
    gc.freeze()
    lifeline.hold(life)
    _set_signals(stacks)
    base_seed, pipe_seed = seeds
    torch.set_num_threads(1)
    _seeds.seed_worker(base_seed, number)
    seed_pipe(recipe.dataset, pipe_seed)
    _torch.publish_worker_info(number, recipe.num_workers, base_seed + number, recipe.dataset)
    stacking.redirect()
    if recipe.positional:
        hugging_face.keep_epochs_private()
    with suppress(ConnectionError):  # the trainer hung up
        _Link(recipe, number, connection).serve()


def _set_signals(stacks: Connection) -> None:
    # Ctrl-C reaches the whole process group, and is the trainer's to handle. A handler, unlike
    # SIG_IGN, is not passed on to programs that the dataset runs.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)  # or the trainer's event loop would hear this worker's signals
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if STACK_SIGNAL is not None:
        faulthandler.register(STACK_SIGNAL, stacks.fileno())


class _Link:
    """Connects a worker to its socket and its shared memory."""

    def __init__(self, recipe: Recipe, number: int, connection: socket.socket) -> None:
        self._recipe = recipe
        self._number = number
        self._channel = WorkerEnd(connection)
        self._arena = Arena()
        self._put = self._arena.put if memory.CAN_SHARE else codec.inline
        self._worker = Worker(recipe, number, self._arena.empty if memory.CAN_SHARE else None)

    def serve(self) -> None:
        self._worker.serve(self._receive, self._reply)

    def _receive(self) -> Begin | Task | None:
        if (data := self._channel.receive()) is None:
            return None
        message = codec.unpack(pickle.loads(data), {})
        if not isinstance(message, Begin):
            return Task(*message)
        if self._recipe.positional:
            # Streams shuffle by this seed, so it must follow the epoch and not the process.
            seed = _seeds.derive(message.key[:3]) + self._number
            recipe = self._recipe
            _torch.publish_worker_info(self._number, recipe.num_workers, seed, recipe.dataset)
        return message

    def _reply(self, result: Result) -> None:
        try:
            packet = codec.pack(tuple(result), self._put)
        except Exception as error:
            add_note(error, "While sending a batch to the trainer.")
            packet = codec.pack(tuple(Result(error=Failure.of(error, self._worker.where))))
        manifest, descriptors = self._arena.seal()
        self._channel.send(pickle.dumps((tuple(manifest), packet)), descriptors)
