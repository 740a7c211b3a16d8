"""Hugging Face datasets and WebDataset, on local files."""

import io
import json
import random

import numpy as np
import pytest
import torch
from cuts import check_every_cut
from long_run_datasets import EpochReporter, Killer

from headrace import DataLoader, StatefulDataLoader
from support import assert_same

SHARDS, ROWS = 4, 7
WORKERS = pytest.mark.parametrize("workers", [0, 2])


def rows_of(shard):
    for number in range(shard * ROWS, (shard + 1) * ROWS):
        yield {"id": number, "text": f"row {number}", "values": [number / 2, 1.5]}


def jitter(row):
    return {**row, "noise": torch.rand(()).item() + random.random()}


def assert_like_torch(make, workers, **arguments):
    def two_epochs(kind):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        dataset, batches = make(), []
        loader = kind(dataset, num_workers=workers, **arguments)
        for epoch in range(2):
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)
            batches += list(loader)
        return batches

    ours = two_epochs(DataLoader)
    assert_same(ours, two_epochs(torch.utils.data.DataLoader))
    ids = torch.cat([torch.as_tensor(batch["id"]) for batch in ours])
    assert ids.bincount().tolist() == [2] * SHARDS * ROWS


@pytest.fixture
def load(tmp_path):
    import datasets

    files = [tmp_path / f"{shard}.jsonl" for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        file.write_text("\n".join(map(json.dumps, rows_of(shard))))
    # Unlike `load_dataset`, these do not report to the Hub.
    readers = {False: datasets.Dataset.from_json, True: datasets.IterableDataset.from_json}
    paths, cache = list(map(str, files)), str(tmp_path / "cache")
    return lambda streaming: readers[streaming](paths, cache_dir=cache)


@WORKERS
@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_a_hugging_face_dataset(load, workers, form):
    columns = ["id", "values"] if form == "numpy" else None
    dataset = load(streaming=False).with_format(form, columns)
    assert_like_torch(lambda: dataset, workers, batch_size=5, shuffle=True)


@WORKERS
def test_a_hugging_face_stream(load, workers):
    def make():
        return load(streaming=True).shuffle(seed=1, buffer_size=4).map(jitter).with_format("torch")

    assert_like_torch(make, workers, batch_size=5)


@WORKERS
@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "shuffled"])
def test_a_hugging_face_stream_resumes(load, workers, shuffled, recwarn):
    def make():
        stream = load(streaming=True)
        if shuffled:
            stream = stream.shuffle(seed=1, buffer_size=4)
        return StatefulDataLoader(stream.map(jitter), 5, num_workers=workers, seed=0)

    loader, whole, states = make(), [], []
    for _ in range(2):
        for batch in loader:
            whole.append(batch)
            torch.save(loader.state_dict(), buffer := io.BytesIO())
            states.append(buffer.getvalue())
    epoch = len(whole) // 2
    first, second = (torch.cat([b["id"] for b in half]) for half in (whole[:epoch], whole[epoch:]))
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(SHARDS * ROWS))
    assert torch.equal(first, second) != shuffled

    for cut in 1, 3, epoch, epoch + 2:
        loader = make()
        loader.load_state_dict(torch.load(io.BytesIO(states[cut - 1]), weights_only=True))
        rest = list(loader)
        while len(rest) < len(whole) - cut:
            rest += list(loader)
        assert_same(rest, whole[cut:])
    # Only a stream whose own state would lose samples is read again from its start.
    assert any("Resuming reads" in str(warning.message) for warning in recwarn) == shuffled


class Packer(torch.utils.data.IterableDataset):
    """Joins a stream's rows into threes, and keeps what is left over for the next epoch."""

    def __init__(self, make, is_lazy):
        self.make, self.stream, self.left = make, None if is_lazy else make(), []

    def __iter__(self):
        self.stream = self.make() if self.stream is None else self.stream
        for row in self.stream:
            self.left.append(row["id"])
            if len(self.left) == 3:
                packed, self.left = self.left, []
                yield torch.tensor(packed)

    def state_dict(self):
        return {"stream": self.stream and self.stream.state_dict(), "left": list(self.left)}

    def load_state_dict(self, state):
        self.stream = self.make() if self.stream is None else self.stream
        self.stream.load_state_dict(state["stream"])
        self.left = state["left"]


@pytest.mark.filterwarnings("ignore:Resuming reads")
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("kind", ["in order", "shuffled", "shuffled, and made in __iter__"])
def test_a_hugging_face_stream_inside_the_users_class_resumes(kind, workers):
    import datasets

    rows = datasets.Dataset.from_dict({"id": list(range(14))})

    def stream():
        plain = rows.to_iterable_dataset()
        return plain if kind == "in order" else plain.shuffle(seed=1, buffer_size=4)

    def make():
        return StatefulDataLoader(Packer(stream, "__iter__" in kind), 3, seed=0, **workers)

    with make() as loader:
        assert [len(torch.cat(list(loader))) for _ in range(3)] == [4, 5, 5]
    check_every_cut(make, epochs=2)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_do_not_share_a_hugging_face_stream_s_epoch(load, method):
    stream = load(streaming=True)
    loader = StatefulDataLoader(
        EpochReporter(stream), None, num_workers=2, multiprocessing_context=method, seed=0
    )
    loader.set_epoch(5)
    epochs = iter(loader)
    assert [next(epochs), next(epochs)] == [5, 5]
    assert stream.epoch == 0
    stream.set_epoch(9)
    assert {next(epochs) for _ in range(12)} == {5}


@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "shuffled"])
def test_a_hugging_face_stream_outlives_its_worker(load, shuffled, tmp_path):
    def run(victims):
        stream = load(streaming=True).shuffle(seed=1, buffer_size=4) if shuffled else load(True)
        killer = Killer(tmp_path, victims)

        def transform(position, row):
            killer(position, [position])
            return row

        return list(StatefulDataLoader(stream, 3, num_workers=1, transform=transform, seed=0))

    with pytest.warns(RuntimeWarning, match="A new worker"):
        disturbed = run({13})
    assert_same(disturbed, run(()))


@WORKERS
@pytest.mark.parametrize("batched", [False, True], ids=["by the loader", "by the dataset"])
def test_a_webdataset(tmp_path, workers, batched):
    import webdataset

    files = [str(tmp_path / f"{shard}.tar") for shard in range(SHARDS)]
    for shard, file in enumerate(files):
        with webdataset.TarWriter(file) as writer:
            for row in rows_of(shard):
                pixels = np.full((4, 4, 3), row["id"], np.uint8)
                writer.write({"__key__": f"{row['id']:03}", "cls": row["id"], "png": pixels})

    def make():
        dataset = webdataset.WebDataset(files, shardshuffle=4, detshuffle=True, seed=1)
        dataset = dataset.shuffle(5, seed=1).decode("torchrgb").rename(id="cls").map(jitter)
        return dataset.batched(5) if batched else dataset

    assert_like_torch(make, workers, batch_size=None if batched else 5)
