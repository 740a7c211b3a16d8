"""Lightning's Trainer and Fabric make a loader again in order to put their own sampler in it."""

import pytest
import torch
from torch.utils.data import DistributedSampler

from headrace import DataLoader, StatefulDataLoader
from support import assert_same, running

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

DATASET = list(range(12))


def tagged(index, sample):
    return sample + 100


OPTIONS = {"transform": tagged, "prefetch_depth": 3, "item_concurrency": 2, "on_error": "skip"}
ARGUMENTS = {"batch_size": 2, "num_workers": 1, "persistent_workers": True, **OPTIONS}


def chained():
    builder = DataLoader.builder(DATASET).batch_size(2).num_workers(1)
    return builder.transform(tagged).prefetch_depth(3).item_concurrency(2).on_error("skip")


class PassesOn(DataLoader):
    def __init__(self, dataset, **keywords):
        super().__init__(dataset, **keywords)


class StatefulPassesOn(StatefulDataLoader):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)


class ChoosesItsOwn(DataLoader):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords, **OPTIONS)


MAKERS = {
    "subclass": lambda: PassesOn(DATASET, **ARGUMENTS),
    "stateful subclass": lambda: StatefulPassesOn(DATASET, seed=7, **ARGUMENTS),
    "subclass with options": lambda: ChoosesItsOwn(
        DATASET, batch_size=2, num_workers=1, persistent_workers=True
    ),
    "constructor": lambda: DataLoader(DATASET, **ARGUMENTS),
    "builder": lambda: chained().build(),
    "stateful constructor": lambda: StatefulDataLoader(DATASET, seed=7, **ARGUMENTS),
    "stateful builder": lambda: chained().stateful(seed=7).build(),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


def check_rebuilt(loader, original, batches):
    assert type(loader) is type(original)
    assert type(loader.sampler) is DistributedSampler
    assert loader._headrace.config.changed() == original._headrace.config.changed()
    assert loader._headrace.config.changed().items() >= OPTIONS.items()
    assert getattr(loader, "seed", None) == getattr(original, "seed", None)
    assert sorted(torch.cat(batches).tolist()) == sorted(i + 100 for i in list(loader.sampler))


def fit(loader_from_hook=None, loader=None, *, strategy="auto", **limits):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.batches = []

        def train_dataloader(self):
            return loader_from_hook()

        def training_step(self, batch):
            self.batches.append(batch)
            self.running = running()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model = Model()
    trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, barebones=True, **limits)
    trainer.fit(model, loader)
    return trainer, model


@each_maker
@pytest.mark.parametrize("in_hook", [False, True], ids=["outside a hook", "inside a hook"])
def test_trainer_keeps_the_options_and_leaves_no_worker(make, in_hook, second_of_two):
    before = running()
    given = (make, None) if in_hook else (None, make())
    trainer, model = fit(*given, strategy=second_of_two(), max_epochs=1)
    check_rebuilt(trainer.train_dataloader, make(), model.batches)
    assert set(model.running) - set(before)
    assert set(running()) <= set(before)


@each_maker
def test_fabric_keeps_the_options(make):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import SingleDeviceStrategy

    strategy = SingleDeviceStrategy()
    strategy.distributed_sampler_kwargs = {"num_replicas": 2, "rank": 1}
    fabric = Fabric(accelerator="cpu", strategy=strategy)
    wrapper = fabric.setup_dataloaders(make())
    with wrapper._dataloader as loader:
        check_rebuilt(loader, make(), list(wrapper))


def test_trainer_sees_the_batches_of_torchs_loader(noisy):
    def batches(kind):
        torch.manual_seed(0)
        return fit(loader=kind(noisy, 4, shuffle=True, num_workers=2), max_epochs=2)[1].batches

    assert_same(batches(DataLoader), batches(torch.utils.data.DataLoader))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_fit_that_stops_in_mid_epoch_leaves_no_worker(persistent):
    before = running()
    loader = DataLoader(DATASET, num_workers=2, persistent_workers=persistent)
    _trainer, model = fit(loader=loader, max_epochs=1, limit_train_batches=2)
    assert set(model.running) - set(before)
    assert set(running()) <= set(before)
