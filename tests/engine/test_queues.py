"""The queues fill up to their bounds, and no further."""

import io
import threading
import time

import pytest
import torch
from PIL import Image
from sample_datasets import Calls, Count, Gate, values

import headrace
from headrace import DataLoader
from headrace._engine.device_stage import DeviceStage
from support import wait_until

WORKER_TYPES = ["process", "thread"]


def assert_settles(count, expected):
    wait_until(lambda: count.value >= expected)
    time.sleep(0.05)  # lets an excess show; a correct loader passes whatever the wait
    assert count.value == expected


def counted(loads, length=30, make=int):
    return Calls(lambda index: loads.add() or make(index), length)


def test_without_workers_nothing_is_prefetched():
    loads, pulls = Count(), Count()
    sampler = (pulls.add() or index for index in range(30))
    builder = DataLoader.builder(counted(loads)).sampler(sampler).batch_size(2)
    batches = iter(builder.prefetch_depth(5).item_concurrency(4).build())
    assert loads.value == pulls.value == 0
    next(batches)
    assert_settles(loads, 2)
    assert pulls.value == 2


@pytest.mark.parametrize("worker_type", WORKER_TYPES)
@pytest.mark.parametrize(
    ("options", "bound"),
    [({}, 4), ({"prefetch_depth": 1}, 3), ({"prefetch_depth": 5, "prefetch_factor": 1}, 7)],
)
def test_a_stalled_consumer_bounds_the_cpu_queue(worker_type, options, bound):
    loads = Count()
    with DataLoader(counted(loads), num_workers=2, worker_type=worker_type, **options) as loader:
        batches = iter(loader)
        assert_settles(loads, bound)
        next(batches), next(batches)
        assert_settles(loads, bound + 2)


@pytest.mark.parametrize("worker_type", WORKER_TYPES)
def test_a_slow_batch_bounds_the_reorder_buffer(worker_type):
    loads, gate, seen = Count(), Gate(), []
    dataset = counted(loads, make=lambda index: (index == 0 and gate.wait()) or index)
    options = {"prefetch_depth": 3, "item_concurrency": 8, "worker_type": worker_type}
    batches = iter(DataLoader(dataset, num_workers=2, **options))
    consumer = threading.Thread(target=lambda: seen.extend(values(batches)))
    consumer.start()
    try:
        assert_settles(loads, 2 + 3)
    finally:
        gate.open()
        consumer.join()
    assert seen == [[index] for index in range(30)]


def test_the_sampler_is_read_only_on_the_callers_thread():
    readers = set()
    sampler = (readers.add(threading.current_thread()) or index for index in range(9))
    assert len(list(DataLoader(range(9), sampler=sampler, num_workers=2, prefetch_depth=1))) == 9
    assert readers == {threading.current_thread()}


def test_a_sampler_may_refill_one_list():
    def sampler():
        indices = [0]
        for indices[0] in range(9):
            yield indices

    loader = DataLoader(range(9), batch_sampler=sampler(), num_workers=1, worker_type="thread")
    assert values(loader) == [[index] for index in range(9)]


@pytest.fixture
def staged(monkeypatch):
    """Counts the batches that enter the decode and transfer stage."""
    pytest.importorskip("nvidia.dali")
    count, start = Count(), DeviceStage.start
    monkeypatch.setattr(DeviceStage, "start", lambda *arguments: count.add() or start(*arguments))
    return count


def decoding(loads, cpu, gpu, before=int):
    from torchvision import transforms

    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), "JPEG")
    dataset = counted(loads, 20, lambda index: (before(index), (file.getvalue(), index))[1])
    decoder = headrace.ImageDecoder(transforms.ToTensor(), backend="dali")
    builder = DataLoader.builder(dataset).decode(decoder).num_workers(2)
    return builder.prefetch_depth(cpu).device_prefetch_depth(gpu)


@pytest.mark.parametrize(("cpu", "gpu"), [(1, 4), (4, 1)])
def test_a_stalled_consumer_bounds_each_queue_separately(staged, cpu, gpu):
    loads = Count()
    with decoding(loads, cpu, gpu).build() as loader:
        batches = iter(loader)
        for delivered in range(3):
            assert_settles(staged, delivered + gpu)
            assert_settles(loads, delivered + gpu + 2 + cpu)
            next(batches)


def test_a_slow_batch_does_not_lend_the_gpu_queues_room_to_the_cpu_queue(staged):
    loads, gate = Count(), Gate()
    builder = decoding(loads, 1, 4, before=lambda index: index == 0 and gate.wait())
    with builder.item_concurrency(8).build() as loader:
        batches = iter(loader)
        assert_settles(loads, 2 + 1)
        assert staged.value == 0
        gate.open()
        assert torch.cat([label for _, label in batches]).tolist() == list(range(20))
