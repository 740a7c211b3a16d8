"""Errors arrive at their batch's turn and say what happened."""

import os
import pickle
import resource
import signal
import threading

import pytest
import torch
from sample_datasets import Calls, Gate, Stream, failing_at, first, large, nothing_left, values
from torch.utils.data import TensorDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from headrace import DataLoader

MODES = [
    {},
    {"item_concurrency": 3},
    {"num_workers": 2},
    {"num_workers": 2, "item_concurrency": 3},
    {"num_workers": 2, "worker_type": "thread"},
]


class NeedsTwo(Exception):
    def __init__(self, one, two):
        super().__init__(one, two)


class Mixin:
    pass


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_an_error_comes_at_its_turn_and_iteration_goes_on(mode):
    batches = iter(DataLoader(Calls(failing_at(3, error=KeyError), 8), batch_size=2, **mode))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(KeyError, match="While loading sample 3") as caught:
        next(batches)
    if "num_workers" in mode:
        kind = mode.get("worker_type", "process")
        assert str(caught.value).startswith(f"Caught KeyError in DataLoader worker {kind} 1.\n")
        assert ", in make\n" in str(caught.value)
    else:
        assert caught.value.args == ("bad sample",)
        assert caught.traceback[-1].name == "make"
    assert values(batches) == [[4, 5], [6, 7]]


def test_errors_that_cannot_be_rebuilt_keep_their_text():
    class Local(Mixin, OSError):
        pass

    def make(index):
        raise [NeedsTwo(1, 2), Local("here")][index]

    batches = iter(DataLoader(Calls(make, 2), num_workers=1))
    with pytest.raises(RuntimeError, match="Caught NeedsTwo"):
        next(batches)
    with pytest.raises(OSError, match="Caught Local"):
        next(batches)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_stop_iteration_from_a_dataset_ends_the_loop(mode):
    assert values(DataLoader(Calls(failing_at(2, error=StopIteration), 5), **mode)) == [[0], [1]]


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_stop_iteration_from_a_collate_fn_ends_a_stream_as_in_torch(workers):
    def collate(samples):
        if 4 in samples:
            raise StopIteration
        return samples

    ours, theirs = (
        list(kind(Stream(lambda: range(12)), 2, num_workers=workers, collate_fn=collate))
        for kind in (DataLoader, torch.utils.data.DataLoader)
    )
    assert ours == theirs
    assert ours == [[0, 1]] * max(1, workers) + [[2, 3]] * max(1, workers)


def test_a_collate_error_names_the_samples():
    with pytest.raises(ValueError, match=r"While collating samples \[0, 1\]"):
        list(DataLoader(range(4), batch_size=2, num_workers=1, collate_fn=failing_at([0, 1])))


def test_a_failed_worker_init_fn_fails_each_batch_of_that_worker():
    batches = iter(DataLoader(range(4), num_workers=2, worker_init_fn=failing_at(1)))
    for good in (0, 2):
        assert next(batches) == good
        with pytest.raises(ValueError, match="worker process 1"):
            next(batches)


def test_a_stream_that_cannot_be_opened():
    dataset = Stream(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        iter(DataLoader(dataset))
    batches = iter(DataLoader(dataset, num_workers=1))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == []


def test_a_datapipe_that_cannot_be_sharded():
    pipe = IterableWrapper(range(4)).sharding_filter().sharding_filter()
    with pytest.raises(RuntimeError, match="Sharding twice"):
        list(DataLoader(pipe, num_workers=1))


def test_a_sampler_error_costs_no_finished_batch():
    sampler = map(failing_at(3), range(4))
    batches = iter(DataLoader(range(4), batch_size=None, sampler=sampler, num_workers=1))
    assert next(batches) == 0
    with pytest.raises(ValueError, match="bad sample"):
        next(batches)
    assert list(batches) == [1, 2]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (threading.Lock, "lock"),
        (lambda: lambda: 0, "<lambda>"),
        (lambda: torch.ones(1, requires_grad=True) * 2, "non-leaf"),
    ],
)
def test_an_unpicklable_batch_raises_at_its_turn(make, name):
    dataset = Calls(lambda i: {"large": large(i), "odd": make()} if i == 1 else i, 3)
    batches = iter(DataLoader(dataset, num_workers=1, collate_fn=first))
    assert next(batches) == 0
    with pytest.raises(pickle.PicklingError, match=f"cannot pickle .*{name}"):
        next(batches)
    assert list(batches) == [2]


def test_an_unpicklable_index_raises_at_its_turn():
    sampler = [0, threading.Lock(), 2]
    batches = iter(DataLoader(range(3), batch_size=None, sampler=sampler, num_workers=1))
    assert next(batches) == 0
    with pytest.raises(pickle.PicklingError, match="while sending indices"):
        next(batches)
    assert list(batches) == [2]


def test_an_unpicklable_dataset_cannot_be_spawned():
    loader = DataLoader(Calls(lambda i: i, 2), num_workers=1, multiprocessing_context="spawn")
    errors = (AttributeError, pickle.PicklingError)
    with nothing_left(), pytest.warns(UserWarning, match="pickle error"), pytest.raises(errors):
        iter(loader)


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "is killed by signal: SIGKILL.*of memory"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "is killed by signal: SIGTERM"),
        (lambda: os._exit(3), "exited unexpectedly with exit code 3"),
    ],
)
def test_a_dead_worker_is_reported_while_another_is_still_busy(die, words):
    busy = Gate()
    dataset = Calls(lambda i: die() if i >= 2 else busy.wait(), 4)
    with nothing_left():
        batches = iter(DataLoader(dataset, batch_size=2, num_workers=2))
        with pytest.raises(RuntimeError, match=rf"DataLoader worker \(pid \d+\) {words}") as caught:
            next(batches)
    assert "samples [2, 3]" in str(caught.value)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)


def test_a_dead_worker_is_noticed_though_its_child_holds_the_socket():
    gate = Gate()

    def die(_):
        try:
            if not os.fork():
                gate.wait()
        finally:
            os._exit(1)

    try:
        with pytest.raises(RuntimeError, match="exited unexpectedly"):
            list(DataLoader(Calls(die, 1), num_workers=1, timeout=15))
    finally:
        gate.open()


@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_a_timeout_names_the_samples_and_leaves_the_iterator_usable(worker_type):
    gate = Gate()
    dataset = Calls(lambda i: gate.wait() or i, 4)
    loader = DataLoader(dataset, batch_size=2, num_workers=1, timeout=0.1, worker_type=worker_type)
    batches, seen = iter(loader), []
    with pytest.raises(RuntimeError, match=r"timed out after 0.1 seconds.*samples \[0, 1\]"):
        next(batches)
    gate.open()
    while len(seen) < 2:
        try:
            seen.append(next(batches).tolist())
        except RuntimeError as error:  # on a busy machine
            assert "timed out" in str(error)
    assert seen == [[0, 1], [2, 3]]


@pytest.mark.parametrize("dataset", [Calls(large, 64), TensorDataset(torch.ones(64, 16_384))])
def test_memory_that_cannot_be_had_is_an_error_that_says_so(dataset):
    def limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))

    sampler = [list(range(64)), [0]]
    batches = iter(DataLoader(dataset, batch_sampler=sampler, num_workers=1, worker_init_fn=limit))
    with pytest.raises(MemoryError, match="MiB of shared memory for a batch"):
        next(batches)
    assert len(list(batches)) == 1
