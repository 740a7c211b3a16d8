"""Workers that are threads of the trainer's process."""

import sys
import threading
import traceback
from queue import Empty, SimpleQueue

from headrace._fetch.datasets import shard_pipe
from headrace._fetch.recipe import Recipe
from headrace._lifetime import join_thread
from headrace._messages import Begin, Result, Task
from headrace._seeds import generators_kept
from headrace._workers.crew import Death
from headrace._workers.worker import Worker


class _Thread(threading.Thread):
    def __init__(
        self, recipe: Recipe, number: int, results: "SimpleQueue[tuple[int, Result | Death] | None]"
    ) -> None:
        super().__init__(name=f"headrace-worker-{number}", daemon=True)
        self.inbox: SimpleQueue[Begin | Task | None] = SimpleQueue()
        self.initialised = threading.Event()
        self.worker: Worker | None = None
        self._told_to_stop = False
        self._recipe, self._number, self._results = recipe, number, results

    def run(self) -> None:
        number = self._number
        try:
            self.worker = Worker(self._recipe, number)
            self.initialised.set()
            if self._told_to_stop:  # before there was a worker to tell
                self.worker.stop()
            self.worker.serve(self.inbox.get, lambda result: self._results.put((number, result)))
        except BaseException as error:
            description = f"DataLoader worker thread {number} exited unexpectedly with {error!r}"
            self._results.put((number, Death(description)))
        finally:
            self.initialised.set()

    def stop(self) -> None:
        self._told_to_stop = True
        if self.worker:
            self.worker.stop()
        self.inbox.put(None)


class ThreadCrew:
    def __init__(self, recipe: Recipe) -> None:
        shard_pipe(recipe.dataset, recipe.world_size, recipe.rank)
        self._recipe = recipe
        self._threads: dict[int, _Thread] = {}
        self._results: SimpleQueue[tuple[int, Result | Death] | None] = SimpleQueue()

    def start(self, worker: int) -> None:
        if dead := self._threads.get(worker):
            dead.stop()
        thread = self._threads[worker] = _Thread(self._recipe, worker, self._results)
        if self._recipe.worker_init_fn is None:
            thread.start()
            return
        # Most such functions seed the global generators, which here are the trainer's.
        with generators_kept():
            thread.start()
            thread.initialised.wait()

    def send(self, worker: int, message: Begin | Task) -> None:
        self._threads[worker].inbox.put(message)

    def receive(self, timeout: float) -> list[tuple[int, Result | Death]]:
        try:
            arrived = [self._results.get(timeout=timeout)]
        except Empty:
            return []
        arrived += [self._results.get() for _ in range(self._results.qsize())]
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
        self._results.put(None)  # wakes `receive`

    def join(self, deadline: float) -> None:
        for thread in self._threads.values():
            join_thread(thread, deadline)
        self._threads.clear()
        self._results = SimpleQueue()
