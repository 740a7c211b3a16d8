"""`Stats`: the figures that the running totals give, and their printed table."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace._cache.memo import hit_rate
from headrace._config import Config
from headrace._core.stopwatch import ACTIVITIES
from headrace._engine.tally import Tally
from headrace._stats.advice import Diagnosis
from headrace._stats.places import Timings, places_of

# The table leaves out an activity with less than this share of its place's time.
_LEAST_SHOWN = 0.002


@dataclass(frozen=True)
class Stats:
    """A loader's figures, over all of its epochs so far."""

    batches: int
    samples: int
    samples_per_second: float
    # The share of the time that the training loop spent in the loader.
    wait_share: float
    # The seconds of each activity, summed over the places.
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
    # The training loop's time, from each `iter()` to the last `next()` of that epoch.
    seconds: float
    # The time of each activity in each place: "loop", "workers", "collector" and "device stage".
    places: dict[str, Timings]
    # How many workers found nothing in their share of a stream.
    empty_workers: int
    # The share of files that came from the cache, and its size. Both are None without one.
    cache_hit_rate: float | None
    cache_bytes: int | None

    def __str__(self) -> str:
        lines = [
            f"{self.samples_per_second:,.0f} samples/s over {self.batches:,} batches in "
            f"{self.seconds:.2f} s; the consumer waited {self.wait_share:.0%} of the time",
            *self._table(),
        ]
        fills = {"CPU": self.cpu_queue_fill, "GPU": self.gpu_queue_fill}
        facts = [
            f"{name} queue {fill:.0%} full" for name, fill in fills.items() if fill is not None
        ]
        counts = {
            "samples skipped": self.skipped_samples,
            "samples replaced": self.replaced_samples,
            "workers replaced": self.replaced_workers,
            "workers with nothing to read": self.empty_workers,
        }
        if self.cache_hit_rate is not None and self.cache_bytes is not None:
            facts.append(f"cache: {self.cache_hit_rate:.0%} hits, {self.cache_bytes / 1e6:,.1f} MB")
        facts += [f"{name}: {count}" for name, count in counts.items() if count]
        if facts:
            lines.append("; ".join(facts))
        return "\n".join([*lines, f"Advice: {self.advice}"])

    def _table(self) -> Iterator[str]:
        yield f"{'':<13}{'seconds':>9}{'ms/batch':>10}{'computing':>11}{'waiting':>9}{'no core':>9}"
        times = [
            place[self.bottleneck] for place in self.places.values() if self.bottleneck in place
        ]
        slowest = max(times, default=None)
        for name, place in self.places.items():
            whole = sum(time.seconds for time in place.values())
            yield f"{name:<13}{whole:>9.2f}"
            for activity, time in place.items():
                if time.seconds <= _LEAST_SHOWN * whole:
                    continue
                each = 1000 * time.seconds / max(1, self.batches)
                row = f"  {activity:<11}{time.seconds:>9.2f}{each:>10.2f}"
                if activity not in ("waiting", "idle"):
                    parts = (time.computing, 11), (time.waiting, 9), (time.no_core, 9)
                    row += "".join(f"{part / time.seconds:>{width}.0%}" for part, width in parts)
                yield row + ("  <- bottleneck" if time is slowest else "")


def summarise(config: Config, tally: Tally) -> Stats:
    places, seconds = places_of(tally), tally.totals().elapsed
    diagnosis = Diagnosis(config, tally, places)
    busy = {
        activity: sum(place[activity].seconds for place in places.values() if activity in place)
        for activity in ACTIVITIES
        if activity != "waiting"
    }

    def fill(total: float, depth: int) -> float | None:
        return total / tally.looks if depth and tally.looks else None

    return Stats(
        batches=tally.batches,
        samples=tally.samples,
        samples_per_second=tally.samples / seconds if seconds else 0.0,
        wait_share=diagnosis.wait_share,
        busy=busy,
        cpu_queue_fill=fill(tally.cpu_fill, tally.cpu_depth),
        gpu_queue_fill=fill(tally.gpu_fill, tally.gpu_depth),
        skipped_samples=tally.skipped_samples,
        replaced_samples=tally.replaced_samples,
        replaced_workers=tally.replaced_workers,
        bottleneck=diagnosis.bottleneck,
        advice=diagnosis.advice(),
        seconds=seconds,
        places=places,
        empty_workers=diagnosis.empty_workers,
        cache_hit_rate=hit_rate(tally.lines) if config.store else None,
        cache_bytes=config.store.held() if config.store else None,
    )
