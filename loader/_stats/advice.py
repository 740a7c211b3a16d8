"""Finds the activity that sets the pace, and looks up its cause and remedy in a table."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from headrace._config import Config
from headrace._core.datasets import is_async
from headrace._core.machine import usable_cores
from headrace._engine.tally import Tally
from headrace._stats.places import COLLECTOR, DEVICE_STAGE, LOOP, WORKERS, Timings

# Below this share of waiting, a faster loader would change nothing that matters.
_LITTLE_WAITING = 0.05
# A place that is busy for less than this share of the time does not limit the rate.
_SATURATED = 0.75
_NOT_BUSY = "waiting", "idle"
_USER_CODE = {"fetch": "the dataset", "transform": "transform", "collate": "collate_fn"}
_OWN_FILES = "Each worker must open its own files, and a stream must split itself among them."

# Each remedy says what it asks of the user's code, and has a case in benchmarks/advice.py.
CURES = {
    "workers": "try num_workers={workers}. " + _OWN_FILES,
    "no workers": "try num_workers=0. Then worker_init_fn does not run.",
    "processes": 'threads share the GIL, so try worker_type="process". ' + _OWN_FILES,
    "persistent": (
        "try persistent_workers=True. Workers then miss later changes to the dataset object."
    ),
    "threads": (
        "try item_concurrency={concurrency}, but only if that code is thread-safe. Threads that "
        "seek and read one shared file get wrong records."
    ),
    "tasks": (
        "try item_concurrency={concurrency}, but only if samples share no cursor or connection "
        "across an await."
    ),
    "prefetch": "try prefetch_depth={depth}, which takes memory for that many batches.",
    "keys": (
        "yield keys, load them in a thread-safe transform, and then raise item_concurrency. "
        "From __aiter__, yield awaitables."
    ),
    "shards": "split the stream into {shards} or more shards of similar size.",
    "sampler": "it runs in the training loop, where workers cannot help. Draw indices in bulk.",
    "snapshots": (
        "try snapshot_every_n_steps={steps}. A resume then reads up to that many batches again."
    ),
    "tensors": "have collate_fn return a few tensors in place of many Python objects.",
    "early collate": "with decode it runs inside next(), so move work on samples to transform.",
    "decode": "if it decodes images, try decode=True. Pixels can then differ slightly.",
    "cached": (
        "if it reads with OpenCV, try cache=True. For any other reader, such as one for audio, "
        "also wrap that function in headrace.cached."
    ),
    "cache": "try cache=True, which keeps decoded images on disk for later epochs.",
    "decode in workers": 'on the CPU, backend="auto" spreads it over the workers.',
    "gpu": 'try device="cuda".',
    "bytes": "send fewer bytes, such as uint8 images that are converted on the GPU.",
}


class Diagnosis:
    """Places run side by side, so the busiest sets the pace. Within one, activities take turns."""

    def __init__(self, config: Config, tally: Tally, places: dict[str, Timings]) -> None:
        self.config, self.tally, self._places = config, tally, places
        self.totals = totals = tally.totals()
        self.cores, self.workers = usable_cores(), tally.num_workers
        counts = tally.samples_by_worker
        self.empty_workers = sum(not counts[worker] for worker in tally.ended_workers)
        # This many workers had as much to do as the busiest.
        self._readers = totals.worker_seconds / totals.elapsed if totals.elapsed else 0.0
        if tally.ended_workers and counts.total():
            self._readers = counts.total() / max(counts.values())
        self._step = places[LOOP]["consumer"].seconds
        self.wait_share = 1 - self._step / totals.elapsed if totals.elapsed else 0.0
        self.place = LOOP
        # Other places matter only if the loop waits for them. A busy loop slows its own threads.
        if self._longest("consumer", "startup") == "waiting":
            self.place = max(places.keys() - {COLLECTOR}, key=self._pace)
        is_waiting = self.wait_share > _LITTLE_WAITING
        self.bottleneck = self._longest(*_NOT_BUSY) if is_waiting else "consumer"
        # Even where the consumer takes longest, it is the loader's longest part that can change.
        self.activity = self._longest("consumer", "idle")

    def advice(self) -> str:
        if not self.tally.batches:
            return "no batch has been delivered yet."
        if self.wait_share <= _LITTLE_WAITING:
            return "the loader keeps up; the training step sets the pace."
        cause = next(
            c
            for c in _CAUSES
            if self.activity in (c.activities or [self.activity]) and c.holds(self)
        )
        config, needed = self.config, math.ceil(self.totals.loading / max(self._step, 1e-9))
        doubled = max(4, 2 * self.workers)
        settings = {
            # Behind a long step, one or two workers hide all computing.
            "workers": doubled
            if self.waits
            else min(max(min(needed, self.cores), self.workers + 1), doubled),
            "shards": self.workers,
            "concurrency": min(self.most_in_flight, max(16, 4 * config.item_concurrency)),
            "depth": (4 if self.is_uneven else 2) * self.tally.cpu_depth,
            "steps": 16 * (config.snapshot_every_n_steps or 1),
        }
        cures = [
            CURES[name].format(**settings) for name, helps in cause.cures.items() if helps(self)
        ]
        finding = cause.finding.format(who=_USER_CODE.get(self.activity))
        return f"{finding}: {' Or: '.join(cures[: cause.most]) or cause.otherwise}"

    @property
    def is_too_cheap(self) -> bool:
        only_loads = self.workers > 0 and DEVICE_STAGE not in self._places
        return only_loads and self.totals.is_too_cheap_for_workers(with_startup=False)

    @property
    def is_lopsided(self) -> bool:
        is_skewed = self.tally.ended_workers and self._readers < _SATURATED * self.workers
        return bool(self.empty_workers or is_skewed) and self.place != DEVICE_STAGE

    @property
    def is_uneven(self) -> bool:
        if not self.workers or self.place == DEVICE_STAGE:
            return False
        startup = self._places[LOOP]["startup"].seconds if self.place != LOOP else 0.0
        has_slack = self._pace(self.place) < _SATURATED * (self.totals.elapsed - startup)
        return has_slack or self.activity == "waiting"

    @property
    def waits(self) -> bool:
        """Threads that fill the GIL or the cores also wait, but for one another."""
        time = self._places[self.place][self.activity]
        cores = 1 if self.config.threaded else self.cores
        is_full = time.computing > 0.6 * cores * self.totals.running
        return time.waiting > 0.6 * time.seconds and not is_full

    @property
    def most_in_flight(self) -> int:
        """Only the samples of batches that a worker has been sent can be in flight."""
        batches_each = self.tally.cpu_depth / self.workers if self.workers else 1
        return round(batches_each * self.tally.samples / self.tally.batches)

    @property
    def spare_lanes(self) -> int:
        return (
            0 if self.activity == "collate" else self.most_in_flight - self.config.item_concurrency
        )

    def _pace(self, name: str) -> float:
        busy = sum(
            time.seconds for each, time in self._places[name].items() if each not in _NOT_BUSY
        )
        return busy / max(1.0, self._readers) if name == WORKERS else busy

    def _longest(self, *left_out: str) -> str:
        place = self._places[self.place]
        return max(
            (each for each in place if each not in left_out), key=lambda each: place[each].seconds
        )


Test = Callable[[Diagnosis], object]


def _always(diagnosis: Diagnosis) -> bool:
    return True


class _Cause(NamedTuple):
    """A row of the table. The first whose activity and test fit gives the advice."""

    activities: tuple[str, ...]  # With none, it fits any.
    finding: str
    cures: dict[str, Test]
    holds: Test = _always
    most: int | None = None  # how many of the cures that would help are named
    otherwise: str = "no option would change that."


_MORE_CORES: dict[str, Test] = {
    "processes": lambda d: d.config.threaded and d.cores > 1 and d.place != DEVICE_STAGE,
    "workers": lambda d: not d.config.threaded and d.workers < d.cores and d.place != DEVICE_STAGE,
}
_CAUSES = [
    _Cause(("sampler",), "the sampler takes longest", {"sampler": _always}),
    _Cause(("snapshot",), "state_dict() takes longest", {"snapshots": _always}),
    _Cause(("transfer",), "moving batches takes longest", {"bytes": _always}),
    _Cause(
        (), "samples are too cheap for workers", {"no workers": _always}, lambda d: d.is_too_cheap
    ),
    _Cause(
        ("startup",),
        "starting an epoch takes longest",
        {"persistent": lambda d: d.workers and not d.config.persistent_workers},
    ),
    _Cause(
        (*_USER_CODE,),
        "collate_fn takes longest",
        {"early collate": _always},
        lambda d: d.workers and d.place == LOOP and d.config.decode,
    ),
    _Cause(
        (),
        "some workers have little or nothing to read",
        {"shards": _always},
        lambda d: d.is_lopsided,
    ),
    _Cause(
        ("transport",),
        "carrying batches between processes takes longest",
        {"tensors": lambda d: d.workers},
    ),
    _Cause(
        (),
        "the workers keep up, but not with every batch",
        {"prefetch": _always},
        lambda d: d.is_uneven,
    ),
    _Cause(
        ("decode",),
        "decoding takes longest",
        {
            "cache": lambda d: not d.config.cache,
            "decode in workers": lambda d: d.place == DEVICE_STAGE and not d.config.on_cuda,
            "gpu": lambda d: torch.cuda.is_available() and not d.config.on_cuda,
            **_MORE_CORES,
        },
    ),
    _Cause(
        (*_USER_CODE,),
        "{who} waits rather than computes",
        {
            "keys": lambda d: d.activity == "fetch" and d.config.streaming,
            "tasks": lambda d: d.spare_lanes > 0 and is_async(d.config.dataset),
            "threads": lambda d: d.spare_lanes > 0,
            "prefetch": lambda d: d.spare_lanes < 0 and d.workers,
            "processes": lambda d: d.config.streaming and d.config.threaded,
            "workers": _always,
        },
        lambda d: d.waits,
        most=1,
    ),
    _Cause(
        (*_USER_CODE,),
        "{who} computes",
        {
            **_MORE_CORES,
            "decode": lambda d: d.activity == "fetch" and not d.config.decode,
            "cached": lambda d: d.activity == "fetch" and not d.tally.lines,
        },
        otherwise="the cores are full, so only less work for each sample would help.",
    ),
    _Cause((), "the loader's own work for each batch takes longest", {}),
]
