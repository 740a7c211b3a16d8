"""Finds the stage that sets the pace, and chooses the advice."""

import math
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import DataLoader

from headrace._core.machine import usable_cores
from headrace._core.options import Options
from headrace._fetch.datasets import is_async
from headrace._pipeline.tally import Tally
from headrace._stats.advice import CORES_FULL, CURES, KEEPS_UP, NO_CURE, NOT_STARTED
from headrace._stats.places import COLLECTOR, DEVICE_STAGE, LOOP, WORKERS, Place

# Below this share of waiting, a faster loader would change nothing that matters.
_LITTLE_WAITING = 0.05
# A place that is busy for less than this share of the time does not limit the rate.
_SATURATED = 0.75
_NOT_BUSY = "waiting", "idle"
_USER_CODE = {"fetch": "the dataset", "transform": "transform", "collate": "collate_fn"}


class Diagnosis:
    """Places run side by side, so the busiest sets the pace. Within one, the stages take turns."""

    def __init__(
        self, loader: DataLoader[Any], options: Options, tally: Tally, places: dict[str, Place]
    ) -> None:
        self._loader, self._options, self._tally, self._places = loader, options, tally, places
        self._totals = totals = tally.totals()
        self._cores = usable_cores()
        self._workers = tally.num_workers
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._is_threaded = options.worker_type == "thread" and self._workers > 0
        counts = tally.samples_by_worker
        self.empty_workers = sum(not counts[worker] for worker in tally.ended_workers)
        # This many workers had as much to do as the busiest.
        self._readers = totals.worker_seconds / totals.elapsed if totals.elapsed else 0.0
        if tally.ended_workers and counts.total():
            self._readers = counts.total() / max(counts.values())

        consumer = places[LOOP]["consumer"].seconds
        self.wait_share = 1 - consumer / totals.elapsed if totals.elapsed else 0.0
        self._place = LOOP
        # Other places matter only if the loop waits for them. A busy loop slows its own threads.
        if self._longest("consumer", "startup") == "waiting":
            self._place = max(places.keys() - {COLLECTOR}, key=self._pace)
        self.bottleneck = "consumer"
        if self.wait_share > _LITTLE_WAITING:
            self.bottleneck = self._longest(*_NOT_BUSY)

    def advice(self) -> str:
        if not self._tally.batches:
            return NOT_STARTED
        if self.wait_share <= _LITTLE_WAITING:
            return KEEPS_UP
        # Even where the consumer takes longest, it is the loader's longest stage that can change.
        stage = self._longest("consumer", "idle")
        if stage not in ("sampler", "snapshot", "transfer") and self._is_too_cheap():
            return f"samples are too cheap for workers: {CURES['no workers']}"
        if stage == "startup":
            helps = self._workers and not self._loader.persistent_workers
            return f"starting an epoch takes longest: {CURES['persistent'] if helps else NO_CURE}"
        if stage == "sampler":
            return f"the sampler takes longest: {CURES['sampler']}"
        if stage == "snapshot":
            steps = 16 * getattr(self._loader, "snapshot_every_n_steps", 1)
            return f"state_dict() takes longest: {CURES['snapshots'].format(steps=steps)}"
        if stage == "transfer":
            return f"moving batches takes longest: {CURES['bytes']}"
        if self._workers and (advice := self._for_the_workers(stage)):
            return advice
        if stage == "decode":
            return f"decoding takes longest: {self._for_decoding()}"
        if stage in _USER_CODE:
            return self._for_user_code(stage)
        return f"the loader's own work for each batch takes longest: {NO_CURE}"

    def _pace(self, name: str) -> float:
        place = self._places[name]
        busy = sum(time.seconds for stage, time in place.items() if stage not in _NOT_BUSY)
        return busy / max(1.0, self._readers) if name == WORKERS else busy

    def _longest(self, *left_out: str) -> str:
        place = self._places[self._place]
        return max((s for s in place if s not in left_out), key=lambda s: place[s].seconds)

    def _for_the_workers(self, stage: str) -> str | None:
        """Advice on how the workers are used, which comes before advice on what they run."""
        if self._place == LOOP and stage in _USER_CODE and self._options.decode:
            return f"collate_fn takes longest: {CURES['early collate']}"
        if self._place == DEVICE_STAGE:
            return None
        if self.empty_workers or (self._tally.ended_workers and self._is_lopsided()):
            cure = CURES["shards"].format(workers=self._workers)
            return f"some workers have little or nothing to read: {cure}"
        if stage == "transport":
            return f"carrying batches between processes takes longest: {CURES['tensors']}"
        startup = self._places[LOOP]["startup"].seconds if self._place != LOOP else 0.0
        if stage == "waiting" or self._pace(self._place) < _SATURATED * (
            self._totals.elapsed - startup
        ):
            return f"the workers keep up, but not with every batch: {self._deeper(4)}"
        return None

    def _is_too_cheap(self) -> bool:
        only_loads = self._workers > 0 and DEVICE_STAGE not in self._places
        return only_loads and self._totals.is_too_cheap_for_workers(with_startup=False)

    def _is_lopsided(self) -> bool:
        return self._readers < _SATURATED * self._workers

    def _for_decoding(self) -> str:
        on_gpu = torch.device(self._options.device or "cpu").type == "cuda"
        cures = [] if self._options.cache else [CURES["cache"]]
        if self._place == DEVICE_STAGE and not on_gpu:
            cures.append(CURES["decode in workers"])
        elif torch.cuda.is_available() and not on_gpu:
            cures.append(CURES["gpu"])
        elif self._place != DEVICE_STAGE:
            cures += self._more_cores()
        return " Or: ".join(cures) or NO_CURE

    def _for_user_code(self, stage: str) -> str:
        who = _USER_CODE[stage]
        if self._waits(stage):
            return f"{who} waits rather than computes: {self._for_waiting(stage)}"
        cures = self._more_cores()
        if stage == "fetch" and not self._options.decode:
            cures.append(CURES["decode"])
        return f"{who} computes: {' Or: '.join(cures) or CORES_FULL}"

    def _waits(self, stage: str) -> bool:
        """Threads that fill the GIL or the cores also wait, but for one another."""
        time = self._places[self._place][stage]
        cores = 1 if self._is_threaded else self._cores
        is_full = time.computing > 0.6 * cores * self._totals.running
        return time.waiting > 0.6 * time.seconds and not is_full

    def _for_waiting(self, stage: str) -> str:
        tally, now = self._tally, self._options.item_concurrency
        if stage == "fetch" and self._is_stream:
            return CURES["keys"]
        # Only the samples of batches that a worker has been sent can be in flight.
        batches_each = tally.cpu_depth / self._workers if self._workers else 1
        most = round(batches_each * tally.samples / tally.batches)
        if stage != "collate" and now < most:
            cure = CURES["tasks" if is_async(self._loader.dataset) else "threads"]
            return cure.format(concurrency=min(most, max(16, 4 * now)))
        if stage != "collate" and now > most and self._workers:
            return self._deeper(2)
        if self._is_stream and self._is_threaded:
            return CURES["processes"]
        return CURES["workers"].format(workers=max(4, 2 * self._workers))

    def _more_cores(self) -> list[str]:
        if self._is_threaded and self._cores > 1:
            return [CURES["processes"]]
        if self._workers >= self._cores:
            return []
        # With none, loading and training take turns. Behind a long step, one or two hide it all.
        step = self._places[LOOP]["consumer"].seconds
        needed = math.ceil(min(self._cores, self._totals.loading / max(step, 1e-9)))
        wanted = min(max(needed, self._workers + 1), max(4, 2 * self._workers))
        return [CURES["workers"].format(workers=wanted)]

    def _deeper(self, factor: int) -> str:
        return CURES["prefetch"].format(depth=factor * self._tally.cpu_depth)
