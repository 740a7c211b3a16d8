"""The state that a dataset or sampler keeps of its own, and when it is taken."""

import itertools
import multiprocessing
import random
import time

import pytest
import torch
from cuts import check_every_cut, saved
from long_run_datasets import (
    Augmented,
    Cursor,
    Killer,
    OwnIterator,
    StreamThatSkips,
    StreamWithCursor,
    StreamWithState,
    Windows,
    indices,
)
from torch.utils.data import get_worker_info

from headrace import StatefulDataLoader
from support import assert_same

THREAD = {"num_workers": 1, "worker_type": "thread"}
WORKERS = pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}, THREAD],
    ids=["inline", "processes", "persistent", "thread"],
)


@WORKERS
def test_a_map_style_dataset_resumes_in_each_worker(workers):
    check_every_cut(
        lambda: StatefulDataLoader(Windows(), 4, shuffle=True, seed=1, **workers), epochs=2
    )


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}])
def test_a_stream_that_is_its_own_iterator_resumes(workers):
    check_every_cut(lambda: StatefulDataLoader(OwnIterator(7), 3, seed=1, **workers), epochs=2)


@pytest.mark.parametrize("workers", [{}, THREAD], ids=["inline", "thread"])
@pytest.mark.parametrize("dataset", [Windows, StreamWithState, StreamThatSkips, OwnIterator])
@pytest.mark.parametrize("cut", [0, 2, "empty"])
def test_a_loader_goes_back_to_an_earlier_state(dataset, workers, cut):
    whole = list(StatefulDataLoader(dataset(), 2, seed=1))
    with StatefulDataLoader(dataset(), 2, seed=1, **workers) as loader:
        batches, done = iter(loader), 0 if cut == "empty" else cut
        list(itertools.islice(batches, done))
        state = {} if cut == "empty" else loader.state_dict()
        next(batches)
        loader.load_state_dict(state)
        rest = list(loader)
    if workers and dataset is not Windows:  # A thread's global draws do not repeat.
        rest, whole = indices(rest), indices(whole)
    assert_same(rest, whole[done:])


class SamplerThatGoesOn:
    position = 0

    def __iter__(self):
        while self.position < 10:
            self.position += 1
            yield self.position - 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "snapshot_every_n_steps": None}])
@pytest.mark.parametrize("cut", [0, 2, "empty"])
def test_a_sampler_goes_back_to_before_its_first_snapshot(workers, cut):
    with StatefulDataLoader(range(10), None, sampler=SamplerThatGoesOn(), **workers) as loader:
        batches, done = iter(loader), 0 if cut == "empty" else cut
        list(itertools.islice(batches, done))
        state = {} if cut == "empty" else loader.state_dict()
        next(batches)
        loader.load_state_dict(state)
        assert list(loader) == list(range(done, 10))


class ShuffledInPlace(list):
    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_worker_that_starts_in_mid_epoch_is_not_told_the_epoch_twice(tmp_path, persistent):
    def run(victims):
        dataset = ShuffledInPlace(torch.arange(20)[:, None])
        options = {"persistent_workers": persistent, "transform": Killer(tmp_path, victims)}
        with StatefulDataLoader(dataset, 2, num_workers=2, **options) as loader:
            loader.set_epoch(1)
            return indices(loader), indices(loader)

    with pytest.warns(RuntimeWarning, match="A new worker"):
        disturbed = run({5})
    assert disturbed == run(())


def test_a_change_to_the_dataset_between_epochs_is_kept():
    loader = StatefulDataLoader(dataset := Windows(), 10, seed=1)
    first = list(loader)
    loader.state_dict()
    dataset.generator.seed(0)
    assert_same(list(loader), first)


class Curriculum:
    def __init__(self):
        self.level = torch.zeros(()).share_memory_()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return float(self.level)

    def state_dict(self):
        return {"level": float(self.level)}

    def load_state_dict(self, state):
        self.level.fill_(state["level"])


class Scheduled:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.progress

    def set_epoch(self, epoch, epochs=1):
        self.progress = epoch / epochs


@WORKERS
def test_a_change_that_workers_can_see_is_kept(workers):
    with StatefulDataLoader(dataset := Curriculum(), None, seed=1, **workers) as loader:
        for level in range(3):
            dataset.level.fill_(level)
            assert list(loader) == [level, level]


@WORKERS
@pytest.mark.parametrize("calls", [[(0.5,), (1.5,)], [(1, 2), (3, 2)]], ids=["float", "pair"])
def test_a_set_epoch_of_more_than_a_count_stays_the_programs(workers, calls):
    with StatefulDataLoader(dataset := Scheduled(), None, seed=1, **workers) as loader:
        for call, progress in zip(calls, (0.5, 1.5), strict=True):
            dataset.set_epoch(*call)
            assert list(loader) == [progress, progress]


def test_a_new_worker_takes_over_a_dead_ones_dataset(tmp_path):
    def run(victims):
        options = {"num_workers": 2, "transform": Killer(tmp_path, victims)}
        return list(StatefulDataLoader(Windows(20), 2, seed=1, **options))

    with pytest.warns(RuntimeWarning, match="A new worker"):
        disturbed = run({9})
    assert_same(disturbed, run(()))


def test_another_worker_count_is_refused():
    state = StatefulDataLoader(Windows(), num_workers=2, seed=1).state_dict()
    with pytest.raises(ValueError, match="stream_workers is 2, and the loader's is 0"):
        StatefulDataLoader(Windows(), seed=1).load_state_dict(state)


def test_another_ranks_drawn_seed_would_give_the_same_order_and_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    state = StatefulDataLoader(range(10), shuffle=True).state_dict()
    monkeypatch.setenv("RANK", "1")
    (resumed := StatefulDataLoader(range(10), shuffle=True)).load_state_dict(state)
    with pytest.raises(ValueError, match="all 2 ranks would get the same order"):
        list(resumed)


def test_a_dataset_that_threads_share_loads_and_cannot_be_saved():
    loader = StatefulDataLoader(Windows(), num_workers=2, worker_type="thread", seed=1)
    assert len(list(loader)) == 10
    with pytest.raises(RuntimeError, match="state of Windows cannot be saved"):
        loader.state_dict()


class SlowInWorkerZero:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0 if self.worker else 0.01)
        return self.worker


def note_worker(worker):
    get_worker_info().dataset.worker = worker


def test_with_a_worker_init_fn_each_batch_has_its_own_worker():
    def make():
        options = {"num_workers": 2, "worker_init_fn": note_worker}
        return StatefulDataLoader(SlowInWorkerZero(), None, seed=1, **options)

    assert list(make()) == [0, 1] * 6
    list(itertools.islice(loader := make(), 3))
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed) == [1, 0] * 4 + [1]


class Counted(StreamWithState):
    def __init__(self, length):
        super().__init__(length)
        self.calls = multiprocessing.Value("i", 0)

    def state_dict(self):
        self.calls.value += 1
        return super().state_dict()


class CountedSampler:
    def __init__(self, length):
        self.length, self.calls = length, multiprocessing.Value("i", 0)

    def __iter__(self):
        return Cursor(range(self.length))

    def state_dict(self):
        self.calls.value += 1
        return {}

    def load_state_dict(self, state):
        pass


def test_without_workers_a_state_is_taken_only_when_it_is_asked_for():
    stream, sampler = Counted(100), CountedSampler(100)
    loaders = StatefulDataLoader(stream), StatefulDataLoader(range(100), sampler=sampler)
    for loader in loaders:
        list(itertools.islice(loader, 50))
    # The first state is kept, for a return to the start.
    assert [stream.calls.value, sampler.calls.value] == [1, 1]
    for loader in loaders:
        loader.state_dict()
    assert [stream.calls.value, sampler.calls.value] == [2, 2]


@pytest.mark.parametrize(("every", "most"), [(25, 6), (0, 3), (None, 3)])
def test_with_workers_a_state_is_taken_as_often_as_asked(every, most):
    options = {"num_workers": 1, "snapshot_every_n_steps": every}
    stream, sampler = Counted(100), CountedSampler(100)
    list(StatefulDataLoader(stream, **options))
    list(StatefulDataLoader(range(100), sampler=sampler, **options))
    assert 1 <= stream.calls.value <= most
    assert 1 <= sampler.calls.value <= most


@pytest.mark.filterwarnings("ignore:Resuming reads")
@pytest.mark.parametrize("every", [3, None])
@pytest.mark.parametrize("source", [StreamWithState, StreamWithCursor, CountedSampler])
def test_rare_snapshots_resume_exactly_at_every_batch(source, every):
    def make():
        options = {"num_workers": 1, "snapshot_every_n_steps": every, "seed": 1}
        if source is CountedSampler:
            return StatefulDataLoader(Augmented(), 2, sampler=source(10), **options)
        return StatefulDataLoader(source(9), 2, persistent_workers=True, **options)

    check_every_cut(make, epochs=2)


def test_a_new_worker_reads_on_from_a_rare_snapshot(tmp_path):
    def run(victims):
        options = {"snapshot_every_n_steps": 4, "transform": Killer(tmp_path, victims)}
        return list(StatefulDataLoader(StreamWithState(20), 2, num_workers=1, seed=1, **options))

    with pytest.warns(RuntimeWarning, match="A new worker"):
        disturbed = run({15})
    assert_same(disturbed, run(()))


@pytest.mark.filterwarnings("ignore:Resuming reads")
@pytest.mark.parametrize("asked_before", [False, True])
def test_a_state_asked_for_in_the_middle_of_a_batch_counts_what_was_delivered(asked_before):
    states = []

    def as_a_signal_handler_would(position, sample):
        if position == 7 or (asked_before and position == 3):
            states.append(saved(loader))
        return sample

    loader = StatefulDataLoader(StreamWithState(), 2, transform=as_a_signal_handler_would, seed=1)
    whole = list(loader)
    (resumed := StatefulDataLoader(StreamWithState(), 2, seed=1)).load_state_dict(states[-1])
    assert_same(list(resumed), whole[3:])
