"""`num_workers="auto"` with real workers. The scaler's decisions have tests of their own."""

import copy
import io
import json
import multiprocessing
import os
import pickle
import time
from itertools import cycle, islice

import pytest
import torch
from long_run_datasets import Augmented, StreamWithState
from sample_datasets import nothing_left
from torch.utils.data import get_worker_info

from headrace import DataLoader, StatefulDataLoader
from headrace._core import machine
from headrace._engine.auto import Scaler
from support import assert_same, wait_until


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    def set_cores(count):
        monkeypatch.setattr(machine, "usable_cores", lambda: count)

    set_cores(2)
    return set_cores


@pytest.fixture
def script(monkeypatch):
    """Makes the scaler ask for these counts in turn, one for each batch."""

    def follow(counts):
        counts = cycle(counts)
        monkeypatch.setattr(Scaler, "observe", lambda self, _: self._change(next(counts), "told"))
        monkeypatch.setattr(Scaler, "end_epoch", lambda self, **_: None)

    return follow


def repeatable(index, sample):
    """On threads, only the index and the draw of `sample_rng` are."""
    return sample[::4].repeat(5000)


class Waits:
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.03)
        return index, get_worker_info().id, get_worker_info().num_workers


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"persistent_workers": True, "prefetch_depth": 1},
        {"persistent_workers": True, "worker_type": "thread", "transform": repeatable},
        {"item_concurrency": 2, "transform": repeatable},
    ],
)
def test_the_batches_are_those_of_a_fixed_count_whatever_the_pool_does(script, options):
    def make(**more):
        return StatefulDataLoader(Augmented(40), 2, shuffle=True, seed=0, **more)

    calm = make(transform=options.get("transform"))
    expected = [list(calm) for _ in range(2)]
    script([4, 1, 1, 1, 1, 1, 1, 1, 1, 3, 2, 3, 1])
    with nothing_left(), make(num_workers="auto", **options) as loader:
        assert_same([list(loader) for _ in range(2)], expected)
        assert loader.stats().replaced_workers == 0


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_retired_workers_end_and_one_that_is_killed_as_it_retires_loses_nothing(script):
    script([4] * 8 + [1] * 100)
    with StatefulDataLoader(range(60), seed=0, num_workers="auto") as loader:
        batches = iter(loader)
        got = list(islice(batches, 9))
        workers = sorted(multiprocessing.active_children(), key=lambda worker: worker.pid)
        assert len(workers) >= 3
        workers[2].kill()
        got += islice(batches, 30)
        wait_until(lambda: len(multiprocessing.active_children()) == 1)
        assert loader.num_workers == 1
        assert torch.cat([*got, *batches]).tolist() == list(range(60))


@pytest.mark.filterwarnings("error")
def test_a_dataset_that_waits_gets_more_workers_than_cores(cores):
    cores(1)
    with StatefulDataLoader(Waits(), seed=0, num_workers="auto") as loader:
        for number, (index, worker, count) in enumerate(loader):
            assert (index, worker < count) == (number, True)
            if worker >= 3:
                break
        assert f'"auto" chose {loader.num_workers}: ' in loader.explain()
        assert loader.num_workers >= 4
        next(iter(loader))  # Torch's warning about too many workers does not come.


@pytest.mark.parametrize("persistent", [False, True])
def test_free_samples_go_down_to_no_workers_between_epochs(persistent):
    def make(**options):
        return StatefulDataLoader(range(400), 2, shuffle=True, seed=0, **options)

    calm, loader = make(), make(num_workers="auto", persistent_workers=persistent)
    with nothing_left() as started:
        for _ in range(20):
            assert torch.equal(torch.cat(list(loader)), torch.cat(list(calm)))
            if not loader.num_workers:
                break
        assert loader.num_workers == 0
        assert not started()
        assert torch.equal(torch.cat(list(loader)), torch.cat(list(calm)))


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda **k: DataLoader(range(8), **k), 3),
        (lambda **k: StatefulDataLoader(StreamWithState(), seed=0, **k), 3),
        (lambda **k: StatefulDataLoader(range(8), seed=0, worker_init_fn=abs, **k), 3),
        (lambda **k: DataLoader(StreamWithState(), worker_type="thread", **k), 1),
    ],
)
def test_a_count_that_shapes_the_batches_is_chosen_once(cores, make, count):
    loader = make(num_workers="auto")
    cores(3)  # The other ranks may be started after the loader is made.
    list(loader)
    cores(2)
    list(loader)
    assert loader.num_workers == count
    assert "shapes the batches" in loader.explain()


def test_a_fixed_count_fits_the_memory_limit(cores, monkeypatch):
    cores(64)
    assert DataLoader(range(8), num_workers="auto").num_workers == 16
    monkeypatch.setattr(machine, "usable_memory", lambda: machine.Memory(3.5 * 2**30, 0))
    assert DataLoader(range(8), num_workers="auto").num_workers == 3


def test_a_resumed_run_keeps_the_saved_count_on_another_machine(cores):
    def make(seed=0):
        return StatefulDataLoader(StreamWithState(), 2, seed=seed, num_workers="auto")

    with make() as first:
        batches = iter(first)
        next(batches)
        torch.save(first.state_dict(), file := io.BytesIO())
        rest = list(batches)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    cores(1)
    refuses, resumed = make(seed=1), make()
    with pytest.raises(ValueError, match="seed"):
        refuses.load_state_dict(state)
    resumed.load_state_dict(state)
    assert_same(list(resumed), rest)
    assert (refuses.num_workers, resumed.num_workers) == (1, 2)


def test_num_workers_is_a_number_that_still_means_auto_to_a_new_loader():
    loader = DataLoader.builder(range(8)).num_workers("auto").stateful(seed=0).build()
    assert (json.dumps(loader.num_workers), loader.persistent_workers) == ("2", True)
    for again in (
        StatefulDataLoader(range(8), num_workers=loader.num_workers),
        StatefulDataLoader.from_loader(loader),
        pickle.loads(pickle.dumps(loader)),
        copy.deepcopy(loader),
    ):
        assert '"auto" chose 2' in again.explain()
    loader.num_workers = 1
    assert "auto" not in loader.explain()


def test_any_other_word_is_refused():
    with pytest.raises(ValueError, match="an integer or \"auto\", not 'max'"):
        DataLoader(range(8), num_workers="max")
    with pytest.raises(ValueError, match="an integer or \"auto\", not 'max'"):
        DataLoader.builder(range(8)).num_workers("max")


def test_a_datasets_own_code_never_moves_to_the_trainer():
    class WhoLoads:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return os.getpid()

    loader = StatefulDataLoader(WhoLoads(), num_workers="auto")
    assert os.getpid() not in {int(batch) for _ in range(3) for batch in loader}
