"""Running totals. Only `next()` adds to them, so they need no lock."""

from operator import add

from headrace._messages import Result


class Tally:
    def __init__(self) -> None:
        self.num_workers = self.cpu_depth = self.gpu_depth = 0
        self.streaming = False
        self.batches = self.samples = 0
        self.elapsed = self.waited = 0.0
        self.loading: tuple[float, ...] = (0.0,) * 5  # as `Result.times`
        self.staged_decode = self.staged_transfer = 0.0
        self.late_collate = self.late_transfer = 0.0  # inside `next()`
        # Batches that were ready in each queue, summed over `looks` calls of `next()`.
        self.looks = self.cpu_ready = self.gpu_ready = 0
        self.skipped_samples = self.replaced_samples = self.replaced_workers = 0
        self._latest = 0.0

    def set_layout(self, num_workers: int, cpu_depth: int, gpu_depth: int) -> None:
        self.num_workers, self.cpu_depth, self.gpu_depth = num_workers, cpu_depth, gpu_depth

    def begin_epoch(self) -> None:
        """The time between epochs is neither the loader's nor the training step's."""
        self._latest = 0.0

    def add_wait(self, began: float, ended: float) -> None:
        self.waited += ended - began
        self.elapsed += ended - (self._latest or began)
        self._latest = ended

    def add_batch(self, result: Result) -> None:
        self.batches += 1
        self.samples += result.size
        self.loading = tuple(map(add, self.loading, result.times))
        if result.staged:
            self.staged_decode += result.staged[0]
            self.staged_transfer += result.staged[1]

    def add_error(self, on_error: str) -> None:
        if on_error == "skip":
            self.skipped_samples += 1
        else:
            self.replaced_samples += 1
