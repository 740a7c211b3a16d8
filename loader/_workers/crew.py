"""What the pool needs of its workers, whether they are processes or threads."""

from typing import NamedTuple, Protocol

from headrace._lifetime import Service
from headrace._messages import Begin, Result, Task


class Death(NamedTuple):
    """The last that is heard of a worker, after all the results that it sent."""

    description: str
    advice: str = ""


class Crew(Service, Protocol):
    def start(self, worker: int) -> None:
        """Start a worker, or replace one that has died."""

    def send(self, worker: int, message: Begin | Task) -> None:
        """Never blocks. Raises `pickle.PicklingError` for a message that cannot travel."""

    def receive(self, timeout: float) -> list[tuple[int, Result | Death]]:
        """What has arrived, waiting at most `timeout` for anything. One thread calls this."""

    def stack(self, worker: int) -> str:
        """Where a worker is now."""
