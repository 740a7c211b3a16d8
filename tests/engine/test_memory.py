"""Batches cross in a few reused buffers, and one that is kept is the user's for good."""

import io
import os
import resource

import pytest
import torch
import torch.multiprocessing
from sample_datasets import PATIENCE, Calls, Gate, first, holds, large, nothing_left
from torch.utils.data import default_collate

from headrace import DataLoader
from headrace._transport import memory
from support import running

pytestmark = pytest.mark.skipif(not memory.CAN_SHARE, reason="needs memfd")


class Tagged(torch.Tensor):
    pass


def buffers():
    return {name for name in running() if name.startswith("buffer")}


def test_a_few_buffers_carry_every_epoch():
    before, seen = buffers(), set()
    with DataLoader(Calls(large, 40), num_workers=1, persistent_workers=True) as loader:
        for _ in range(2):
            for index, batch in enumerate(loader):
                assert holds(batch, [index])
                if index % 4 == 0:
                    seen |= buffers() - before
    assert 1 <= len(seen) <= 5


@pytest.mark.parametrize(
    "keep",
    [lambda batch: batch, lambda batch: batch[0, 5:9], torch.Tensor.numpy, torch.Tensor.detach],
    ids=["batch", "view", "array", "detached"],
)
def test_what_is_kept_is_never_overwritten(keep):
    with nothing_left():
        loader = DataLoader(Calls(large, 60), num_workers=2)
        kept = {index: keep(batch) for index, batch in enumerate(loader) if index % 3 == 0}
        assert all((value == index).all() for index, value in kept.items())
        del kept


def test_batches_that_grow_and_shrink():
    sampler = [list(range(size)) for size in (1, 30, 2, 70, 1, 1, 70, 3)]
    dataset = Calls(lambda i: (large(i), large(-i)), 70)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=1)
    for indices, (left, right) in zip(sampler, loader, strict=True):
        assert holds(left, indices) and holds(-right, indices)


@pytest.mark.parametrize(("image", "label"), [(16_384, 3_000), (500_000, 9_000)])
def test_a_kept_label_holds_no_buffer(image, label):
    with nothing_left():
        dataset = Calls(lambda i: (torch.zeros(image), torch.full((label,), i)), 6)
        labels = [label for _, label in DataLoader(dataset, num_workers=1)]
    assert [label.unique().item() for label in labels] == list(range(6))
    assert labels[0].resize_(10_000).shape == (10_000,)


def test_a_tensor_has_only_its_own_bytes():
    dataset = Calls(lambda i: (large(i), large(i)), 2)
    batch, _ = next(iter(DataLoader(dataset, batch_size=2, num_workers=1)))
    torch.save(batch, file := io.BytesIO())
    assert batch.nbytes == batch.untyped_storage().nbytes() > file.tell() - 4096
    assert not batch.is_shared()
    assert batch.add_(1).sum() == 3 * 16_384


def test_5000_kept_batches_under_a_limit_of_200_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    dataset = Calls(lambda i: torch.full((memory.SMALL_BYTES // 4,), float(i)), 5_000)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        kept = list(DataLoader(dataset, batch_size=None, num_workers=2, prefetch_factor=8))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [(batch[0].item(), batch[-1].item()) for batch in kept] == [(i, i) for i in range(5_000)]


def test_nothing_is_put_in_dev_shm():
    def shm_in_use(samples):
        batch = default_collate(samples)
        with open("/proc/self/maps") as maps:
            return batch, {line.split()[5] for line in maps if "/dev/shm/torch" in line}

    _, before = shm_in_use([0])
    loader = DataLoader(Calls(large, 4), batch_size=2, num_workers=1, collate_fn=shm_in_use)
    for _batch, in_worker in loader:
        assert in_worker | shm_in_use([0])[1] <= before


def test_a_batch_survives_in_a_forked_child():
    gate = Gate()
    batches = iter(DataLoader(Calls(large, 30), num_workers=1))
    next(batches)
    batch = next(batches)
    if not (child := os.fork()):
        try:
            gate.wait()
            os._exit(0 if (batch.numpy() == 1).all() else 1)
        finally:
            os._exit(2)
    del batch
    try:
        assert sum(1 for _ in batches) == 28
    finally:
        gate.open()
    assert os.waitpid(child, 0)[1] == 0


def test_a_batch_survives_a_multiprocessing_queue():
    context = torch.multiprocessing.get_context("fork")
    there, back, gate = context.SimpleQueue(), context.Queue(), Gate()

    def check():
        batch = there.get()
        gate.wait()
        back.put(bool((batch.numpy() == 1).all()))

    reader = context.Process(target=check)
    reader.start()
    batches = iter(DataLoader(Calls(large, 30), num_workers=1))
    next(batches)
    there.put(next(batches))
    assert sum(1 for _ in batches) == 28
    gate.open()
    assert back.get(timeout=PATIENCE)
    reader.join()


def test_a_collate_fn_may_keep_its_result():
    made = []

    def collate(samples):
        made.append(default_collate(samples))
        return made[-1], made[0], all(holds(batch, [n]) for n, batch in enumerate(made))

    loader = DataLoader(Calls(large, 20), num_workers=1, collate_fn=collate)
    for index, (latest, earliest, intact) in enumerate(loader):
        assert intact and holds(latest, [index]) and holds(earliest, [0])


def test_a_dataset_may_fill_one_tensor_again_and_again():
    scratch = large(0)
    loader = DataLoader(Calls(scratch.fill_, 9), batch_size=None, num_workers=1)
    assert holds(torch.stack(list(loader)), range(9))


@pytest.mark.parametrize(
    "cut",
    [
        lambda table, i: table[i * 100 + 1],
        lambda table, i: table[:, i],
        lambda table, i: table[i, 3:3],
        lambda table, i: table.view(torch.uint8)[i, 3:10],
        lambda table, i: table[i].as_subclass(Tagged),
    ],
    ids=["row", "column", "empty", "unaligned", "subclass"],
)
def test_part_of_a_huge_storage_is_sent_alone(cut):
    table = torch.arange(2**20, dtype=torch.int32).view(1024, 1024)
    dataset = Calls(lambda i: cut(table, i), 4)
    (batch,) = DataLoader(dataset, batch_size=4, num_workers=1, collate_fn=list)
    for index, part in enumerate(batch):
        assert type(part) is type(dataset[index]) and torch.equal(part, dataset[index])
        assert part.untyped_storage().nbytes() < table.nbytes // 100


def test_overlapping_parts_of_a_huge_storage_still_alias():
    tokens = torch.arange(2**20)
    dataset = Calls(lambda _: (tokens[501:601], tokens[502:602]), 1)
    ((inputs, targets),) = DataLoader(dataset, num_workers=1, collate_fn=first)
    inputs[1] = -1
    assert targets[:2].tolist() == [-1, 503]


@pytest.mark.parametrize("shares", [True, False])
def test_messages_larger_than_a_socket_buffer_in_both_directions(monkeypatch, shares):
    monkeypatch.setattr(memory, "CAN_SHARE", shares)
    sampler = [[bytes([n]) * 2**20, "tail"] for n in range(6)]
    loader = DataLoader(Calls(lambda key: key, 0), batch_sampler=sampler, num_workers=2)
    with nothing_left():
        assert list(loader) == sampler
        next(iter(loader))  # abandoned with indices still unsent
