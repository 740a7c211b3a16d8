"""What the pool needs of its workers, whether they are processes or threads."""

from typing import NamedTuple, Protocol

from headrace._core.lifetime import Service
from headrace._core.messages import Begin, Result, Task


class Death(NamedTuple):
    """Says that a worker has died. It arrives after every result that the worker sent."""

    description: str
    advice: str = ""


class WorkerGroup(Service, Protocol):
    """Workers that are known by their numbers, from 0."""

    def start(self, worker: int) -> None:
        """Start a worker, or replace one that has died."""

    def retire(self, worker: int) -> None:
        """Tell a worker that holds no task to end, without waiting. No `Death` follows."""

    def worker_bytes(self) -> int:
        """The memory that one worker takes of its own."""

    def send(self, worker: int, message: Begin | Task) -> None:
        """Send without blocking. Raises `pickle.PicklingError` if the message cannot be pickled."""

    def receive(self, timeout: float) -> list[tuple[int, Result | Death]]:
        """Return what has arrived, each with its worker's number, or nothing after `timeout`.

        Only one thread may call this.
        """

    def stack(self, worker: int) -> str:
        """A traceback of what the worker is running now, for the warning about a stall."""
