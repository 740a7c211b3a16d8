"""A resumed Lightning run sees the batches, and ends with the weights, of an uninterrupted one."""

import functools
from itertools import islice

import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler

from headrace import StatefulDataLoader
from headrace.samplers import LengthGroupedBatchSampler, ShardedSampler
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:Resuming reads")

EPOCHS, BATCHES = 3, 3


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __iter__(self):
        return (self.source[int(index)] for index in torch.randperm(len(self)))


def loader_of(dataset, **arguments):
    return StatefulDataLoader(dataset, seed=5, **arguments)


LOADERS = {
    "shuffled": lambda data: loader_of(data, batch_size=8, shuffle=True),
    "persistent": lambda data: loader_of(
        data, batch_size=8, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "injected": lambda data: loader_of(data, batch_size=4, shuffle=True),
    "weighted": lambda data: loader_of(
        data, batch_size=8, sampler=WeightedRandomSampler(range(1, 25), 24)
    ),
    "sharded": lambda data: loader_of(data, batch_size=4, sampler=ShardedSampler(data, 2, 1)),
    "grouped": lambda data: loader_of(
        data, batch_sampler=LengthGroupedBatchSampler(range(1, 25), 8)
    ),
    "stream": lambda data: loader_of(Stream(data), batch_size=8),
}


def fit(loader, *, strategy=None, validate=False, saves=(), resume=None, **limits):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(3))
            self.batches = []

        def training_step(self, batch):
            self.batches.append(batch)
            target, features = batch[0] if isinstance(loader, list) else batch
            return (features @ self.weight - target).square().mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    model = Model()
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy() if strategy else "auto",
        callbacks=list(saves),
        enable_checkpointing=bool(saves),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        limit_val_batches=int(validate),
        **limits,
    )
    trainer.fit(model, loader, [0] if validate else None, ckpt_path=resume)
    return model


@pytest.fixture
def check(noisy, tmp_path, second_of_two):
    return functools.partial(check_every_checkpoint, noisy, tmp_path, second_of_two)


def check_every_checkpoint(noisy, folder, sharding, kind, saving, **options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    options = {"strategy": kind == "injected" and sharding, "max_epochs": EPOCHS, **options}
    saver = ModelCheckpoint(
        folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving
    )
    whole = fit(LOADERS[kind](noisy), saves=[saver], **options)

    # Lightning's epochs are the loader's own 0, 1 and 2.
    alone = LOADERS[kind](noisy)
    if kind == "injected":
        alone = loader_of(noisy, batch_size=4, sampler=DistributedSampler(noisy, 2, 1))
    batches = options.get("limit_train_batches", BATCHES)
    with alone:
        assert_same(whole.batches, [b for _ in range(EPOCHS) for b in islice(alone, batches)])

    interval = saving.get("every_n_train_steps", batches)
    for step in range(interval, EPOCHS * batches, interval):
        rest = fit(LOADERS[kind](noisy), resume=folder / f"{step}.ckpt", **options)
        assert_same(rest.batches, whole.batches[step:])
        assert_same(rest.weight, whole.weight)


@pytest.mark.parametrize("kind", LOADERS)
def test_from_any_batch_the_last_of_an_epoch_included(check, kind):
    check(kind, {"every_n_train_steps": 1})


@pytest.mark.parametrize("kind", LOADERS)
def test_from_the_default_checkpoint_at_the_end_of_an_epoch(check, kind):
    check(kind, {})


@pytest.mark.parametrize("kind", ["shuffled", "injected"])
@pytest.mark.parametrize("limit", [{}, {"max_epochs": -1, "max_steps": 9}], ids=["epochs", "steps"])
@pytest.mark.parametrize(
    "saving",
    [{}, {"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}],
    ids=["default", "last batch", "after validation"],
)
def test_at_the_end_of_an_epoch_with_validation(check, kind, saving, limit):
    check(kind, saving, validate=True, **limit)


@pytest.mark.parametrize("kind", ["shuffled", "injected", "stream"])
@pytest.mark.parametrize(
    "saving",
    [{}, {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}],
    ids=["default", "every batch", "after validation"],
)
def test_with_epochs_that_the_trainer_cuts_short(check, kind, saving):
    check(kind, saving, validate=True, limit_train_batches=2)


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 1}], ids=["default", "every batch"])
@pytest.mark.parametrize("setup", ["a look at the data", "a shorter loader that cycles"])
def test_with_passes_that_the_trainer_does_not_count(noisy, tmp_path, setup, saving):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def make():
        loader = LOADERS["shuffled"](noisy)
        if setup == "a look at the data":
            next(iter(loader))
            return loader
        return [loader, loader_of(noisy, batch_size=5, shuffle=True)]

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    whole = fit(make(), saves=[saver], max_epochs=EPOCHS)
    checkpoints = {int(path.stem.partition("=")[2]): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= EPOCHS
    for step in sorted(checkpoints)[:-1]:
        if saving and "cycles" in setup and step % 5 == 0:
            continue  # the limit in docs/migrating.md
        rest = fit(make(), resume=checkpoints[step], max_epochs=EPOCHS)
        assert_same(rest.batches, whole.batches[step:])


def test_a_sampler_that_cannot_hear_the_epoch_resumes_if_the_loader_is_told(noisy, tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def make():
        return loader_of(noisy, batch_size=8, sampler=list(range(24)))

    whole = fit(make(), saves=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)], max_epochs=3)
    loader = make()
    loader.set_epoch(1)  # in `train_dataloader`, a user passes `self.current_epoch`
    rest = fit(loader, resume=tmp_path / "epoch=0.ckpt", max_epochs=3)
    assert_same(rest.batches, whole.batches[BATCHES:])


def test_loaders_that_share_a_sampler_do_not_tell_each_other_the_epoch(noisy):
    sampler = WeightedRandomSampler(range(1, 25), 24)
    first, second = (loader_of(noisy, batch_size=8, sampler=sampler) for _ in range(2))
    assert_same([list(first) for _ in range(3)], [list(second) for _ in range(3)])


@pytest.mark.parametrize("kind", ["shuffled", "sharded"])
@pytest.mark.parametrize("cut", [1, 6, 7])
def test_fabric_counting_epochs_from_zero_again_does_not_rewind_the_run(noisy, tmp_path, kind, cut):
    from lightning.fabric import Fabric

    fabric, path = Fabric(accelerator="cpu"), tmp_path / "run.ckpt"
    loader, whole = LOADERS[kind](noisy), []
    wrapper = fabric.setup_dataloaders(loader)
    for _ in range(5):
        for batch in wrapper:
            whole.append(batch)
            if len(whole) == cut:
                fabric.save(path, {"loader": loader})

    loader = LOADERS[kind](noisy)
    wrapper = fabric.setup_dataloaders(loader)
    fabric.load(path, {"loader": loader})
    assert_same([batch for _ in range(cut // BATCHES, 5) for batch in wrapper], whole[cut:])
