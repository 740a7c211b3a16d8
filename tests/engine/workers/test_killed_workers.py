"""A stateful loader outlives its workers, and any loader tells where one is stuck."""

import multiprocessing
import threading
import warnings

import pytest
from long_run_datasets import Augmented, Killer, Stream, StreamWithState, indices

from headrace import DataLoader, StatefulDataLoader
from headrace._engine.workers import supervisor
from support import assert_same, running, wait_until


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"num_workers": 1}, {"prefetch_depth": 5}]
)
@pytest.mark.parametrize("dataset", [Augmented(11), Stream(), StreamWithState()], ids=type)
def test_the_run_equals_an_undisturbed_one_with_one_warning(dataset, options, tmp_path):
    def run(victims):
        killer, settings = Killer(tmp_path, victims), {"num_workers": 2, **options}
        with StatefulDataLoader(dataset, 2, transform=killer, seed=1, **settings) as loader:
            return [list(loader), list(loader)], loader.stats().replaced_workers

    before = running()
    with pytest.warns(RuntimeWarning, match="SIGKILL.* A new worker takes its place") as caught:
        disturbed, replaced = run({7})
    assert [each.category for each in caught].count(RuntimeWarning) == replaced == 1
    assert_same(disturbed, run(())[0])
    assert set(running()) <= set(before)


def test_a_worker_killed_between_epochs_is_replaced():
    loader = StatefulDataLoader(Augmented(), 2, num_workers=1, persistent_workers=True, seed=1)
    others = set(multiprocessing.active_children())
    with loader, pytest.warns(RuntimeWarning, match="A new worker"):
        first = list(loader)
        (worker,) = set(multiprocessing.active_children()) - others
        worker.kill()
        loader.set_epoch(0)
        assert_same(list(loader), first)


@pytest.mark.filterwarnings("ignore:DataLoader worker")
@pytest.mark.parametrize("item_concurrency", [1, 6])
def test_a_batch_that_kills_three_times_raises_at_its_turn(item_concurrency, tmp_path):
    killer = Killer(tmp_path, {4}, times=99)
    options = {"num_workers": 1, "prefetch_depth": 4, "item_concurrency": item_concurrency}
    iterator = iter(StatefulDataLoader(Augmented(), 2, transform=killer, seed=1, **options))
    assert indices([next(iterator), next(iterator)]) == [[0, 1], [2, 3]]
    with pytest.raises(RuntimeError, match=r"samples \[4, 5\] killed a worker 3 times.*SIGKILL"):
        next(iterator)
    assert indices(iterator) == [[6, 7], [8, 9]]
    assert (tmp_path / "4").read_text() == "xxx"


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_a_stream_that_kills_three_times_ends_the_epoch_with_an_error(tmp_path):
    killer = Killer(tmp_path, {4}, times=99)
    loader = StatefulDataLoader(StreamWithState(), 2, num_workers=1, transform=killer, seed=1)
    with pytest.raises(RuntimeError, match="killed a worker 3 times"):
        list(loader)


@pytest.mark.parametrize("item_concurrency", [1, 2])
@pytest.mark.parametrize("worker_type", ["process", "thread"])
def test_a_stall_names_the_worker_its_samples_and_its_stack(
    worker_type, item_concurrency, monkeypatch
):
    stuck, release = multiprocessing.Event(), multiprocessing.Event()

    def read_from_a_dead_disk(index, sample):
        if index == 3:
            stuck.set()
            release.wait(60)
        return sample

    options = {"worker_type": worker_type, "item_concurrency": item_concurrency}
    iterator = iter(
        DataLoader(range(4), 2, num_workers=2, transform=read_from_a_dead_disk, **options)
    )
    next(iterator)
    assert stuck.wait(20)
    monkeypatch.setattr(supervisor, "STALL_SECONDS", 0.2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        threading.Thread(target=lambda: (wait_until(lambda: caught), release.set())).start()
        assert next(iterator).tolist() == [2, 3]
    assert "samples [2, 3] from worker 1" in str(caught[0].message)
    assert "read_from_a_dead_disk" in str(caught[0].message)
