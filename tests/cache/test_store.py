"""Entries, their checksums, and the room that they take."""

import os
import random
from pathlib import Path

import pytest

from headrace._cache import store as stores
from headrace._cache.folder import Cache
from headrace._cache.store import key_of

DATA = random.Random(0).randbytes(100_000)


def opened(path, limit=None):
    (cache := Cache(path, limit)).open()
    return cache.store


def entries(folder):
    return list(Path(folder).glob("*/?/*"))


def test_any_part_is_read_back(tmp_path):
    (store := opened(tmp_path)).write(key := key_of(1), DATA, pytest.fail)
    assert store.read(key).tobytes() == DATA
    for start, length in (0, 1), (32767, 2), (32768, 32768), (99_999, 1), (5, 99_995):
        assert store.read(key, start, length).tobytes() == DATA[start : start + length]
    assert store.read(key, 99_999, 2) is store.read(key_of(2)) is None


def test_damage_anywhere_is_a_miss(tmp_path):
    (store := opened(tmp_path)).write(key := key_of(1), DATA, pytest.fail)
    (path,) = entries(tmp_path)
    whole, draw = path.read_bytes(), random.Random(0)
    for place in [0, len(whole) - 1, *draw.sample(range(len(whole)), 50)]:
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in flipped, whole[:place], whole + bytes(place + 1):
            path.write_bytes(damaged)
            assert store.read(key) is None
    store.write(key_of(2), DATA[::-1], pytest.fail)
    (other,) = set(entries(tmp_path)) - {path}
    other.replace(path)
    assert store.read(key) is None


def test_the_limit_counts_what_tiny_entries_take_of_the_disk(tmp_path):
    store = opened(tmp_path, 100_000)
    for number in range(100):
        store.write(key_of(number), b"tiny", pytest.fail)
    assert 80_000 < sum(path.stat().st_blocks * 512 for path in entries(tmp_path)) <= store.held()
    assert store.held() <= 100_000


@pytest.mark.parametrize(("inodes", "expected"), [(1000, 9), (10, 8)])
def test_caches_leave_half_of_a_disk_between_them(tmp_path, monkeypatch, inodes, expected):
    def statvfs(path):
        paths = list(tmp_path.glob("*/*/?/*"))
        free, left = 500 - 25 * len(paths), inodes - 1 - len(paths)
        return os.statvfs_result((4096, 4096, 500, free, free, inodes, left, left, 0, 255))

    monkeypatch.setattr(os, "statvfs", statvfs)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    for name in "first", "second", "third":  # Each is opened when the last has been filled.
        store = opened(tmp_path / name)
        for number in range(30):
            store.write(key_of(number), DATA, pytest.fail)
    assert expected <= len(list(tmp_path.glob("*/*/?/*"))) <= expected + 1


def test_opening_lists_no_entries_unless_some_were_deleted(tmp_path, monkeypatch):
    store = opened(tmp_path)
    for number in range(4):
        store.write(key_of(number), DATA, pytest.fail)
    held = store.held()
    with monkeypatch.context() as patches:
        patches.setattr(stores, "_ENTRY", None)
        assert opened(tmp_path).held() == held
    (tmp_path / stores.FORMAT / "ledger").write_bytes(b"sixteen bad byte")
    assert opened(tmp_path).held() == held
