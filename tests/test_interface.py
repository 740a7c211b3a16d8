"""What programs do with a loader and its iterator, besides looping over it."""

import copy
import functools
import inspect
import os
import pickle
import warnings

import pytest
import torch
from sample_datasets import Calls, Gate, Stream, first, values, worker_id
from torch.utils import data

from headrace import DataLoader, StatefulDataLoader


class Sized(Stream):
    def __len__(self):
        return 5


def test_it_is_a_torch_loader_with_all_of_its_arguments():
    ours = list(inspect.signature(DataLoader.__init__).parameters.values())
    theirs = list(inspect.signature(data.DataLoader.__init__).parameters.values())
    assert [(p.name, p.kind, p.default) for p in ours[: len(theirs)]] == [
        (p.name, p.kind, p.default) for p in theirs
    ]
    loader = DataLoader[int](range(3))
    assert isinstance(loader, data.DataLoader)
    assert not hasattr(loader, "state_dict") and not hasattr(loader, "set_epoch")


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"batch_size": 0},
        {"prefetch_factor": 2},
        {"persistent_workers": True},
        {"batch_size": None, "drop_last": True},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "bad", "num_workers": 1},
        {"dataset": Stream(list), "shuffle": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_bad_arguments_get_torchs_errors(options):
    messages = []
    for kind in (DataLoader, data.DataLoader):
        with pytest.raises(ValueError) as caught:
            kind(**{"dataset": range(3), **options})
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("options", [{"timeout": 1}, {"num_workers": 1, "prefetch_factor": 0}])
def test_what_torch_refuses_only_at_iter(options):
    loader = DataLoader(range(3), **options)
    with pytest.raises(AssertionError):
        iter(loader)


@pytest.mark.parametrize("name", ["dataset", "batch_size", "sampler", "batch_sampler", "drop_last"])
def test_fixed_attributes(name):
    with pytest.raises(ValueError, match="should not be set"):
        setattr(DataLoader(range(3)), name, None)


def test_other_attributes_are_read_at_iter():
    loader = DataLoader(Calls(lambda _: (worker_id(), torch.initial_seed()), 2))
    loader.num_workers, loader.collate_fn = 2, first
    loader.worker_init_fn = lambda worker: torch.manual_seed(50 + worker)
    assert list(loader) == [(0, 50), (1, 51)]


def test_a_rank_in_the_environment_is_not_read(monkeypatch):
    monkeypatch.setenv("RANK", "")
    assert values(DataLoader(range(2))) == [[0], [1]]


def test_lengths_follow_a_growing_dataset():
    dataset = [0, 1, 2]
    loader = DataLoader(dataset, batch_size=2, shuffle=True)
    dataset += [3, 4]
    assert len(loader) == len(iter(loader)) == len(list(loader)) == 3


def test_lengths_of_a_stream():
    assert len(DataLoader(Sized(list), batch_size=2)) == 3
    assert len(DataLoader(Sized(list), batch_size=2, drop_last=True)) == 2
    with pytest.raises(TypeError):
        len(iter(DataLoader(Sized(list))))


def test_a_stream_that_outruns_its_reported_length_warns():
    loader = DataLoader(Sized(lambda: range(5)), num_workers=2)
    assert len(loader) == 5
    batches = iter(loader)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(5):
            next(batches)
    with pytest.warns(UserWarning, match="but 6 samples have been fetched. For multiprocessing"):
        next(batches)


def test_too_many_workers_warn():
    with pytest.warns(UserWarning, match="excessive worker creation"):
        DataLoader(range(3), num_workers=10_000)


def test_worker_info():
    def initialise(worker):
        data.get_worker_info().dataset.mark = worker * 10

    def describe(_):
        info = data.get_worker_info()
        seeded = info.seed == torch.initial_seed()
        return info.id, info.num_workers, seeded, dataset.mark, torch.get_num_threads()

    dataset = Calls(describe, 3)
    loader = DataLoader(dataset, num_workers=2, worker_init_fn=initialise, collate_fn=first)
    assert list(loader) == [(0, 2, True, 0, 1), (1, 2, True, 10, 1), (0, 2, True, 0, 1)]
    assert data.get_worker_info() is None and not hasattr(dataset, "mark")


def test_an_affinity_set_in_worker_init_fn_holds():
    core = max(os.sched_getaffinity(0))
    loader = DataLoader(
        Stream(lambda: os.sched_getaffinity(0)),
        num_workers=1,
        worker_init_fn=lambda _: os.sched_setaffinity(0, [core]),
    )
    assert values(loader) == [[core]]


def test_a_convolution_runs_in_a_fork_after_one_in_the_trainer():
    dataset = Calls(lambda _: torch.conv1d(torch.ones(1, 1, 30_000), torch.ones(1, 1, 2)), 1)
    expected = dataset[0]
    assert torch.equal(next(iter(DataLoader(dataset, batch_size=None, num_workers=1))), expected)


@pytest.mark.parametrize(("persistent", "expected"), [(False, [[1]]), (True, [[0]])])
def test_only_new_workers_see_changes_to_the_dataset(persistent, expected):
    dataset = [0]
    with DataLoader(dataset, num_workers=1, persistent_workers=persistent) as loader:
        batches = iter(loader)
        list(batches)
        dataset[0] = 1
        again = iter(loader)
        assert (again is batches) == persistent
        assert values(again) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_several_live_iterators(workers):
    loader = DataLoader(range(6), batch_size=2, num_workers=workers)
    one, two = iter(loader), iter(loader)
    next(one)
    assert [values(pair) for pair in zip(one, two, strict=False)] == [
        [[2, 3], [0, 1]],
        [[4, 5], [2, 3]],
    ]
    assert values(two) == [[4, 5]]
    assert list(one) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_indices_can_be_anything_picklable(workers):
    indices = ["key", (1, 2), [3, 4], slice(1, 2), None]
    dataset = Calls(repr, 0)
    loader = DataLoader(dataset, batch_size=None, sampler=indices, num_workers=workers)
    assert list(loader) == list(map(repr, indices))
    rows = torch.arange(10).split(4)
    loader = DataLoader(torch.arange(10), batch_sampler=rows, num_workers=workers)
    assert values(loader) == values(rows)


def test_out_of_order_delivery_passes_a_slow_batch():
    gate = Gate()
    dataset = Calls(lambda i: (i == 0 and gate.wait(), i)[1], 10)
    batches = iter(DataLoader(dataset, batch_size=None, num_workers=2, in_order=False))
    assert [next(batches) for _ in range(8)] == [1, 3, 4, 5, 6, 7, 8, 9]
    gate.open()
    assert list(batches) == [0, 2]


def test_out_of_order_delivery_passes_a_slow_stream():
    gate = Gate()

    def generate():
        if worker_id() == 0:
            gate.wait()
        yield from range(worker_id(), 10, 2)

    batches = iter(DataLoader(Stream(generate), batch_size=None, num_workers=2, in_order=False))
    assert [next(batches) for _ in range(5)] == [1, 3, 5, 7, 9]
    gate.open()
    assert list(batches) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_loader_pickles_and_its_iterator_does_not(clone):
    loader = DataLoader(range(4), batch_size=2, num_workers=1, transform=max, item_concurrency=2)
    batches = iter(loader)
    twin = clone(loader)
    assert twin.item_concurrency == 2
    assert values(twin) == values(batches) == [[0, 1], [2, 3]]
    with pytest.raises(NotImplementedError):
        clone(batches)


def test_a_subclass_keeps_its_own_attributes():
    class Moving(DataLoader):
        def __init__(self, dataset):
            self.transform = lambda batch: -batch
            super().__init__(dataset, batch_size=2)
            self.device = "meta"

        def __iter__(self):
            return map(self.transform, super().__iter__())

    assert values(Moving(range(4))) == [[0, -1], [-2, -3]]


def test_a_subclass_with_an_endless_sampler_and_one_iterator():
    class Forever:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class Repeating(DataLoader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self._DataLoader__initialized = False
            self.batch_sampler = Forever(self.batch_sampler)
            self._DataLoader__initialized = True
            self.batches = super().__iter__()

    with Repeating(data.TensorDataset(torch.arange(3)), batch_size=2, num_workers=1) as loader:
        assert values(next(loader.batches)[0] for _ in range(3)) == [[0, 1], [2], [0, 1]]


@pytest.mark.parametrize("workers", [0, 1])
def test_next_shows_in_the_profiler(workers):
    batches = iter(DataLoader(range(3), num_workers=workers))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        next(batches), next(batches)
    assert sum(event.name.startswith("enumerate(DataLoader)#") for event in profile.events()) == 2


def test_the_class_shows_the_constructors_signature():
    for kind in DataLoader, StatefulDataLoader:
        _, *parameters = inspect.signature(kind.__init__).parameters
        assert list(inspect.signature(kind).parameters) == parameters


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
@pytest.mark.parametrize("kind", [DataLoader, functools.partial(StatefulDataLoader, seed=0)])
def test_a_loop_inside_torch_compile(kind, options):
    def doubled(loader):
        return [(batch * 2).tolist() for batch in loader]

    torch.compiler.reset()
    compiled = torch.compile(doubled, backend="eager")
    with kind(range(4), 2, **options) as loader:
        assert compiled(loader) == compiled(loader) == [[0, 2], [4, 6]]


def test_a_batch_that_arrives_during_inference_mode_can_be_trained_on():
    iterator = iter(DataLoader(torch.rand(8, 3), 2, num_workers=1))
    while iterator.engine._pool.ready < 2:
        with torch.inference_mode():
            iterator.engine._pool.refresh()
    assert not any(batch.is_inference() for batch in iterator)
