"""`on_error` and `max_errors`, in both classes."""

from functools import partial

import pytest
from long_run_datasets import Augmented, Cursor, indices
from torch.utils.data import Dataset, IterableDataset, Subset, SubsetRandomSampler

from headrace import DataLoader, StatefulDataLoader

BAD = {1, 4, 5}
both_classes = pytest.mark.parametrize(
    "make", [DataLoader, partial(StatefulDataLoader, seed=1)], ids=["plain", "stateful"]
)
any_workers = pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"item_concurrency": 3}, {"num_workers": 1, "worker_type": "thread"}],
)


def refuse_bad(index, sample):
    if index in BAD:
        raise ValueError(f"sample {index} is corrupt")
    return sample


class Batched(Augmented):
    def __getitems__(self, keys):
        return [self[key] for key in keys]


class Async(Augmented):
    async def __getitem__(self, index):
        return super().__getitem__(index)


any_fault = pytest.mark.parametrize(
    ("dataset", "transform"),
    [
        (Augmented(8, BAD), None),
        (Augmented(8), refuse_bad),
        (Batched(8, BAD), None),
        (Async(8, BAD), None),
    ],
    ids=["dataset", "transform", "getitems", "async"],
)


@both_classes
@any_workers
@any_fault
def test_skip_shortens_the_batch_and_logs_and_counts(make, options, dataset, transform, caplog):
    loader = make(dataset, 2, transform=transform, on_error="skip", **options)
    assert indices(loader) == [[0], [2, 3], [6, 7]]
    assert loader.stats().skipped_samples == 3
    for index, message in zip(sorted(BAD), caplog.messages, strict=True):
        assert f"ValueError in sample {index}." in message
        assert "is corrupt" in message


@both_classes
@any_workers
@any_fault
def test_replace_keeps_every_batch_whole(make, options, dataset, transform):
    loader = make(dataset, 2, transform=transform, on_error="replace", **options)
    delivered = [index for batch in indices(loader) for index in batch]
    assert len(delivered) == 8
    assert not BAD & set(delivered)
    assert all(delivered[index] == index for index in range(8) if index not in BAD)
    assert loader.stats().replaced_samples == 3


@pytest.mark.parametrize("split", ["sampler", "subset"])
def test_a_replacement_never_comes_from_outside_the_split(split):
    dataset, training = Augmented(1000, {1}), [0, 1, 2]
    if split == "sampler":
        loader = DataLoader(dataset, 3, sampler=SubsetRandomSampler(training), on_error="replace")
    else:
        loader = DataLoader(Subset(dataset, training), 3, on_error="replace")
    assert set(indices(loader)[0]) == {0, 2}


def test_with_nothing_to_replace_it_a_sample_raises():
    loader = DataLoader(Augmented(8, BAD), 2, sampler=[4, 5], on_error="replace")
    with pytest.raises(ValueError, match="sample 4 is corrupt") as raised:
        list(loader)
    assert "no good sample to replace sample 4" in raised.value.__notes__[0]


@both_classes
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_one_failure_more_than_max_errors_in_an_epoch_raises(make, on_error):
    enough = make(Augmented(8, BAD), 2, on_error=on_error, max_errors=3)
    assert len(list(enough)) == len(list(enough)) >= 3
    with pytest.raises(ValueError, match=r"(?s)sample 5 is corrupt.*max_errors=2"):
        list(make(Augmented(8, BAD), 2, on_error=on_error, max_errors=2))


def test_the_count_of_errors_survives_a_resume():
    make = partial(StatefulDataLoader, Augmented(8, BAD), 2, on_error="skip", max_errors=2, seed=1)
    loader, resumed = make(), make()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="max_errors=2"):
        list(resumed)


class Records(IterableDataset):
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        records = Cursor(range(8), Augmented(8, BAD).__getitem__)
        return (record for record in records) if self.generator else records


@both_classes
@pytest.mark.parametrize("item_concurrency", [1, 3])
def test_a_stream_skips_and_replaces_within_its_batch(make, item_concurrency):
    make = partial(make, Records(generator=False), 4, item_concurrency=item_concurrency)
    assert indices(make(on_error="skip")) == [[0, 2, 3], [6, 7]]
    assert indices(make(on_error="replace")) == [[0, 0, 2, 3], [6, 7, 6, 7]]


def test_a_generator_that_fails_is_not_taken_for_one_that_ended():
    with pytest.raises(ValueError, match="sample 1 is corrupt") as raised:
        list(DataLoader(Records(generator=True), 4, on_error="skip"))
    assert "An error ends a generator" in raised.value.__notes__[0]


class OnlyBatches(Dataset):
    def __len__(self):
        return 8

    def __getitems__(self, keys):
        return [refuse_bad(key, key) for key in keys]


@any_workers
def test_a_dataset_that_has_only_getitems_loses_only_its_bad_samples(options):
    loader = DataLoader(OnlyBatches(), 4, on_error="skip", **options)
    assert [batch.tolist() for batch in loader] == [[0, 2, 3], [6, 7]]
    with pytest.raises(ValueError, match="sample 1 is corrupt"):
        list(DataLoader(OnlyBatches(), 4, **options))
