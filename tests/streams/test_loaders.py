"""Hugging Face and WebDataset streams over local files, in workers and on several ranks."""

import json
import threading
from itertools import chain, islice

import image_files
import pytest
import torch
from document_streams import Stateful, document, documents, parse, plain, through_torch, tokens

from headrace import DataLoader, StatefulDataLoader, collate
from headrace.streams import mix, pack, shuffle, split

SHARDS, ROWS = 4, 9
EACH = SHARDS * ROWS  # documents in a source

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")


def rows_of(shard, first=0):
    return [{"input_ids": row} for row in documents(first + shard * ROWS, ROWS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import webdataset

    folder = tmp_path_factory.mktemp("corpus")
    for shard in range(SHARDS):
        (folder / f"{shard}.jsonl").write_text("\n".join(map(json.dumps, rows_of(shard))))
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for number, row in enumerate(rows_of(shard, first=EACH)):
                writer.write({"__key__": f"{shard}-{number}", "json": row})
    return folder


def hugging_face(folder):
    import datasets

    files = sorted(map(str, folder.glob("*.jsonl")))
    return datasets.IterableDataset.from_json(files, cache_dir=str(folder / "cache"))


def corpus(folder, rank=0, world=1):
    import webdataset
    from datasets.distributed import split_dataset_by_node

    tars = sorted(map(str, folder.glob("*.tar")))
    web = webdataset.WebDataset(tars, shardshuffle=4, seed=1, nodesplitter=webdataset.split_by_node)
    sources = [
        split_dataset_by_node(hugging_face(folder), rank, world),
        web.map(parse),
        split(documents(2 * EACH, EACH), world, rank),
    ]
    return pack(mix([shuffle(source, 5) for source in sources], [3, 2, 1]), 16)


def two_epochs(loader, first=0):
    for epoch in range(first, 2):
        loader.set_epoch(epoch)
        yield from loader


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (2, 0), (2, 2)])
@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, DataLoader])
def test_ranks_and_workers_get_each_token_once_an_epoch(folder, kind, world, workers, monkeypatch):
    streams, orders = [corpus(folder, rank, world) for rank in range(world)], []
    monkeypatch.setenv("WORLD_SIZE", str(world))
    for epoch in range(2):
        orders.append([])
        for rank, stream in enumerate(streams):
            monkeypatch.setenv("RANK", str(rank))  # where WebDataset looks for it
            stream.set_epoch(epoch)
            orders[-1] += tokens(kind(stream, 2, num_workers=workers, collate_fn=collate.pack()))
        assert sorted(orders[-1]) == list(chain(*documents(0, 3 * EACH)))
    assert orders[0] != orders[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["no workers", "workers", "persistent"],
)
def test_a_stateful_loader_resumes_in_either_epoch(folder, options):
    def make():
        return StatefulDataLoader(corpus(folder), 3, collate_fn=collate.pack(), seed=0, **options)

    loader, whole, states = make(), [], []
    for batch in two_epochs(loader):
        whole.append(plain(batch))
        states.append(through_torch(loader.state_dict()))
    half = len(whole) // 2
    for cut in (1, half, half + 5) if options else range(1, len(whole), 2):
        loader = make()
        loader.load_state_dict(state := states[cut - 1])
        assert [plain(batch) for batch in two_epochs(loader, state["epoch"])] == whole[cut:]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_torchdatas_loader_resumes_a_stream(folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    first, second = (StatefulDataLoader(corpus(folder), None, num_workers=2) for _ in range(2))
    sequences = iter(first)
    list(islice(sequences, 11))
    second.load_state_dict(first.state_dict())
    assert tokens(second) == tokens(sequences)


def is_even(row):
    return len(row["input_ids"]) % 2 == 0


def is_odd(row):
    return not is_even(row)


def concatenated(base):
    import datasets

    return datasets.concatenate_datasets([base, base.filter(is_odd)])


def doubled(rows):
    return {"input_ids": [row * 2 for row in rows["input_ids"]]}


@pytest.mark.parametrize(
    "sources_of",
    [
        lambda base: [base.with_format("numpy")],
        lambda base: [base.map(doubled, batched=True, batch_size=4)],
        lambda base: [base.shuffle(seed=1, buffer_size=6)],
        lambda base: [base.filter(is_even), base.filter(is_odd)],
        lambda base: [base, base],
        lambda base: [concatenated(base), base.skip(7), base.take(11)],
    ],
    ids=[
        "numpy",
        "batched map",
        "its own shuffle",
        "two filters of one stream",
        "twice",
        "joined, cut",
    ],
)
def test_hugging_face_streams_resume_after_every_sequence(folder, sources_of):
    sources = sources_of(hugging_face(folder))
    expected = sorted(token for source in sources for row in source for token in row["input_ids"])
    stream = pack(mix([shuffle(source, 5) for source in sources], [1] * len(sources)), 32)
    whole, states = [], []
    for sequence in stream:
        whole.append(sequence)
        states.append(through_torch(stream.state_dict()))
    assert sorted(tokens(whole)) == expected
    for cut, state in enumerate(states, 1):
        stream.load_state_dict(state)
        assert tokens(stream) == tokens(whole[cut:])
    assert tokens(stream) == tokens(whole)


@pytest.mark.filterwarnings("error")
def test_a_hugging_face_stream_is_not_read_again_from_its_start(folder):
    class Tokenizer:
        """Like a Lightning module with a method that tokenizes, it must not be copied."""

        def __init__(self):
            self.lock, self.seen = threading.Lock(), []

        def tokenize(self, row):
            self.seen.append(row)
            return row

    tokenizer = Tokenizer()
    seen, stream = tokenizer.seen, shuffle(hugging_face(folder).map(tokenizer.tokenize), 5)
    list(islice(stream, 27))
    stream.load_state_dict(stream.state_dict())
    seen.clear()
    next(iter(stream))
    assert [row["input_ids"] for row in seen] == list(map(document, range(25, 30)))


def test_a_stream_reaches_a_spawned_worker_with_its_loaded_place(folder):
    stream = corpus(folder)
    rest = tokens(stream)[5 * 16 :]
    list(islice(stream, 5))
    stream.load_state_dict(stream.state_dict())
    assert tokens(DataLoader(stream, None, num_workers=1, multiprocessing_context="spawn")) == rest


def test_a_place_is_not_read_by_another_number_of_workers():
    stream = shuffle(Stateful(range(20)), 4)
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(ValueError, match="saved in worker 0 of 1, but is read in worker 0 of 2"):
        list(DataLoader(stream, num_workers=2))


def test_a_webdataset_that_is_made_for_each_epoch_has_a_new_order_and_resumes(folder):
    import webdataset

    class Epochs(torch.utils.data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            tars = sorted(map(str, folder.glob("*.tar")))
            dataset = webdataset.WebDataset(tars, shardshuffle=4, seed=self.epoch)
            return (sample["__key__"] for sample in dataset.shuffle(5, seed=self.epoch))

    def make():
        return StatefulDataLoader(Epochs(), 3, num_workers=2, seed=0)

    first, second = list(loader := make()), [*islice(batches := iter(loader), 5)]
    (resumed := make()).load_state_dict(loader.state_dict())
    assert list(resumed) == (rest := list(batches))
    assert first != second + rest and sorted(chain(*first)) == sorted(chain(*second, *rest))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "kind", ["table", "stream", "formatted", "shuffled stream", "shuffled table"]
)
def test_on_error_covers_a_sample_that_cannot_be_decoded(tmp_path, kind, workers):
    import datasets

    jpegs = image_files.jpegs(12)
    jpegs[5] = jpegs[5][:700]
    table = datasets.Dataset.from_dict(
        {"image": [{"bytes": each} for each in jpegs], "number": range(12)}
    )
    table = table.cast_column("image", datasets.Image())
    stream = table.to_iterable_dataset(2)
    dataset = {
        "table": mix([table], [1]),
        "stream": stream,
        "formatted": stream.with_format("torch"),
        "shuffled stream": shuffle(stream, 4),
        "shuffled table": shuffle(table, 4),
    }[kind]

    def numbers(on_error):
        options = {"num_workers": workers, "collate_fn": list, "on_error": on_error}
        return [int(row["number"]) for rows in DataLoader(dataset, 2, **options) for row in rows]

    assert sorted(numbers("skip")) == [number for number in range(12) if number != 5]
    with pytest.raises(OSError, match="truncated"):
        numbers("raise")
