"""How streams are shared among workers and ranks, and how a mix changes after a checkpoint."""

import pickle
import random
from collections import Counter
from itertools import chain, islice

import pytest
import torch
from document_streams import Stateful, Stateless, documents, plain, through_torch, tokens
from torch.utils.data import IterableDataset

from headrace import DataLoader, StatefulDataLoader, collate
from headrace.streams import mix, pack, shuffle, split

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")

ORDERS = {
    "shuffled": lambda: shuffle(range(101), 20),
    "mixed": lambda: mix(
        [shuffle(range(90), 90), [100], range(200, 207)], [5, 3, 2], on_end="restart"
    ),
    "shuffled mix": lambda: shuffle(mix([range(50), range(100, 130)], [1, 2]), 9),
}


def flat(loader, count=None):
    return [sample for batch in islice(loader, count) for sample in batch.tolist()]


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_of_lists_does_not_depend_on_the_workers(name):
    expected = list(ORDERS[name]())
    for workers in 0, 2, 3:
        assert flat(DataLoader(ORDERS[name](), 4, num_workers=workers)) == expected
    assert list(torch.utils.data.DataLoader(ORDERS[name](), None, num_workers=3)) == expected


@pytest.mark.parametrize("name", ORDERS)
def test_workers_resume_a_shared_order(name):
    def make():
        return StatefulDataLoader(ORDERS[name](), 4, num_workers=3, seed=0)

    whole = flat(make())
    for cut in 1, 2, 7, 18:
        flat(loader := make(), cut)
        (resumed := make()).load_state_dict(through_torch(loader.state_dict()))
        assert flat(resumed) == whole[4 * cut :]


def test_workers_shuffle_their_windows_in_different_ways():
    first, second = islice(DataLoader(shuffle(Stateless(range(200)), 100), 20, num_workers=2), 2)
    assert not torch.equal(first // 2, second // 2)


@pytest.mark.parametrize("on_end", ["drop", "cycle"])
def test_a_source_with_too_few_shards_is_refused(on_end):
    stream = mix([Stateless(range(50)), Stateless([-1])], [1, 1], on_end=on_end)
    with pytest.raises(RuntimeError, match=r"source 1 .* nothing in worker 1 of 2"):
        flat(DataLoader(stream, 4, num_workers=2), 4)


class Drawing(IterableDataset):
    def __iter__(self):
        left = list(range(41))
        while left:
            yield left.pop(random.randrange(len(left)))


class DrawingWithState(IterableDataset):
    def __init__(self):
        self.left = list(range(41))

    def __iter__(self):
        while self.left:
            yield self.left.pop(random.randrange(len(self.left)))

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = list(state["left"])


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"n": range(41)}).to_iterable_dataset(3)


SOURCES = {
    "list": lambda: shuffle(split(range(41)), 8),
    "shuffled list": lambda: split(shuffle(range(41), 41)),
    "mix": lambda: split(shuffle(mix([range(20), Stateless(range(20, 41))], [1, 1]), 5)),
    "with a state": lambda: shuffle(split(Stateful(range(41))), 4),
    "that draws": lambda: split(Drawing()),
    "that draws, with a state": lambda: shuffle(split(DrawingWithState()), 4),
    "Hugging Face": lambda: split(hugging_face()),
}


@pytest.mark.parametrize("name", SOURCES)
def test_ranks_get_each_sample_once_and_resume(name):
    def make(rank):
        def number(index, sample):
            return sample["n"] if isinstance(sample, dict) else sample

        return StatefulDataLoader(SOURCES[name](), 2, transform=number, rank=rank, num_replicas=3)

    shares = [flat(make(rank)) for rank in range(3)]
    assert sorted(chain(*shares)) == list(range(41))
    for rank, share in enumerate(shares):
        flat(loader := make(rank), 3)
        (resumed := make(rank)).load_state_dict(through_torch(loader.state_dict()))
        assert flat(resumed) == share[6:]


def test_a_spawned_worker_keeps_the_rank_of_the_process_group(monkeypatch):
    with monkeypatch.context() as group:
        for name, answer in {"is_initialized": True, "get_world_size": 4, "get_rank": 3}.items():
            group.setattr(torch.distributed, name, lambda answer=answer: answer)
        sent = pickle.dumps(split(range(8)))
    assert list(pickle.loads(sent)) == [3, 7]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_shuffled_list_that_is_not_split_is_refused(monkeypatch, kind):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(ValueError, match=r"2 ranks .* shuffle\(<9 samples>, 4, seed=0\).*split"):
        list(kind(pack(shuffle(documents(0, 9), 4), 2)))
    assert len(list(kind(shuffle(split(range(9), 1), 4)))) == 9
    with pytest.raises(ValueError, match="split among ranks already"):
        split(shuffle(split(range(9)), 4))


def test_a_state_is_not_read_by_another_number_of_ranks():
    with pytest.raises(ValueError, match="split among 2 ranks, and not 3"):
        split(range(9), 3, 0).load_state_dict(split(range(9), 2, 0).state_dict())


class RandomDocuments:
    def __len__(self):
        return 80

    def __getitem__(self, index):
        if index % 17 == 3:
            raise OSError("a bad document")
        return [index] * random.randint(2, 30)


@pytest.mark.parametrize("workers", [0, 2])
def test_packed_documents_that_draw_or_fail_resume_exactly(workers):
    def make():
        options = {"num_workers": workers, "collate_fn": collate.pack(), "on_error": "skip"}
        return StatefulDataLoader(pack(RandomDocuments(), 16), 3, seed=0, **options)

    loader = make()
    whole, states = zip(*[(batch, loader.state_dict()) for batch in loader], strict=True)
    assert set(tokens(whole)) == {index for index in range(80) if index % 17 != 3}
    for cut in range(0, len(whole), 1 + 4 * workers):
        (resumed := make()).load_state_dict(states[cut])
        resumed.set_epoch(0)
        assert [*map(plain, resumed)] == [*map(plain, whole[cut + 1 :])]


def test_on_error_never_passes_over_the_end_of_a_broken_source():
    class Broken(IterableDataset):
        def __iter__(self):
            yield from range(3)
            raise OSError("disk")

    with pytest.raises(OSError, match="disk"):
        list(DataLoader(shuffle(Broken(), 2), on_error="skip"))


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("window", [1, 30])
@pytest.mark.parametrize("kind", [lambda numbers: numbers, Stateful], ids=["lists", "iterables"])
def test_a_mix_goes_on_with_other_weights_and_a_new_source(kind, window, workers):
    def make(weights):
        sources = [kind(range(1000 * n, 1000 * n + 600)) for n in range(len(weights))]
        stream = shuffle(mix(sources, weights), window)
        return StatefulDataLoader(stream, 5, num_workers=workers, seed=0)

    seen = flat(loader := make([1, 1]), 2)
    for weights, count in ([1, 3], 60), ([1, 3], 1), ([2, 1, 1], 60):
        state, loader = through_torch(loader.state_dict()), make(weights)
        loader.load_state_dict(state)
        seen += flat(loader, count)
        shares = Counter(sample // 1000 for sample in seen[-180:])
        for number, weight in enumerate(weights):
            assert shares[number] / 180 == pytest.approx(weight / 4, abs=0.08)
    (resumed := make([2, 1, 1])).load_state_dict(loader.state_dict())
    assert sorted(seen + flat(resumed)) == [1000 * n + k for n in range(3) for k in range(600)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [list, Stateful])
def test_a_mix_that_has_run_out_changes_with_the_next_epoch(kind, workers):
    def make(count):
        sources = [kind(range(100 * n, 100 * n + 100)) for n in range(count)]
        stream = shuffle(mix(sources, [1] * count), 70)
        return StatefulDataLoader(stream, 5, num_workers=workers, seed=0)

    seen = flat(loader := make(2), 32)
    (resumed := make(3)).load_state_dict(through_torch(loader.state_dict()))
    assert sorted(seen + flat(resumed)) == list(range(200))
    assert sorted(flat(resumed)) == list(range(300))


def test_changes_that_would_repeat_samples_are_refused():
    def state_of(stream, **options):
        flat(loader := StatefulDataLoader(stream, 2, seed=0, **options), 4)
        return loader.state_dict()

    def both(weights, *more):
        return mix([range(50), range(50, 100), *more], weights)

    for saved, stream, options, text in [
        (both([1, 1]), mix([range(50)], [1]), {}, "the state's stream is"),
        (both([1, 1]), mix([range(40), range(50, 100)], [1, 2]), {}, "the state's stream is"),
        (both([1, 1]), both([1, 1, 1], Stateless([1])), {}, "can gain only another"),
        (mix([both([1, 1])], [1]), mix([both([1, 2])], [1]), {}, "the state's stream is"),
        (both([1, 1]), both([1, 2]), {"num_workers": 1, "snapshot_every_n_steps": 9}, "snapshot"),
    ]:
        with pytest.raises(ValueError, match=text):
            StatefulDataLoader(stream, 2, **options).load_state_dict(state_of(saved, **options))
