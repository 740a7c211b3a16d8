"""`from_loader` makes our loader from one that a library has built."""

import functools

import image_files as files
import pytest
import torch
from sample_datasets import Noisy, NoisyStream, seed_all
from torch.utils import data

from headrace import DataLoader, StatefulDataLoader
from support import assert_same


def two_epochs(loader):
    seed_all(0)
    return [list(loader), list(loader)]


def reseed(worker):
    torch.manual_seed(worker)


BUILT = {
    "shuffled": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "sampler": lambda: {"batch_size": 2, "sampler": [4, 2, 0], "collate_fn": tuple},
    "batch sampler": lambda: {"batch_sampler": [[1], [3, 2]]},
    "no batches": lambda: {"batch_size": None},
    "stream": lambda: {"dataset": NoisyStream([5, 3]), "batch_size": 2, "num_workers": 2},
    "workers": lambda: {
        "num_workers": 2,
        "worker_init_fn": reseed,
        "persistent_workers": True,
        "prefetch_factor": 3,
        "timeout": 60,
        "multiprocessing_context": "fork",
    },
}


def stock(name):
    return data.DataLoader(**{"dataset": Noisy(8), **BUILT[name]()})


@pytest.mark.parametrize("name", BUILT)
def test_it_gives_the_batches_of_the_loader(name):
    with DataLoader.from_loader(stock(name)) as ours:
        assert type(ours) is DataLoader
        assert_same(two_epochs(ours), two_epochs(stock(name)))


@pytest.mark.parametrize("name", BUILT)
def test_a_stateful_one_is_what_its_constructor_would_build(name):
    built = StatefulDataLoader(**{"dataset": Noisy(8), **BUILT[name]()}, seed=5)
    with built, StatefulDataLoader.from_loader(stock(name), seed=5) as ours:
        assert_same(two_epochs(ours), two_epochs(built))
        ours.load_state_dict(built.state_dict())


def test_it_keeps_the_worker_set_up_unless_told_otherwise():
    theirs = stock("workers")
    ours = DataLoader.from_loader(theirs)
    assert all(getattr(ours, name) == getattr(theirs, name) for name in BUILT["workers"]())
    assert len(list(DataLoader.from_loader(theirs, num_workers=0, batch_size=4))) == 2
    with DataLoader.from_loader(theirs, worker_type="thread") as threaded:
        assert len(list(threaded)) == 8
    assert list(DataLoader.from_loader(data.DataLoader([1, 2]), batch_size=None)) == [1, 2]


def test_one_of_ours_keeps_its_options():
    ours = DataLoader(range(4), on_error="skip", max_errors=1)
    again = StatefulDataLoader.from_loader(ours, seed=0, max_errors=2)
    assert (again.on_error, again.max_errors) == ("skip", 2)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"shuffle": False}, "takes no shuffle"), ({"num_worker": 1}, "did you mean 'num_workers'")],
)
def test_bad_options(options, words):
    with pytest.raises(TypeError, match=words):
        DataLoader.from_loader(stock("shuffled"), **options)


@pytest.fixture
def create_loader(tmp_path):
    import timm.data

    for label in "ab":
        (tmp_path / label).mkdir()
        for number, jpeg in enumerate(files.jpegs(4)):
            (tmp_path / label / f"{number}.jpg").write_bytes(jpeg)
    dataset = timm.data.ImageDataset(str(tmp_path))
    options = {"is_training": True, "re_prob": 0.5, "num_workers": 2, "device": torch.device("cpu")}
    return functools.partial(timm.data.create_loader, dataset, 24, 4, **options)


def test_timm_without_its_prefetcher(create_loader):
    theirs = create_loader(use_prefetcher=False, auto_augment="rand-m9")
    with DataLoader.from_loader(theirs) as ours:
        assert_same(two_epochs(ours), two_epochs(theirs))


def test_timm_with_its_prefetcher(create_loader):
    expected, prefetcher = two_epochs(create_loader()), create_loader()
    with pytest.raises(TypeError, match=r"not a PrefetchLoader.*wrapper\.loader"):
        DataLoader.from_loader(prefetcher)
    with DataLoader.from_loader(prefetcher.loader) as prefetcher.loader:
        assert_same(two_epochs(prefetcher), expected)


def test_a_subclass_with_its_own_iteration_is_refused_and_the_advice_works(create_loader):
    theirs = create_loader(use_prefetcher=False, use_multi_epochs_loader=True)
    with pytest.raises(TypeError, match=r"own __iter__.*Fast\(MultiEpochsDataLoader, headrace"):
        DataLoader.from_loader(theirs)

    class Fast(type(theirs), DataLoader):
        pass

    options = {"batch_size": 3, "shuffle": True, "num_workers": 1}
    with Fast(Noisy(8), **options) as ours:
        assert_same(two_epochs(ours), two_epochs(type(theirs)(Noisy(8), **options)))
        assert ours.stats().batches == 6


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_torch_geometric(workers):
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader as GraphLoader

    graphs = [Data(torch.rand(n * 900, 4), torch.randint(n, (2, n))) for n in range(1, 8)]
    theirs = GraphLoader(graphs, 3, shuffle=True, follow_batch=["x"], num_workers=workers)
    ours = DataLoader.from_loader(theirs)
    for mine, other in zip(two_epochs(ours)[1], two_epochs(theirs)[1], strict=True):
        assert type(mine) is type(other)
        assert_same(mine.to_dict(), other.to_dict())
        assert_same(mine[0].to_dict(), other[0].to_dict())
