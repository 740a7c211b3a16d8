"""Which rank a loader is, and the orders that it refuses to give to several."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from long_run_datasets import Augmented, Windows
from torch.utils import data

from headrace import DataLoader, StatefulDataLoader
from headrace.samplers import LengthGroupedBatchSampler, ShardedSampler, ShuffleSampler
from support import assert_same


@pytest.fixture
def launched(monkeypatch):
    def launch(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch


@pytest.mark.parametrize(
    "order",
    [
        lambda: {"shuffle": True},
        lambda: {"sampler": data.WeightedRandomSampler([1] * 8, 8)},
        lambda: {"sampler": ShuffleSampler(8)},
        lambda: {"batch_sampler": LengthGroupedBatchSampler([1] * 8, 1)},
    ],
)
def test_a_shuffled_order_that_nobody_splits_is_refused(launched, order):
    loader = StatefulDataLoader(range(8), seed=0, **order())
    launched(WORLD_SIZE=2, RANK=1)
    next(iter(loader))
    with pytest.raises(ValueError, match=r"all 2 ranks .*ShardedSampler.*num_replicas=1"):
        list(loader)
    assert len(list(StatefulDataLoader(range(8), seed=0, num_replicas=1, **order()))) == 8


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (dict, 8),
        (lambda: {"shuffle": True, "seed": None}, 8),
        (lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)}, 8),
        (lambda: {"sampler": data.DistributedSampler(range(8), 2, 0)}, 4),
        (lambda: {"batch_sampler": LengthGroupedBatchSampler([1] * 8, 1, num_replicas=None)}, 4),
    ],
)
def test_other_orders_pass(launched, options, count):
    launched(WORLD_SIZE=2, RANK=1)
    assert len(list(StatefulDataLoader(range(8), **{"seed": 0, **options()}))) == count


def test_processes_that_share_a_batch_share_its_draws(launched):
    def batches(process, by_sampler):
        launched(WORLD_SIZE=4, RANK=process)
        ranks = {"rank": process // 2, "num_replicas": 2}
        sampler = ShardedSampler(10, **ranks if by_sampler else {})
        builder = DataLoader.builder(Augmented()).batch_size(2).sampler(sampler)
        return list(builder.stateful(seed=0, **{} if by_sampler else ranks).build())

    assert_same(batches(2, True), batches(3, True))
    assert_same(batches(2, False), batches(3, True))
    assert not torch.equal(batches(1, False)[0], batches(2, False)[0])


def test_a_sampler_that_is_made_before_the_ranks_start_still_splits(launched):
    sampler = ShardedSampler(8, shuffle=False)
    launched(WORLD_SIZE=4, RANK=3)
    assert (list(sampler), len(sampler), sampler.rank, sampler.num_replicas) == ([3, 7], 2, 3, 4)


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_tasks_without_a_process_group_must_say_who_they_are(launched, name):
    launched(SLURM_NTASKS=2, SLURM_PROCID=0)
    assert len(list(ShardedSampler(8))) == 8  # `srun` has not started this process.
    launched(**{name: 2})
    with pytest.raises(ValueError, match=f"{name} is 2.*num_replicas and rank"):
        list(ShardedSampler(8))
    assert len(list(ShardedSampler(8, 2, 0))) == 4
    assert len(list(StatefulDataLoader(range(8), shuffle=True, seed=0))) == 8


def test_the_state_of_another_ranks_dataset_is_refused(launched):
    def make(rank):
        launched(WORLD_SIZE=2, RANK=rank)
        return StatefulDataLoader(Windows(), sampler=ShardedSampler(10), seed=0)

    list(first := make(0))
    state = first.state_dict()
    with pytest.raises(ValueError, match="rank is 0, and the loader's is 1"):
        make(1).load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="starts without a state"):
        make(1).load_state_dict({**state, "version": 2, "streams": (state["streams"][0][:4],)})


def test_a_state_of_another_order_is_refused_when_it_is_loaded():
    def make(seed):
        sampler = data.DistributedSampler(range(40), 2, 0, seed=seed)
        return StatefulDataLoader(range(40), 4, sampler=sampler, seed=0)

    next(batches := iter(saved := make(1))), next(batches)
    with pytest.raises(ValueError, match="DistributedSampler gives other indices"):
        make(2).load_state_dict(saved.state_dict())


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_fewer_processes_lacks_a_part_and_loads(launched, tmp_path):
    def make(count, rank):
        launched(WORLD_SIZE=count, RANK=rank)
        return StatefulDataLoader(range(12), 2, sampler=ShardedSampler(12, shuffle=False), seed=0)

    next(batches := iter(saved := make(2, 0))), next(batches)
    dcp.save({"loader": saved}, checkpoint_id=tmp_path)
    dcp.load({"loader": (resumed := make(4, 3))}, checkpoint_id=tmp_path)
    assert [batch.tolist() for batch in resumed] == [[11]]
