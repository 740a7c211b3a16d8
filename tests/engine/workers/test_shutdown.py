"""However a loader is left, no process, thread or shared memory stays behind."""

import gc
import multiprocessing.util
import os
import signal
import threading
import weakref
from contextlib import suppress

import pytest
from sample_datasets import (
    PATIENCE,
    Calls,
    Count,
    Gate,
    Stream,
    failing_at,
    large,
    nothing_left,
    values,
    whereabouts,
)

from headrace import DataLoader
from support import wait_until

MODES = [
    {"item_concurrency": 2},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True, "item_concurrency": 2},
    {"num_workers": 2, "worker_type": "thread", "item_concurrency": 2},
]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("taken", [0, 1])
def test_del(mode, taken):
    with nothing_left() as started:
        loader = DataLoader(Calls(large, 40), batch_size=2, **mode)
        assert not started()
        batches = iter(loader)
        for _ in range(taken):
            next(batches)
            assert started()
        del loader, batches


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_break(mode):
    with nothing_left() as started:
        for _ in DataLoader(Calls(large, 40), batch_size=2, **mode):
            assert started()
            break
        del _


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_close_stops_every_iterator_and_the_loader_can_start_again(mode):
    with nothing_left() as started, DataLoader(range(4), batch_size=2, **mode) as loader:
        one, two = iter(loader), iter(loader)
        next(two)
        loader.close()
        wait_until(lambda: not started())
        for batches in (one, two):
            with pytest.raises(RuntimeError, match="closed"):
                next(batches)
        assert values(loader) == [[0, 1], [2, 3]]


def test_the_end_of_an_epoch_stops_workers_that_are_not_persistent():
    with nothing_left():
        batches = iter(DataLoader(range(4), num_workers=2))
        assert len(list(batches)) == 4


def test_many_cycles_leak_no_descriptor():
    loader = DataLoader(Calls(large, 8), num_workers=1)
    next(iter(loader))
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        next(iter(loader))
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("worker_type", ["process", "thread"])
@pytest.mark.parametrize("errors", [{}, {"on_error": "skip", "max_errors": 0}], ids=str)
def test_del_right_after_a_caught_error(worker_type, errors):
    with nothing_left() as started:
        dataset = Calls(failing_at(0), 9)
        batches = iter(DataLoader(dataset, num_workers=1, worker_type=worker_type, **errors))
        with suppress(ValueError):
            next(batches)
            pytest.fail("no error")
        assert started()
        del batches


@pytest.mark.parametrize("workers", [0, 1])
def test_an_owner_that_the_loader_refers_back_to_is_collected(workers):
    class Trainer:
        def __init__(self):
            self.batches = iter(DataLoader(range(9), num_workers=workers, collate_fn=self.collate))

        def collate(self, samples):
            return samples

    with nothing_left():
        trainer = weakref.ref(Trainer())
        gc.collect()
        assert trainer() is None


def test_a_stuck_worker_is_killed():
    entered = Count()
    with nothing_left():
        loader = DataLoader(Calls(lambda _: entered.add() or Gate().wait(), 4), num_workers=2)
        batches = iter(loader)
        wait_until(lambda: entered.value == 2)
        del batches


def test_an_abandoned_stream_runs_its_cleanup_in_the_worker(monkeypatch):
    monkeypatch.setattr("headrace._core.lifetime.GRACE_SECONDS", PATIENCE)  # for a busy machine
    cleaned = Count()

    def generate():
        try:
            yield from range(100)
        finally:
            cleaned.add()

    next(iter(DataLoader(Stream(generate), num_workers=1)))
    assert cleaned.value == 1


def test_close_wakes_a_thread_that_waits_for_a_batch():
    entered, errors = Count(), []
    loader = DataLoader(Calls(lambda _: entered.add() or Gate().wait(), 4), num_workers=1)
    batches = iter(loader)

    def consume():
        with pytest.raises(RuntimeError, match="closed") as caught:
            next(batches)
        errors.append(caught.type)

    consumer = threading.Thread(target=consume)
    consumer.start()
    wait_until(lambda: entered.value)
    loader.close()
    consumer.join(PATIENCE)
    assert errors == [RuntimeError]


def test_workers_outlive_the_thread_that_started_them():
    loader, started = DataLoader(range(9), batch_size=None, num_workers=1), []
    thread = threading.Thread(target=lambda: started.append(iter(loader)))
    thread.start()
    thread.join()
    assert list(started[0]) == list(range(9))


def test_a_forked_child_leaves_its_parents_workers_alone():
    loader = DataLoader(range(9), batch_size=None, num_workers=1, persistent_workers=True)
    with loader:
        batches = iter(loader)
        if not (child := os.fork()):
            try:
                own = list(loader)
                loader.close()
                os._exit(0 if own == list(range(9)) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert list(batches) == list(range(9))


def test_an_interrupt_inside_next_closes_the_iterator():
    def interrupt():
        raise KeyboardInterrupt

    class Interrupting:
        def __reduce__(self):
            return signal.raise_signal, (signal.SIGUSR1,)  # in the trainer, as the batch arrives

    before = signal.signal(signal.SIGUSR1, lambda *_: interrupt())
    try:
        with nothing_left():
            batches = iter(DataLoader([Interrupting()], batch_size=None, num_workers=1))
            with pytest.raises(KeyboardInterrupt):
                next(batches)
    finally:
        signal.signal(signal.SIGUSR1, before)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_a_built_loader_starts_late_and_reuses_its_pool(worker_type):
    builder = DataLoader.builder(Calls(whereabouts, 4)).batch_size(None).worker_type(worker_type)
    with nothing_left() as started, builder.num_workers(2).build() as loader:
        assert not started()
        places = list(loader)
        assert list(loader) == places
        assert len({thread for _, thread in places} - {threading.get_native_id()}) == 2
        assert all((pid == os.getpid()) == (worker_type == "thread") for pid, _ in places)


@pytest.mark.parametrize("collects", [True, False])
def test_a_fork_never_collects_the_trainers_garbage(collects):
    class Cycle:
        def __del__(self):
            finalized.append(os.getpid())

    def drop_it_and_allocate(_):
        held.clear()
        return [[] for _ in range(50 * gc.get_threshold()[0])]

    def load(*_):
        gc.collect()
        return len(finalized), gc.isenabled()

    finalized, held = [], []
    multiprocessing.util.register_after_fork(load, drop_it_and_allocate)
    loader = DataLoader([0], None, num_workers=1, transform=load, multiprocessing_context="fork")
    gc.collect()
    held.append(Cycle())
    held[0].itself = held[0]
    (gc.enable if collects else gc.disable)()
    try:
        assert list(loader) == [[0, collects]]
        assert gc.isenabled() == collects
    finally:
        gc.enable()
