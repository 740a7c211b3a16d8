"""`TarShards` reads what WebDataset reads, and never by old offsets."""

import os
import pickle
import tarfile
from itertools import islice

import image_files as files
import numpy as np
import pytest
import torch
import webdataset
from tar_files import number_of, write_shards, write_tar

from headrace import DataLoader, StatefulDataLoader
from headrace.samplers import ShardedSampler
from headrace.shards import TarShards, _index


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_the_samples_are_webdatasets(tmp_path, format):
    long = "folder/" * 15 + "n" * (60 if format == tarfile.USTAR_FORMAT else 300)
    members = [
        ("a.txt", b"one"),
        ("a.SEG.png", b""),
        ("some.folder", tarfile.DIRTYPE),
        ("some.folder/é ü.jpg", bytes(512)),
        ("some.folder/é ü.link", tarfile.SYMTYPE),
        ("README", b"no ending"),
        ("some.folder/é ü.hard", tarfile.LNKTYPE),
        ("some.folder/é ü.cls", b"77"),
        ("__meta__/b.txt", b"skipped"),
        (".hidden", b"skipped"),
        (f"{long}.json", bytes(513)),
        ("../../outside.txt", b"only a name"),
        ("/absolute\udcff.txt", b"no UTF-8"),
        ("a.txt", b"the key again"),
    ]
    path = str(write_tar(tmp_path / "shard.tar", members, format))
    theirs = [*webdataset.WebDataset(path, shardshuffle=False)]
    for sample in theirs:
        sample.pop("__local_path__", None)
    dataset = TarShards(path, index=tmp_path / "index")
    assert list(dataset) == dataset.__getitems__(range(6)) == theirs
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index", "shard.tar"]


def test_lists_globs_and_braces(tmp_path):
    count = write_shards(tmp_path)
    paths = sorted(tmp_path.glob("*.tar"))
    for urls in (
        paths,
        tmp_path / "*.tar",
        f"{tmp_path}/{{00..03}}.tar",
        f"file://{tmp_path}/0?.tar",
    ):
        assert list(TarShards(urls, number_of)) == list(range(count))
    dataset = pickle.loads(pickle.dumps(TarShards(paths, number_of)))
    assert dataset.__getitems__([9, np.int64(2), 9, -1, 3]) == [9, 2, 9, count - 1, 3]
    for urls in tmp_path / "*.tgz", tmp_path / "missing.tar":
        with pytest.raises(FileNotFoundError, match=urls.suffix):
            TarShards(urls)


def test_a_subclass_keeps_its_getitem_and_a_folder_its_brackets(tmp_path):
    class Numbers(TarShards):
        def __getitem__(self, index):
            return number_of(super().__getitem__(index))

    (folder := tmp_path / "set[1]").mkdir()
    count = write_shards(folder)
    (batch,) = DataLoader(Numbers(f"{folder}/{{00..03}}.tar"), count)
    assert batch.tolist() == list(range(count))


def test_a_bad_shard_is_named(tmp_path):
    members = [(f"{number}.bin", bytes([1]) * 2000) for number in range(4)]
    whole = write_tar(tmp_path / "whole.tar", members, tarfile.GNU_FORMAT).read_bytes()
    cases = {f"cut{size}": whole[:size] for size in (600, 2560, 2600, 4 * 2560)}
    cases["damaged"] = whole[:2560] + b"x" + whole[2561:]
    cases["hole"] = whole[:2560] + bytes(2560) + whole[5120:]
    cases["unfinished"] = whole[:3500] + bytes(2**22)
    for name, content in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=f"{name} is truncated or damaged"):
            TarShards([tmp_path / "whole.tar", tmp_path / name])
    (tmp_path / "empty").touch()
    for path in write_tar(tmp_path / "packed", members, mode="w:gz"), tmp_path / "empty":
        with pytest.raises(ValueError, match=f"{path.name} is not a plain tar file.*compressed"):
            TarShards(path)
    with pytest.raises(ValueError, match=r"twice has '0.bin' twice"):
        TarShards(write_tar(tmp_path / "twice", members[:1] * 2))


def test_only_a_changed_shard_is_indexed_again(tmp_path):
    write_shards(tmp_path)
    old = TarShards(tmp_path / "*.tar", index=tmp_path / "index")
    times = os.stat(path := tmp_path / "00.tar")
    write_tar(path, [("new.txt", bytes(700)), ("newer.txt", b"two")])
    os.truncate(path, times.st_size)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(OSError, match=r"00.tar: it is shorter, or holds other files"):
        old[1]
    assert TarShards(tmp_path / "*.tar", index=tmp_path / "index")[1]["txt"] == b"two"
    assert len(list((tmp_path / "index").iterdir())) == 5


def test_ranks_that_start_together_and_an_index_that_was_cut(tmp_path):
    count = write_shards(tmp_path)

    def lengths():
        def load(*_):
            return len(TarShards(tmp_path / "*.tar", index=tmp_path / "index"))

        return list(DataLoader(range(3), None, num_workers=3, transform=load))

    assert lengths() == [count] * 3
    for path in (tmp_path / "index").iterdir():
        os.truncate(path, 30)
    assert lengths() == [count] * 3


def test_indexing_leaves_the_global_generator_alone(tmp_path):
    write_shards(tmp_path)
    before = torch.get_rng_state()
    TarShards(tmp_path / "*.tar")
    assert torch.equal(torch.get_rng_state(), before)


def test_opening_maps_no_index(tmp_path, monkeypatch):
    count = write_shards(tmp_path)
    TarShards(tmp_path / "*.tar")
    monkeypatch.setattr(_index, "build", None)
    monkeypatch.setattr(_index, "_mapped", None)
    assert len(TarShards(tmp_path / "*.tar")) == count


def test_it_resumes_on_other_ranks_and_skips_a_bad_sample(tmp_path):
    count = write_shards(tmp_path, (20, 3, 14))

    def checked(sample):
        return 1 // (number_of(sample) != 7) * number_of(sample)

    def make(ranks, rank):
        dataset = TarShards(tmp_path / "*.tar", checked)
        sampler = ShardedSampler(dataset, ranks, rank, even=False, block=3)
        return StatefulDataLoader(dataset, 2, sampler=sampler, seed=0, on_error="skip")

    seen = [*islice(loader := make(2, 0), 4), *islice(make(2, 1), 4)]
    for rank in range(3):
        (resumed := make(3, rank)).load_state_dict(loader.state_dict())
        seen += resumed
    assert sorted(torch.cat(seen).tolist()) == [number for number in range(count) if number != 7]


@files.dali_must_work
def test_decode_and_cache_apply(tmp_path):
    path = write_tar(
        tmp_path / "photos.tar", [(f"{n}.jpg", j) for n, j in enumerate(files.jpegs(8))]
    )
    recipe = files.recipe()
    dataset = TarShards(path, lambda sample: (recipe(files.open_rgb(sample["jpg"])), 0))
    with DataLoader(dataset, 4, decode=True, cache=True) as loader:
        for _ in range(2):
            files.assert_like(
                files.epoch(loader), files.epoch(torch.utils.data.DataLoader(dataset, 4))
            )
        assert loader.stats().cache_hit_rate == 0.5
