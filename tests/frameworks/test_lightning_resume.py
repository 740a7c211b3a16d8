"""A resumed Lightning run sees the batches, and ends with the weights, of an uninterrupted one."""

import functools
from itertools import islice

import pytest
import torch
from long_run_datasets import Cursor
from torch.utils.data import DistributedSampler, IterableDataset, WeightedRandomSampler

from headrace import StatefulDataLoader
from headrace.samplers import LengthGroupedBatchSampler, ShardedSampler
from support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:Resuming reads")

EPOCHS, BATCHES = 3, 3


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __iter__(self):
        return (self.source[int(index)] for index in torch.randperm(len(self)))


class Unsized(IterableDataset):
    def __init__(self, source):
        self.source = source

    def set_epoch(self, epoch):
        self.order = torch.randperm(24, generator=torch.Generator().manual_seed(epoch)).tolist()

    def __iter__(self):
        return Cursor(self.order, self.source.__getitem__)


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
    "unsized": lambda data: loader_of(Unsized(data), batch_size=8),
    "list": lambda data: loader_of(data, batch_size=8, sampler=list(range(24))),
}


def fit(loader, *, strategy=None, validate=False, saves=(), resume=None, asks=False, **limits):
    """`loader` may be a function of the epoch, which is then called as `train_dataloader`."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(3))
            self.batches, self.epochs = [], []

        def train_dataloader(self):
            return loader(self.current_epoch) if callable(loader) else loader

        def training_step(self, batch):
            self.batches.append(batch)
            self.epochs.append(self.current_epoch)
            target, features = batch[0] if isinstance(loader, list) else batch
            return (features @ self.weight - target).square().mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            if asks:  # as for OneCycleLR
                assert self.trainer.estimated_stepping_batches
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
    trainer.fit(model, val_dataloaders=[0] if validate else None, ckpt_path=resume)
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
        alone = loader_of(noisy, batch_size=4, sampler=DistributedSampler(noisy, 2, 1, seed=5))
    batches = options.get("limit_train_batches", BATCHES)
    with alone:
        assert_same(whole.batches, [b for _ in range(EPOCHS) for b in islice(alone, batches)])

    interval = saving.get("every_n_train_steps", batches)
    for step in range(interval, EPOCHS * batches, interval):
        rest = fit(LOADERS[kind](noisy), resume=folder / f"{step}.ckpt", **options)
        assert_same(rest.batches, whole.batches[step:])
        assert rest.epochs == whole.epochs[step:]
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


@pytest.mark.parametrize("kind", ["shuffled", "injected", "stream", "unsized"])
@pytest.mark.parametrize(
    "saving",
    [{}, {"every_n_train_steps": 1}, {"save_on_train_epoch_end": False}],
    ids=["default", "every batch", "after validation"],
)
def test_with_epochs_that_the_trainer_cuts_short(check, kind, saving):
    check(kind, saving, validate=True, limit_train_batches=2)


@pytest.mark.parametrize("saving", [{}, {"every_n_train_steps": 1}], ids=["default", "every batch"])
@pytest.mark.parametrize(
    "setup", ["a look at the data", "a shorter loader that cycles", "a stream that cycles"]
)
def test_with_passes_that_the_trainer_does_not_count(noisy, tmp_path, setup, saving):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def make():
        loader = LOADERS["shuffled"](noisy)
        if setup == "a look at the data":
            next(iter(loader))
            return loader
        if "stream" in setup:
            loader = LOADERS["unsized"](noisy)
        return [loader, loader_of(noisy, batch_size=5, shuffle=True)]

    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    whole = fit(make(), saves=[saver], max_epochs=EPOCHS)
    checkpoints = {int(path.stem.partition("=")[2]): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= EPOCHS
    for step in sorted(checkpoints)[:-1]:
        rest = fit(make(), resume=checkpoints[step], max_epochs=EPOCHS)
        assert_same(rest.batches, whole.batches[step:])


SAVINGS = pytest.mark.parametrize(
    "saving", [{}, {"every_n_train_steps": 1}], ids=["default", "every batch"]
)


def saver(folder, **saving):
    from lightning.pytorch.callbacks import ModelCheckpoint

    return ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **saving)


@SAVINGS
@pytest.mark.parametrize("kind", ["shuffled", "unsized"])
@pytest.mark.parametrize(
    "options",
    [{"asks": True}, {"max_steps": 9}, {"max_steps": 9, "max_epochs": -1}],
    ids=["after asking for the total steps", "with both limits", "with max_steps"],
)
def test_where_lightning_alone_goes_wrong(check, kind, saving, options):
    check(kind, saving, **options)


@SAVINGS
@pytest.mark.parametrize("limit", [{"max_epochs": 4}, {"max_steps": 12}], ids=["epochs", "steps"])
@pytest.mark.parametrize("every", [1, 2])
def test_with_loaders_that_are_reloaded(noisy, tmp_path, every, limit, saving):
    def make(epoch):  # a curriculum, whose dataset changes with each reload
        data = torch.utils.data.Subset(noisy, range(20 + epoch // every))
        return loader_of(data, batch_size=8, shuffle=True)

    options = {"reload_dataloaders_every_n_epochs": every, **limit}
    whole = fit(make, saves=[saver(tmp_path, **saving)], **options)
    assert len({tuple(batch[0].tolist()) for batch in whole.batches}) == 12
    for step in (3, 4, 6, 9) if saving else (3, 6, 9):
        rest = fit(make, resume=tmp_path / f"{step}.ckpt", **options)
        assert_same(rest.batches, whole.batches[step:])


@pytest.mark.parametrize("kind", ["shuffled", "unsized"])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=["epochs", "steps"])
@SAVINGS
def test_a_run_that_is_resumed_twice(noisy, tmp_path, kind, limit, saving):
    whole = fit(LOADERS[kind](noisy), saves=[saver(tmp_path / "1", **saving)], **limit)
    saves = [saver(tmp_path / "2", every_n_train_steps=1)]
    fit(LOADERS[kind](noisy), saves=saves, resume=tmp_path / "1" / "3.ckpt", **limit)
    for step in 4, 6, 7:
        rest = fit(LOADERS[kind](noisy), resume=tmp_path / "2" / f"{step}.ckpt", **limit)
        assert_same(rest.batches, whole.batches[step:])


@pytest.mark.parametrize("kind", ["shuffled", "unsized"])
def test_a_batch_that_an_error_kept_from_training_comes_again(noisy, tmp_path, kind):
    from lightning.pytorch.callbacks import LambdaCallback, OnExceptionCheckpoint

    def fail(trainer, *_):
        if trainer.global_step == 4:
            raise MemoryError

    saves = [OnExceptionCheckpoint(tmp_path, "last"), LambdaCallback(on_train_batch_start=fail)]
    with pytest.raises(MemoryError):
        fit(LOADERS[kind](noisy), saves=saves, max_epochs=3)
    whole, saves = fit(LOADERS[kind](noisy), max_epochs=3), [saver(tmp_path, every_n_train_steps=1)]
    for name, step in ("last", 4), ("7", 7), ("6", 6):  # The first of these runs saves the others.
        rest = fit(
            LOADERS[kind](noisy), saves=saves, resume=tmp_path / f"{name}.ckpt", max_epochs=3
        )
        assert_same(rest.batches, whole.batches[step:])
        saves = ()


def test_between_epochs_a_run_may_go_on_with_another_loader(noisy, tmp_path):
    def other():
        return loader_of(noisy, batch_size=6, shuffle=True)

    fit(LOADERS["shuffled"](noisy), saves=[saver(tmp_path, every_n_train_steps=1)], max_epochs=1)
    with pytest.raises(ValueError, match="batch_size is 8"):
        fit(other(), resume=tmp_path / "1.ckpt", max_epochs=2, asks=True)
    fit(LOADERS["shuffled"](noisy), saves=[saver(tmp_path / "end")], max_epochs=1)
    with pytest.warns(RuntimeWarning, match="afresh, as .* batch_size is 8"):
        rest = fit(other(), resume=tmp_path / "end" / "3.ckpt", max_epochs=2)
    assert_same(rest.batches, fit(other(), max_epochs=2).batches[4:])


def test_a_step_that_fetches_for_itself_from_several_streams_is_refused(noisy, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def training_step(self, dataloader_iter):
            next(dataloader_iter)

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    def run(resume=None):
        saves = [saver(tmp_path, every_n_train_steps=1)]
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=saves, logger=False)
        trainer.fit(Model(), [LOADERS["unsized"](noisy) for _ in range(2)], ckpt_path=resume)

    run()
    with pytest.raises(RuntimeError, match="dataloader_iter"):
        run(tmp_path / "1.ckpt")


def test_an_older_lightning_is_refused_when_it_resumes(noisy, tmp_path, monkeypatch):
    from lightning.pytorch.loops.fit_loop import _FitLoop

    fit(LOADERS["shuffled"](noisy), saves=[saver(tmp_path)], max_epochs=1)
    monkeypatch.setattr(_FitLoop, "on_run_start", _FitLoop.on_run_start)
    with monkeypatch.context() as older:
        older.delattr(_FitLoop.__base__, "is_resuming")
        loader = LOADERS["shuffled"](noisy)
    with pytest.raises(RuntimeError, match="Upgrade to Lightning"):
        fit(loader, resume=tmp_path / "3.ckpt", max_epochs=2)


IMPORTED_LATE = """
import torch, headrace
loader = headrace.StatefulDataLoader(range(12), 4, shuffle=True, seed=5)
import pytorch_lightning as lightning

class Model(lightning.LightningModule):
    def training_step(self, batch):
        print("batch", *batch.tolist())

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **options)
trainer.fit(Model(), loader)
"""


def test_the_older_package_name_imported_after_the_loader_was_made():
    lines = run_python(IMPORTED_LATE).stdout.splitlines()
    alone = loader_of(range(12), batch_size=4, shuffle=True)
    got = [list(map(int, line.split()[1:])) for line in lines if line.startswith("batch ")]
    assert got == [batch.tolist() for batch in (*alone, *alone)]


def test_an_epoch_that_the_program_names_is_obeyed(noisy):
    (loader := LOADERS["shuffled"](noisy)).set_epoch(5)
    (alone := LOADERS["shuffled"](noisy)).set_epoch(5)
    assert_same(fit(loader, max_epochs=2).batches, [*alone, *alone])


def test_a_loader_may_also_be_told_the_epoch_of_the_checkpoint(noisy, tmp_path):
    def make(epoch):
        (loader := LOADERS["list"](noisy)).set_epoch(epoch)
        return loader

    whole = fit(make, saves=[saver(tmp_path)], max_epochs=3)
    assert_same(fit(make, resume=tmp_path / "3.ckpt", max_epochs=3).batches, whole.batches[3:])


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


def test_a_subclass_keeps_its_entries_in_the_checkpoint(noisy, tmp_path):
    class Staged(StatefulDataLoader):
        def state_dict(self):
            return {**super().state_dict(), "stage": "warm-up"}

    fit(Staged(Unsized(noisy), 8), saves=[saver(tmp_path, every_n_train_steps=1)], max_epochs=1)
    (state,) = torch.load(tmp_path / "1.ckpt")["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    assert (state["stage"], state["batches"]) == ("warm-up", 1)
