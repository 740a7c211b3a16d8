"""`stats()`: each stage is slowed in turn, and must be named with the right advice."""

import io
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, default_collate
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder
from headrace._fetch import fetcher
from headrace._stats import advice
from support import wait_until

# The slow stage takes this long for each batch, and the others a few hundred microseconds.
SLOW = 0.04
any_workers = pytest.mark.parametrize("num_workers", [0, 1])


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(advice, "usable_cores", lambda: 8)


@pytest.fixture
def a_core_to_spare(monkeypatch):
    """Stops the workers' clock while other programs keep them from a core."""

    def clock():
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
        return time.perf_counter() - queued / 1e9

    monkeypatch.setattr(fetcher, "perf_counter", clock)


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
    assert stats.wait_share > 0.5
    assert stats.busy["fetch"] >= 8 * SLOW


def test_lanes_that_are_all_in_use_call_for_a_deeper_queue():
    stats = stats_of(Calls(wait, 64), num_workers=1, item_concurrency=64)
    assert stats.bottleneck == "fetch"
    assert "raise prefetch_depth" in stats.advice


@any_workers
def test_a_fetch_that_computes_calls_for_workers_or_decode(num_workers, a_core_to_spare):
    stats = stats_of(Calls(compute), num_workers=num_workers)
    assert stats.bottleneck == "fetch"
    assert "num_workers=4" in stats.advice
    assert "decode=True" in stats.advice


@any_workers
@pytest.mark.parametrize("item_concurrency", [1, 2])
def test_a_slow_transform(num_workers, item_concurrency):
    stats = stats_of(
        range(16), transform=wait, num_workers=num_workers, item_concurrency=item_concurrency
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
        range(16), collate_fn=lambda s: wait(default_collate(s)), num_workers=num_workers
    )
    assert stats.bottleneck == "collate"
    assert "collate_fn" in stats.advice


def jpeg(side):
    Image.effect_noise((side, side), 64).convert("RGB").save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@any_workers
@pytest.mark.parametrize("backend", ["auto", "dali", "pillow"])
def test_a_slow_decode(num_workers, backend):
    decoder = ImageDecoder(v2.Resize(64), backend=backend)
    stats = stats_of([jpeg(1500)] * 8, decode=decoder, num_workers=num_workers)
    assert stats.bottleneck == "decode"
    assert 'device="cuda"' in stats.advice


def test_a_slow_collate_fn_after_decode():
    stats = stats_of([jpeg(8)] * 32, decode=ImageDecoder(), collate_fn=wait, num_workers=1)
    assert stats.bottleneck == "collate"
    assert "inside next()" in stats.advice


class SlowToMove:
    def __init__(self, samples):
        pass

    def to(self, device):
        return wait(torch.zeros(1, device=device))


@any_workers
def test_a_slow_transfer(num_workers):
    stats = stats_of(range(16), collate_fn=SlowToMove, device="meta", num_workers=num_workers)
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
        wait_until(lambda: iterator.source._stage.ready == 2)
        next(iterator)
    assert loader.stats().gpu_queue_fill == 1

    assert stats_of(range(40), step=SLOW, num_workers=1).cpu_queue_fill > 0.6
    starved = stats_of(Calls(wait), num_workers=1)
    assert starved.cpu_queue_fill < 0.4
    assert starved.gpu_queue_fill is None


def test_prints_as_a_short_table_with_one_piece_of_advice():
    lines = str(stats_of(Calls(wait, 4), num_workers=1)).splitlines()
    assert len(lines) == 10
    assert [line.split()[0] for line in lines if "bottleneck" in line] == ["fetch"]
    assert lines[-1].startswith("Advice: the dataset waits")


def test_a_loader_that_has_not_run_says_so():
    stats = DataLoader(range(4)).stats()
    assert stats.samples_per_second == 0
    assert "no batch" in str(stats)
