"""Turns the running totals into figures, a bottleneck and one piece of advice."""

from dataclasses import dataclass

from headrace._options import Options
from headrace._stats.advice import LITTLE_WAITING, advise
from headrace._stats.tally import Tally

_STAGES = "fetch", "transform", "collate", "decode", "transfer", "consumer"


@dataclass(frozen=True)
class Stats:
    """A loader's figures, over all of its epochs so far."""

    batches: int
    samples: int
    samples_per_second: float
    # The share of the time that the training loop spent inside `next()`.
    wait_share: float
    # Seconds in each stage, summed over the workers, and in the training loop ("consumer").
    busy: dict[str, float]
    # The mean share of each queue that held a finished batch. None where there is no such queue.
    cpu_queue_fill: float | None
    gpu_queue_fill: float | None
    skipped_samples: int
    replaced_samples: int
    replaced_workers: int
    # One of the keys of `busy`.
    bottleneck: str
    advice: str

    def __str__(self) -> str:
        lines = [
            f"{self.samples_per_second:,.0f} samples/s over {self.batches:,} batches; "
            f"the consumer waited {self.wait_share:.0%} of the time",
            f"{'stage':<10}{'busy (s)':>10}{'ms/batch':>10}",
        ]
        for stage, seconds in self.busy.items():
            mark = "  <- bottleneck" if stage == self.bottleneck else ""
            each = 1000 * seconds / max(1, self.batches)
            lines.append(f"{stage:<10}{seconds:>10.2f}{each:>10.2f}{mark}")
        fills = {"CPU": self.cpu_queue_fill, "GPU": self.gpu_queue_fill}
        queues = [
            f"{name} queue {fill:.0%} full" for name, fill in fills.items() if fill is not None
        ]
        counts = {
            "samples skipped": self.skipped_samples,
            "samples replaced": self.replaced_samples,
            "workers replaced": self.replaced_workers,
        }
        if facts := queues + [f"{name}: {count}" for name, count in counts.items() if count]:
            lines.append("; ".join(facts))
        return "\n".join([*lines, f"Advice: {self.advice}"])


def summarise(tally: Tally, options: Options) -> Stats:
    fetch, _, transform, collate, decode = tally.loading
    consumer = max(0.0, tally.elapsed - tally.waited)
    wait_share = tally.waited / tally.elapsed if tally.elapsed else 0.0
    in_workers = {"fetch": fetch, "transform": transform, "collate": collate, "decode": decode}
    in_stage = {"decode": tally.staged_decode, "transfer": tally.staged_transfer}
    in_loop = {"collate": tally.late_collate, "transfer": tally.late_transfer, "consumer": consumer}
    places = [in_workers, in_stage, in_loop]
    busy = {stage: sum(place.get(stage, 0.0) for place in places) for stage in _STAGES}

    slowest = busy
    if tally.num_workers:
        # The places run side by side, so the slowest sets the pace. Within one, stages take turns.
        places[0] = {stage: seconds / tally.num_workers for stage, seconds in in_workers.items()}
        slowest = max(places, key=lambda place: sum(place.values()))
    bottleneck = (
        max(slowest, key=slowest.__getitem__) if wait_share > LITTLE_WAITING else "consumer"
    )

    def fill(ready: int, depth: int) -> float | None:
        return ready / (depth * tally.looks) if depth and tally.looks else None

    return Stats(
        batches=tally.batches,
        samples=tally.samples,
        samples_per_second=tally.samples / tally.elapsed if tally.elapsed else 0.0,
        wait_share=wait_share,
        busy=busy,
        cpu_queue_fill=fill(tally.cpu_ready, tally.cpu_depth),
        gpu_queue_fill=fill(tally.gpu_ready, tally.gpu_depth),
        skipped_samples=tally.skipped_samples,
        replaced_samples=tally.replaced_samples,
        replaced_workers=tally.replaced_workers,
        bottleneck=bottleneck,
        advice=advise(bottleneck, wait_share, tally, options),
    )
