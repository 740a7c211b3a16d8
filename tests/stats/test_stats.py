"""`stats()`: each stage is slowed in turn, and must be named with the right advice."""

import asyncio
import io
import os
import subprocess
import sys
import time

import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, default_collate, get_worker_info
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder, StatefulDataLoader
from headrace._stats import advice
from support import wait_until

# The slow stage takes this long for each batch, and the others a few hundred microseconds.
SLOW = 0.04
any_workers = pytest.mark.parametrize("num_workers", [0, 1])


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(advice, "usable_cores", lambda: 8)


@pytest.fixture(autouse=True, scope="module")
def slower_than_starting_a_worker():
    """A process that has run many tests forks slowly, and that must not be the bottleneck."""
    global SLOW
    starts = [stats_of(range(2), num_workers=1).places["loop"]["startup"] for _ in range(3)]
    SLOW = max(SLOW, max(start.seconds for start in starts) / 2)


def wait(*values):
    time.sleep(SLOW / 2)
    return values[-1]


def compute(value):
    end = time.thread_time() + SLOW / 2
    while time.thread_time() < end:
        pass
    return value


class Calls:
    def __init__(self, load, length=16):
        self.load, self.length = load, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.load(index)


def stats_of(dataset, step=0.0, batch_size=2, **options):
    loader = DataLoader(dataset, batch_size, **options)
    for _ in loader:
        time.sleep(step)
    return loader.stats()


@any_workers
def test_a_fetch_that_waits_calls_for_item_concurrency(num_workers):
    stats = stats_of(Calls(wait), num_workers=num_workers)
    assert stats.bottleneck == "fetch"
    assert "try item_concurrency=" in stats.advice
    assert "only if that code is thread-safe" in stats.advice
    assert stats.wait_share > 0.5
    assert stats.busy["fetch"] >= 8 * SLOW


def test_lanes_that_are_all_in_use_call_for_a_deeper_queue():
    stats = stats_of(Calls(wait, 64), num_workers=1, item_concurrency=64)
    assert stats.bottleneck == "fetch"
    assert "try prefetch_depth=" in stats.advice


@any_workers
def test_a_fetch_that_computes_calls_for_workers_or_decode(num_workers):
    stats = stats_of(Calls(compute), num_workers=num_workers)
    assert stats.bottleneck == "fetch"
    assert "num_workers=4" in stats.advice
    assert "decode=True" in stats.advice and "headrace.cached" in stats.advice


@any_workers
@pytest.mark.parametrize("item_concurrency", [1, 2])
def test_a_slow_transform(num_workers, item_concurrency):
    stats = stats_of(
        range(16 * item_concurrency),
        transform=wait,
        num_workers=num_workers,
        item_concurrency=item_concurrency,
    )
    assert stats.bottleneck == "transform"
    assert stats.advice.startswith("transform waits")


def test_a_stream_that_waits_is_told_to_yield_keys():
    class Waits(IterableDataset):
        def __iter__(self):
            return map(wait, range(8))

    assert "yield keys" in stats_of(Waits()).advice


@any_workers
def test_a_slow_collate_fn(num_workers):
    stats = stats_of(
        range(32), collate_fn=lambda s: wait(default_collate(s)), num_workers=num_workers
    )
    assert stats.bottleneck == "collate"
    assert stats.advice.startswith("collate_fn waits")


def jpeg(side):
    Image.effect_noise((side, side), 64).convert("RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@any_workers
@pytest.mark.parametrize("backend", ["auto", "dali", "pillow"])
def test_a_slow_decode(num_workers, backend):
    decoder = ImageDecoder(v2.Resize(64), backend=backend)
    stats = stats_of([jpeg(1500)] * 8, decode=decoder, num_workers=num_workers)
    assert stats.bottleneck == "decode"
    assert "cache=True" in stats.advice


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("backend", ["pillow", "dali"])
def test_a_slow_collate_fn_after_decode(backend, lanes):
    decoder = ImageDecoder(backend=backend)
    stats = stats_of(
        [jpeg(8)] * 64, decode=decoder, collate_fn=wait, num_workers=1, item_concurrency=lanes
    )
    assert stats.bottleneck == "collate"
    assert ("inside next()" in stats.advice) == (lanes > 1)


class SlowToMove:
    def __init__(self, samples):
        pass

    def to(self, device):
        return wait(torch.zeros(1, device=device))


@any_workers
def test_a_slow_transfer(num_workers):
    stats = stats_of(range(32), collate_fn=SlowToMove, device="meta", num_workers=num_workers)
    assert stats.bottleneck == "transfer"


@any_workers
def test_a_slow_consumer(num_workers):
    stats = stats_of(range(16), step=SLOW, num_workers=num_workers)
    assert stats.bottleneck == "consumer"
    assert stats.wait_share < 0.5
    assert (stats.batches, stats.samples) == (8, 16)
    assert 0 < stats.samples_per_second <= 2 / SLOW


def test_queues_are_full_behind_a_slow_consumer_and_empty_before_a_slow_dataset():
    options = {"num_workers": 1, "decode": ImageDecoder(backend="dali"), "prefetch_depth": 1}
    loader = DataLoader([jpeg(8)] * 40, 2, **options)
    iterator = iter(loader)
    for _ in range(10):
        wait_until(lambda: iterator.engine._stage.ready == 2)
        next(iterator)
    assert loader.stats().gpu_queue_fill == 1

    assert stats_of(range(40), step=SLOW, num_workers=1).cpu_queue_fill > 0.6
    starved = stats_of(Calls(wait), num_workers=1)
    assert starved.cpu_queue_fill < 0.4
    assert starved.gpu_queue_fill is None


def test_prints_as_a_short_table_with_one_piece_of_advice():
    lines = str(stats_of(Calls(wait), num_workers=1)).splitlines()
    assert len(lines) < 24
    assert [line.split()[0] for line in lines if "bottleneck" in line] == ["fetch"]
    assert lines[-1].startswith("Advice: the dataset waits")


def test_the_cache_reports_its_hits_and_is_not_advised_twice():
    files = [jpeg(side) for side in range(1000, 1004)]
    with DataLoader(files, None, decode=v2.Resize(8), cache=True) as loader:
        list(loader), list(loader)
        stats = loader.stats()
    assert (stats.cache_hit_rate, stats.cache_bytes > 0) == (0.5, True)
    assert "cache: 50% hits" in str(stats)
    assert "cache" not in stats.advice
    assert stats_of(range(4)).cache_hit_rate is None


def test_a_loader_that_has_not_run_says_so():
    stats = DataLoader(range(4)).stats()
    assert stats.samples_per_second == 0
    assert "no batch" in str(stats)


class Slow(IterableDataset):
    """A stream, or a sampler, whose items and whose state can each be made slow."""

    def __init__(self, item=int, state=int, readers=2):
        self.item, self.state, self.readers = item, state, readers

    def __iter__(self):
        first = info.id if (info := get_worker_info()) else 0
        return map(self.item, range(first, first + 16 * (first < self.readers)))

    def state_dict(self):
        return {"done": self.state(0)}

    def load_state_dict(self, state):
        pass


class SlowToCarry:
    def __init__(self, samples):
        pass

    def __reduce__(self):
        return compute, (compute(0),)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "item_concurrency": 2, "transform": wait},
        {"num_workers": 1, "worker_type": "thread"},
    ],
)
def test_each_place_adds_up_to_the_time_of_the_epochs(options):
    loader, seconds = StatefulDataLoader(Calls(wait, 8), 2, seed=0, **options), 0
    for _ in range(2):
        time.sleep(SLOW)
        began = time.perf_counter()
        for _ in loader:
            time.sleep(0.01)
        seconds += time.perf_counter() - began
    stats = loader.stats()
    assert seconds - SLOW < stats.seconds <= seconds
    for name, place in stats.places.items():
        whole = stats.seconds * (loader.num_workers if name == "workers" else 1)
        assert sum(time.seconds for time in place.values()) == pytest.approx(whole, rel=0.02)
    assert stats.busy["consumer"] >= 8 * 0.01


@any_workers
def test_a_slow_sampler(num_workers):
    stats = stats_of(range(16), sampler=Slow(compute), num_workers=num_workers)
    assert stats.bottleneck == "sampler"
    assert stats.places["loop"]["sampler"].computing == pytest.approx(8 * SLOW, rel=0.1)
    assert stats.advice.startswith("the sampler")


@pytest.mark.parametrize(
    ("place", "dataset", "options"),
    [
        ("workers", Slow(state=wait), {}),
        ("workers", Slow(state=wait), {"item_concurrency": 2}),
        ("loop", range(16), {"sampler": Slow(state=wait)}),
    ],
)
def test_slow_snapshots(place, dataset, options):
    loader = StatefulDataLoader(dataset, seed=0, num_workers=1, **options)
    list(loader)
    stats = loader.stats()
    assert stats.bottleneck == "snapshot"
    assert stats.places[place]["snapshot"].seconds > 4 * SLOW
    assert "snapshot_every_n_steps=16" in stats.advice


def test_slow_transport_shows_on_both_sides():
    stats = stats_of(range(16), collate_fn=SlowToCarry, num_workers=1)
    assert stats.places["loop"]["transport"].computing >= 8 * SLOW / 2
    assert stats.places["workers"]["transport"].computing >= 7 * SLOW / 2


def test_a_worker_with_nothing_to_read_is_seen():
    stats = stats_of(Slow(compute, readers=1), num_workers=2)
    assert stats.empty_workers == 1
    assert stats.places["workers"]["idle"].seconds > 7 * SLOW
    assert "2 or more shards" in stats.advice
    assert stats_of(Slow(), num_workers=2).empty_workers == 0


def test_samples_can_be_too_cheap_for_workers():
    assert "num_workers=0" in stats_of(range(4000), num_workers=1).advice


def test_the_wait_for_any_worker_to_start_counts_as_startup():
    def second_is_late(worker):
        time.sleep(worker * 10 * SLOW)

    loop = stats_of(range(8), num_workers=2, worker_init_fn=second_is_late).places["loop"]
    assert loop["startup"].seconds > 9 * SLOW


def test_slow_starts_call_for_persistent_workers():
    stats = stats_of(Calls(wait, 4), num_workers=1, worker_init_fn=lambda _: time.sleep(10 * SLOW))
    assert stats.bottleneck == "startup"
    assert "persistent_workers=True" in stats.advice


@pytest.mark.parametrize("item_concurrency", [1, 2])
def test_waiting_and_computing_are_told_apart_within_one_batch(item_concurrency):
    def transform(index, sample):
        return compute(sample)

    stats = stats_of(Calls(wait), transform=transform, item_concurrency=item_concurrency)
    fetch, transform = (stats.places["loop"][stage] for stage in ("fetch", "transform"))
    assert fetch.computing < SLOW < fetch.waiting
    assert transform.computing > 6 * SLOW


def test_an_async_dataset_that_computes_is_seen_to():
    class Awaits(Calls):
        async def __getitem__(self, index):
            await asyncio.sleep(0)
            return compute(index)

    fetch = stats_of(Awaits(None), item_concurrency=2).places["loop"]["fetch"]
    assert 3 * SLOW < fetch.computing < 9 * SLOW


def test_waiting_for_a_core_is_not_taken_for_storage():
    core = {min(os.sched_getaffinity(0))}
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        for rival in rivals:
            os.sched_setaffinity(rival.pid, core)
        stats = stats_of(
            Calls(compute), num_workers=1, worker_init_fn=lambda _: os.sched_setaffinity(0, core)
        )
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    fetch = stats.places["workers"]["fetch"]
    assert fetch.no_core > fetch.waiting
    assert stats.advice.startswith("the dataset computes")
