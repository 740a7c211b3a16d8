"""Workers that are threads of the trainer's process."""

import sys
import threading
import traceback
from queue import SimpleQueue

from headrace._config import Config
from headrace._core.datasets import shard_pipe
from headrace._core.lifetime import join_thread
from headrace._core.machine import cuda_setter
from headrace._core.mailbox import Mailbox
from headrace._core.messages import Begin, Result, Startup, Task
from headrace._core.seeds import generators_kept
from headrace._core.sources import keeps_state
from headrace._engine.workers.pool import Death
from headrace._engine.workers.worker import Worker


class _Thread(threading.Thread):
    """One worker thread. It takes its messages from `inbox`, and puts its answers in `results`."""

    def __init__(
        self,
        config: Config,
        number: int,
        startup: Startup,
        results: Mailbox[tuple[int, Result | Death] | None],
    ) -> None:
        super().__init__(name=f"headrace-worker-{number}", daemon=True)
        self.inbox: SimpleQueue[Begin | Task | None] = SimpleQueue()
        # This gets an item once `worker_init_fn` has run, or the thread has ended.
        self.initialised: SimpleQueue[None] = SimpleQueue()
        self.worker: Worker | None = None
        self._told_to_stop = False
        self._config, self._number, self._results = config, number, results
        self._startup = startup
        self._set_cuda = cuda_setter()
        # A stream with a state keeps its position in the dataset, which threads share. An earlier
        # thread may still be in a slow read that will move that position, so wait for it to end.
        self._predecessors = [
            thread
            for thread in threading.enumerate()
            if isinstance(thread, _Thread) and thread._is_leaving(config.dataset)
        ]

    def run(self) -> None:
        number = self._number
        try:
            self._set_cuda()
            self.worker = Worker(self._config, number, self._startup)
            self.initialised.put(None)
            if self._told_to_stop:  # `stop` was called before there was a worker.
                self.worker.stop()
            while self._predecessors:
                self._predecessors.pop().join()
            self.worker.serve(self.inbox.get, lambda result: self._results.put((number, result)))
        except BaseException as error:
            description = f"DataLoader worker thread {number} exited unexpectedly with {error!r}"
            self._results.put((number, Death(description)))
        finally:
            self.initialised.put(None)

    def stop(self) -> None:
        self._told_to_stop = True
        if self.worker:
            self.worker.stop()
        self.inbox.put(None)

    def _is_leaving(self, stream: object) -> bool:
        is_reader = self._config.streaming and self._config.dataset is stream
        return self._told_to_stop and is_reader and keeps_state(stream) and self.is_alive()


class ThreadWorkers:
    """A `WorkerGroup` of threads, which share the trainer's copy of the dataset."""

    def __init__(self, config: Config, startup: Startup) -> None:
        shard_pipe(config.dataset, startup.world_size, startup.rank)
        self._startup = startup
        self._config = config
        self._threads: dict[int, _Thread] = {}
        self._results: Mailbox[tuple[int, Result | Death] | None] = Mailbox()

    def start(self, worker: int) -> None:
        if dead := self._threads.get(worker):
            dead.stop()
        thread = self._threads[worker] = _Thread(self._config, worker, self._startup, self._results)
        if self._config.worker_init_fn is None:
            thread.start()
            return
        # Most such functions seed the global generators, which here are the trainer's.
        with generators_kept():
            thread.start()
            thread.initialised.get()

    def retire(self, worker: int) -> None:
        self._threads[worker].stop()

    def worker_bytes(self) -> int:
        return 0

    def send(self, worker: int, message: Begin | Task) -> None:
        self._threads[worker].inbox.put(message)

    def receive(self, timeout: float) -> list[tuple[int, Result | Death]]:
        arrived = [self._results.take(timeout)]
        arrived += [self._results.take(0) for _ in range(len(self._results))]
        return [arrival for arrival in arrived if arrival]

    def stack(self, worker: int) -> str:
        frames = sys._current_frames()
        threads = [self._threads[worker]]
        lanes = [thread for thread in threading.enumerate() if thread.name == "headrace-lane"]
        stacks = (frames.get(thread.ident or 0) for thread in (*threads, *lanes))
        return "\n".join(dict.fromkeys("".join(traceback.format_stack(s)) for s in stacks if s))

    def stop(self) -> None:
        for thread in self._threads.values():
            thread.stop()
        self._results.put(None)  # This wakes `receive`.

    def join(self, deadline: float) -> None:
        for thread in self._threads.values():
            join_thread(thread, deadline)
        self._threads.clear()
        self._results = Mailbox()
