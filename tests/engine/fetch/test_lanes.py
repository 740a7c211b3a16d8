"""`item_concurrency`, `transform` and `sample_rng`."""

import multiprocessing
import threading

import pytest
import torch
from sample_datasets import PATIENCE, Calls, Gate, Stream, draws, seed_all, values, worker_id

from headrace import DataLoader, sample_rng
from support import assert_same

PLACES = [{}, {"num_workers": 1}, {"num_workers": 1, "worker_type": "thread"}]


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_exactly_that_many_samples_load_at_once(place):
    barrier, room = threading.Barrier(4, timeout=PATIENCE), threading.Semaphore(4)

    def meet(index):
        assert room.acquire(blocking=False)
        barrier.wait()
        room.release()
        return index

    loader = DataLoader(Calls(meet, 16), batch_size=8, item_concurrency=4, **place)
    assert values(loader) == [list(range(8)), list(range(8, 16))]


def test_lanes_span_workers_and_batches():
    barrier = multiprocessing.Barrier(8, timeout=PATIENCE)
    dataset = Calls(lambda index: (barrier.wait(), index)[1], 8)
    loader = DataLoader(dataset, batch_size=2, num_workers=2, item_concurrency=4)
    assert values(loader) == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_samples_that_finish_backwards_stay_in_order():
    gates = [Gate() for _ in range(5)]
    gates[4].open()

    def make(index):
        gates[index + 1].wait()
        gates[index].open()
        return index

    assert values(DataLoader(Calls(make, 4), batch_size=4, item_concurrency=4)) == [[0, 1, 2, 3]]


def test_lanes_use_getitem_where_getitems_exists():
    class Both(Calls):
        def __getitems__(self, indices):
            return [-1] * len(indices)

    assert values(DataLoader(Both(int, 2), batch_size=2)) == [[-1, -1]]
    assert values(DataLoader(Both(int, 2), batch_size=2, item_concurrency=2)) == [[0, 1]]


def test_a_streams_transform_runs_in_lanes():
    barrier = threading.Barrier(3, timeout=PATIENCE)
    loader = DataLoader(
        Stream(lambda: "abcdef"),
        batch_size=3,
        item_concurrency=3,
        transform=lambda index, sample: (barrier.wait(), f"{index}{sample}")[1],
    )
    assert list(loader) == [["0a", "1b", "2c"], ["3d", "4e", "5f"]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"item_concurrency": 2}], ids=str)
def test_transform_gets_index_and_sample_where_the_sample_is_loaded(options):
    def transform(index, sample):
        return f"{index}{sample}{worker_id()}"

    where = options.get("num_workers", 0) - 1
    loader = DataLoader("abc", batch_size=2, sampler=[2, 0], transform=transform, **options)
    assert list(loader) == [[f"2c{where}", f"0a{where}"]]


def test_transform_follows_getitems():
    class Bulk(Calls):
        def __getitems__(self, indices):
            return [10 * index for index in indices]

    loader = DataLoader(Bulk(None, 3), batch_size=3, transform=lambda index, value: index + value)
    assert values(loader) == [[0, 11, 22]]


def test_thread_workers_leave_the_trainers_generators_alone():
    def after(**options):
        seed_all(0)
        list(DataLoader(range(4), **options))
        return draws()

    assert_same(after(num_workers=2, worker_type="thread", worker_init_fn=seed_all), after())


def random_epochs(seed=0, **options):
    loader = DataLoader(
        Calls(lambda _: [sample_rng().random(), sample_rng().random()], 6),
        batch_size=2,
        transform=lambda _, sample: torch.tensor([*sample, sample_rng().random()]),
        generator=torch.Generator().manual_seed(seed),
        **options,
    )
    with loader:
        return torch.cat([*loader, *loader])


@pytest.mark.parametrize(
    "options",
    [
        {"item_concurrency": 3},
        {"num_workers": 2},
        {"num_workers": 3, "worker_type": "thread", "item_concurrency": 2},
    ],
    ids=str,
)
def test_sample_rng_does_not_depend_on_who_loads_the_sample(options):
    assert torch.equal(random_epochs(**options), random_epochs())


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_sample_rng_differs_by_call_sample_epoch_and_seed(options):
    numbers = torch.cat([random_epochs(seed, **options) for seed in (0, 1)])
    assert len(numbers.unique()) == numbers.numel() == 72


def test_sample_rng_is_refused_outside_a_sample():
    with pytest.raises(RuntimeError, match="only while"):
        list(DataLoader(range(2), collate_fn=lambda _: sample_rng()))
    next(iter(DataLoader(range(2))))
    with pytest.raises(RuntimeError, match="only while"):
        sample_rng()
