"""After `enable_accelerate`, accelerate rebuilds a loader as ours, with its options."""

import pytest
import torch
from torch.utils.data import IterableDataset

import headrace
from headrace import DataLoader, StatefulDataLoader
from headrace.samplers import ShuffleSampler
from support import assert_same, run_python

DISPATCH = pytest.mark.parametrize("dispatch", [False, True], ids=["sharded", "dispatched"])
OPTIONS = {"transform": lambda index, sample: sample + 100, "prefetch_depth": 3, "max_errors": 5}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(12))


@pytest.fixture
def accelerator(accelerate):
    def make(**configuration):
        configuration = accelerate.DataLoaderConfiguration(**configuration)
        return accelerate.Accelerator(cpu=True, dataloader_config=configuration)

    headrace.enable_accelerate()
    return make


def engine(prepared):
    return getattr(prepared, "base_dataloader", prepared)


def test_importing_headrace_imports_no_framework():
    names = run_python("import sys, headrace; print(*sys.modules)").stdout.split()
    assert "headrace" in names
    assert not {"accelerate", "datasets", "lightning", "transformers"} & set(names)


@DISPATCH
@pytest.mark.parametrize("dataset", [range(12), Stream()], ids=["map", "stream"])
@pytest.mark.parametrize("seed", [{}, {"seed": 9}], ids=["plain", "stateful"])
def test_prepare_and_skip_keep_class_and_options(accelerator, dataset, seed, dispatch):
    headrace.enable_accelerate()  # a second time
    kind = StatefulDataLoader if seed else DataLoader
    accelerator = accelerator(dispatch_batches=dispatch)
    prepared = accelerator.prepare(kind(dataset, 4, num_workers=1, **OPTIONS, **seed))
    skipped = accelerator.skip_first_batches(prepared, 1)
    for loader, first in (skipped, 104), (prepared, 100):
        assert type(engine(loader)) is kind
        assert engine(loader)._headrace.config.changed() == OPTIONS | seed
        assert getattr(loader, "seed", None) == seed.get("seed")
        assert torch.cat(list(loader)).tolist() == list(range(first, 112))


def test_skipping_keeps_a_loader_that_was_never_prepared(accelerate):
    skip_first_batches = accelerate.skip_first_batches  # imported before the call
    headrace.enable_accelerate()
    skipped = skip_first_batches(DataLoader(range(4), 2, **OPTIONS), 1)
    assert type(skipped) is DataLoader
    assert torch.cat(list(skipped)).tolist() == [102, 103]


@DISPATCH
def test_a_stock_loader_gives_the_same_batches_on_our_engine(accelerate, noisy, dispatch):
    def run():
        torch.manual_seed(0)
        configuration = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
        loader = accelerator.prepare(torch.utils.data.DataLoader(noisy, 4, True, num_workers=2))
        return type(engine(loader)), [*loader, *accelerator.skip_first_batches(loader, 2)]

    stock, expected = run()
    headrace.enable_accelerate()
    ours, batches = run()
    assert (stock, ours) == (torch.utils.data.DataLoader, DataLoader)
    assert_same(batches, expected)


def test_prepare_shards_the_loader(accelerator, accelerate):
    accelerator()
    for rank, expected in enumerate([[100, 101, 104, 105], [102, 103, 106, 107]]):
        loader = DataLoader(range(8), 2, **OPTIONS)
        shard = accelerate.data_loader.prepare_data_loader(loader, None, 2, rank)
        assert torch.cat(list(shard)).tolist() == expected


ORDERS = {
    "shuffled": ({"shuffle": True}, {}),
    "dispatched": ({"shuffle": True}, {"dispatch_batches": True}),
    "seedable": ({"shuffle": True}, {"use_seedable_sampler": True, "data_seed": 3}),
    "stateful sampler": ({}, {}),
}


@pytest.fixture(params=ORDERS)
def prepare(request, accelerator, noisy):
    """Makes an accelerator and its loader, as a new run of the script would."""
    order, configuration = ORDERS[request.param]

    def prepare(**more):
        made = accelerator(**configuration, **more)
        given = order or {"sampler": ShuffleSampler(noisy)}
        return made, made.prepare(StatefulDataLoader(noisy, 8, seed=1, **given))

    return prepare


@pytest.mark.parametrize("cut", [1, 3, 6, 7])
def test_save_state_and_load_state_resume_exactly(prepare, tmp_path, cut):
    accelerator, loader = prepare(use_stateful_dataloader=True)
    whole = []
    for _ in range(5):
        for batch in loader:
            whole.append(batch)
            if len(whole) == cut:
                accelerator.save_state(tmp_path)
    assert len({tuple(batch[0].tolist()) for batch in whole}) == 15

    accelerator, loader = prepare(use_stateful_dataloader=True)
    accelerator.load_state(tmp_path)
    assert_same([batch for _ in range(cut // 3, 5) for batch in loader], whole[cut:])


@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_skipping_keeps_each_batchs_augmentations(prepare, epoch):
    _, loader = prepare()
    whole = [batch for _ in range(epoch + 2) for batch in loader]

    accelerator, loader = prepare()
    skipped = accelerator.skip_first_batches(loader, 1)
    skipped.set_epoch(epoch)
    rest = list(skipped)
    loader.set_epoch(epoch + 1)
    assert_same([*rest, *loader], whole[3 * epoch + 1 :])


@pytest.mark.parametrize("seedable", [False, True])
def test_a_look_at_the_data_before_prepare_costs_no_epoch(accelerator, noisy, seedable):
    def run(look):
        look(loader := StatefulDataLoader(noisy, 8, shuffle=True, seed=1))
        prepared = accelerator(use_seedable_sampler=seedable, data_seed=3).prepare(loader)
        return [*prepared, *prepared]

    assert_same(run(lambda loader: next(iter(loader))), run(len))


def test_an_epoch_that_is_named_after_a_look_is_obeyed(prepare):
    _, loader = prepare()
    first = list(loader)
    next(iter(loader))
    loader.set_epoch(0)
    assert_same(list(loader), first)


def test_the_epoch_reaches_a_sampler_that_accelerate_cannot_tell(accelerator, noisy):
    def make():
        return StatefulDataLoader(noisy, 8, sampler=list(range(24)), seed=1)

    (prepared := accelerator().prepare(make())).set_epoch(2)
    (alone := make()).set_epoch(2)
    assert_same([*prepared, *prepared], [*alone, *alone])


def test_epochs_that_end_with_a_break_differ(prepare):
    _, loader = prepare()
    assert len({tuple(next(iter(loader))[0].tolist()) for _ in range(3)}) == 3


def test_a_loader_that_cannot_resume_is_refused_where_a_state_is_asked_for(accelerator):
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        accelerator(use_stateful_dataloader=True).prepare(DataLoader(range(4)))


def test_a_state_from_a_skipping_pass_holds_its_place(prepare, tmp_path):
    whole = list(prepare()[1])
    accelerator, loader = prepare(use_stateful_dataloader=True)
    assert_same(next(iter(accelerator.skip_first_batches(loader, 1))), whole[1])
    accelerator, loader = prepare(use_stateful_dataloader=True)
    for number, _ in enumerate(accelerator.skip_first_batches(loader, 1)):
        if not number:
            accelerator.save_state(tmp_path)
    accelerator, loader = prepare(use_stateful_dataloader=True)
    accelerator.load_state(tmp_path)
    assert_same(list(loader), whole[2:])


@pytest.mark.parametrize("count", [1, 3, 5])
def test_the_epoch_after_a_skipping_pass_is_the_next_one(prepare, count):
    _, loader = prepare()
    first, second = list(loader), list(loader)
    accelerator, loader = prepare()
    if accelerator.dispatch_batches and count > 2:
        pytest.skip("accelerate's dispatcher refuses an empty pass, of any loader")
    skipped = accelerator.skip_first_batches(loader, count)
    assert len(skipped) == len(first[count:])
    assert_same([batch for batch in skipped if batch is not None], first[count:])
    assert_same(list(loader), second)


def test_the_users_generator_chooses_the_order(accelerator, accelerate):
    def order(seed):
        accelerator()
        loader = StatefulDataLoader(
            range(32), 4, True, generator=torch.manual_seed(seed).clone_state()
        )
        return torch.cat(
            list(accelerate.data_loader.prepare_data_loader(loader, None, 2, 0))
        ).tolist()

    assert order(1) == order(1) != order(2)
