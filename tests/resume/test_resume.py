"""Cuts a run at every batch, resumes it, and compares with the run that was not cut."""

import io
import itertools
import random

import numpy as np
import pytest
import torch
from cuts import check_every_cut
from long_run_datasets import (
    Augmented,
    Cursor,
    Stream,
    StreamThatSkips,
    StreamWithCursor,
    StreamWithState,
    indices,
)
from PIL import Image
from torch.utils import data
from torchvision.transforms import v2

from headrace import ImageDecoder, StatefulDataLoader, samplers
from headrace._resume import sampling
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")


@pytest.mark.parametrize(("length", "drop_last"), [(10, False), (9, False), (10, True)])
def test_resumes_with_another_worker_count(length, drop_last):
    def make(**options):
        return StatefulDataLoader(
            Augmented(length), 3, True, drop_last=drop_last, seed=1, **options
        )

    others = [{}, {"num_workers": 1}, {"num_workers": 3, "persistent_workers": True}]
    check_every_cut(make, {"num_workers": 2, "prefetch_depth": 3}, others)


class DrawsGlobally(data.Sampler):
    def __iter__(self):
        return (random.randrange(5) + np.random.randint(5) for _ in range(10))


class CarriesAGenerator(data.Sampler):
    def __init__(self):
        self.order, self.generator = list(range(10)), random.Random(3)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order)


class Rewinds(data.Sampler):
    def __init__(self):
        self.passes = self.done = 0

    def __iter__(self):
        for index in random.Random(self.passes).sample(range(10), 10)[self.done :]:
            self.done += 1
            yield index
        self.passes, self.done = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "done": self.done}

    def load_state_dict(self, state):
        vars(self).update(state)


class ShufflesWithItsGenerator(data.Sampler):
    """Saves the generator as it was at the start of the pass."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)
        self.start, self.done, self.skip = self.generator.get_state(), 0, 0

    def __iter__(self):
        self.start, self.done, self.skip = self.generator.get_state(), self.skip, 0
        for index in torch.randperm(10, generator=self.generator).tolist()[self.done :]:
            self.done += 1
            yield index

    def state_dict(self):
        return {"generator": self.start, "done": self.done}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.skip = state["done"]


class DrawsFromItsGenerator(ShufflesWithItsGenerator):
    """Saves the generator as it is now."""

    def __iter__(self):
        self.done, self.skip = self.skip, 0
        while self.done < 10:
            self.done += 1
            yield int(torch.randint(10, (), generator=self.generator))
        self.done = 0

    def state_dict(self):
        return {"generator": self.generator.get_state(), "done": self.done}


class MovesItselfOn(data.Sampler):
    """As accelerate's seedable sampler does."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(10), 10)
        self.set_epoch(self.epoch + 1)


class KeepsStateInItsIterator(data.Sampler):
    def set_epoch(self, epoch):
        self.order = random.Random(epoch).sample(range(10), 10)

    def __iter__(self):
        return Cursor(self.order)


SAMPLERS = {
    "sequential": lambda: data.SequentialSampler(range(10)),
    "own generator": lambda: data.RandomSampler(
        range(10), replacement=True, generator=torch.Generator().manual_seed(5)
    ),
    "weighted": lambda: data.WeightedRandomSampler([1.0] * 10, 10),
    "subset": lambda: data.SubsetRandomSampler(range(1, 9)),
    "distributed": lambda: data.DistributedSampler(range(20), 2, 1),
    "seekable": lambda: samplers.ShuffleSampler(10, seed=2),
    "sharded": lambda: samplers.ShardedSampler(19, 2, 1),
    "global draws": DrawsGlobally,
    "carries a generator": CarriesAGenerator,
    "rewinds": Rewinds,
    "moves itself on": MovesItselfOn,
    "saves its generator once": ShufflesWithItsGenerator,
    "saves its generator as it goes": DrawsFromItsGenerator,
    "iterator state": KeepsStateInItsIterator,
}


@pytest.mark.parametrize("batch_size", [4, 5, None])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_samplers_resume(sampler, batch_size):
    def make(**options):
        return StatefulDataLoader(
            Augmented(20), batch_size, sampler=SAMPLERS[sampler](), seed=1, **options
        )

    others = [{}, {"num_workers": 1}, {}]
    check_every_cut(make, {"num_workers": 1, "persistent_workers": True}, others)


def test_a_batch_sampler_resumes():
    def make(**options):
        grouped = samplers.LengthGroupedBatchSampler(list(range(1, 11)), 3)
        return StatefulDataLoader(Augmented(), batch_sampler=grouped, seed=1, **options)

    check_every_cut(make)


def test_a_table_resumes():
    table = data.TensorDataset(torch.arange(10))
    check_every_cut(lambda: StatefulDataLoader(table, 4, shuffle=True, seed=1))


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("stream", [Stream, StreamWithState, StreamThatSkips, StreamWithCursor])
def test_streams_resume(stream, options):
    check_every_cut(lambda: StatefulDataLoader(stream(7), 3, seed=1, **options))


@pytest.mark.parametrize("stream", [Stream, StreamWithState, StreamThatSkips, StreamWithCursor])
class TestWhatPersistentWorkersHaveReadAheadIsNotLost:
    @pytest.fixture
    def make(self, stream):
        options = {"num_workers": 2, "persistent_workers": True, "seed": 1}
        return lambda: StatefulDataLoader(stream(23), 2, **options)

    @pytest.fixture
    def epochs(self, make):
        with make() as loader:
            return [list(loader) for _ in range(2)]

    @pytest.mark.parametrize("cut", range(3))
    def test_on_going_back_to_a_state(self, make, epochs, cut):
        with make() as loader:
            _, state = state_after(loader, cut)
            loader.load_state_dict(state)
            iter(loader)  # as Lightning may
            assert_same(list(loader), epochs[0][cut:])
            loader.load_state_dict(state)
            assert_same(list(loader), epochs[0][cut:])

    def test_with_an_iterator_that_is_never_read(self, make, epochs):
        with make() as loader:
            for epoch, expected in enumerate(epochs):
                iter(loader)
                loader.set_epoch(epoch)
                assert_same(list(loader), expected)


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_samples_leave_the_resume_exact(on_error):
    def make(**options):
        dataset = Augmented(bad={2, 3, 7})
        return StatefulDataLoader(dataset, 2, True, on_error=on_error, seed=1, **options)

    check_every_cut(make, {"num_workers": 2})


@pytest.mark.parametrize("backend", ["auto", "dali"])
def test_the_decode_stage_and_its_collate_fn_resume(backend):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    steps = [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), v2.RandAugment(), v2.ToImage()]
    decoder = ImageDecoder(v2.Compose([*steps, v2.ToDtype(torch.float32)]), backend=backend)
    dataset = [(file.getvalue(), label) for label in range(4)]

    def mix(samples):
        return v2.MixUp(num_classes=4)(*data.default_collate(samples))

    def make(**options):
        return StatefulDataLoader(dataset, 2, collate_fn=mix, decode=decoder, seed=1, **options)

    check_every_cut(make, {"num_workers": 2})


def state_after(loader, count):
    seen = indices(itertools.islice(loader, count))
    return [index for batch in seen for index in batch], loader.state_dict()


@pytest.mark.parametrize("make", [Augmented, lambda: StreamWithState(10)])
def test_no_sample_is_loaded_again(make):
    seen, state = state_after(StatefulDataLoader(make(), 2, seed=1), 3)
    resumed = StatefulDataLoader(make(), 2, seed=1)
    resumed.load_state_dict(state)
    list(resumed)
    assert seen + resumed.dataset.loaded == list(range(10))


def test_another_world_size_loses_and_repeats_nothing(monkeypatch):
    def make(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        sampler = samplers.ShardedSampler(31, world_size, rank, even=False)
        return StatefulDataLoader(Augmented(31), 2, sampler=sampler, num_workers=1, seed=1)

    (seen, state), (also_seen, _) = (state_after(make(rank, 2), 3) for rank in range(2))
    for rank in range(3):
        resumed = make(rank, 3)
        resumed.load_state_dict(state)
        seen += state_after(resumed, None)[0]
    assert sorted(seen + also_seen) == list(range(31))


def test_replaying_a_stream_warns():
    _, state = state_after(StatefulDataLoader(Stream(), 2, seed=1), 3)
    resumed = StatefulDataLoader(Stream(), 2, seed=1)
    resumed.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="reads 6 samples of Stream again"):
        iter(resumed)


def test_a_stream_that_has_ended_is_not_told_its_epoch_again():
    stream, told = Stream(), []
    stream.set_epoch = told.append
    loader = StatefulDataLoader(stream, 2, seed=1)
    list(loader)
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    assert not list(loader)
    assert list(loader)
    assert told == [0, 1]


def test_a_stream_that_has_shrunk_is_refused():
    _, state = state_after(StatefulDataLoader(Stream(11), 2, seed=1), 4)
    resumed = StatefulDataLoader(Stream(5), 2, seed=1)
    resumed.load_state_dict(state)
    with pytest.raises(RuntimeError, match="Stream holds less than when the state was saved"):
        list(resumed)


def test_replaying_a_sampler_warns_once_it_is_slow(monkeypatch):
    monkeypatch.setattr(sampling, "SLOW_SECONDS", -1)
    _, state = state_after(StatefulDataLoader(Augmented(), 2, True, seed=1), 3)
    resumed = StatefulDataLoader(Augmented(), 2, True, seed=1)
    resumed.load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="replays RandomSampler") as caught:
        iter(resumed)
    assert len(caught) == 1


def test_a_sampler_that_replays_to_other_indices_is_refused():
    class Own(list):
        """Only torch's own samplers are tried out when the state is loaded."""

    _, state = state_after(StatefulDataLoader(Augmented(), 2, shuffle=True, seed=1), 3)
    with pytest.raises(ValueError, match="SequentialSampler gives other indices"):
        StatefulDataLoader(Augmented(), 2, seed=1).load_state_dict(state)
    resumed = StatefulDataLoader(Augmented(), 2, sampler=Own(range(10)), seed=1)
    resumed.load_state_dict(state)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="Own gives other items"):
            iter(resumed)


def test_a_stream_that_replays_to_other_samples_is_refused():
    class Unseeded(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.tensor(random.SystemRandom().sample(range(10**9), 10))[:, None])

    _, state = state_after(StatefulDataLoader(Unseeded(), 2, seed=1), 3)
    (resumed := StatefulDataLoader(Unseeded(), 2, seed=1)).load_state_dict(state)
    with pytest.raises(RuntimeError, match="Unseeded gives other items"):
        list(resumed)
