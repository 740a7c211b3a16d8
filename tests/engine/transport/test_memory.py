"""Batches cross in a few reused buffers, and one that is kept is the user's for good."""

import gc
import io
import os
import random
import resource
import sys

import psutil
import pytest
import torch
import torch.multiprocessing
from sample_datasets import PATIENCE, Calls, Gate, first, holds, large, nothing_left
from torch.utils.data import default_collate

from headrace import DataLoader
from headrace._engine.transport import memory
from support import run_python, running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")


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


@pytest.mark.parametrize("size", [4, 3_000, 20_000])
def test_an_array_outlives_the_move_of_its_tensor_to_a_queue(size):
    batch = next(iter(DataLoader(Calls(lambda i: torch.full((size,), 7), 1), num_workers=1)))
    array = batch.numpy()
    batch.share_memory_()
    litter = [torch.zeros_like(batch) for _ in range(50)]
    assert (array == 7).all() and len(litter) == 50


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


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_readers_outlive_a_move_of_the_storage(monkeypatch, strategy, dtype):
    """So many are kept that the later batches are copies, which must hold too."""
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    dataset = Calls(lambda i: torch.full((100_000,), i, dtype=dtype), 30)
    arrays = []
    for batch in DataLoader(dataset, num_workers=1):
        arrays.append(batch.numpy())
        batch.share_memory_()
        batch.set_()
        gc.collect(0)
    assert [(array.min(), array.max()) for array in arrays] == [(i, i) for i in range(30)]


def test_a_moved_batch_gives_its_buffer_back():
    before = buffers()
    for batch in DataLoader(Calls(large, 40), num_workers=1):
        batch.share_memory_()
        assert len(buffers() - before) <= 5


def mapped_bytes():
    """The memory behind the buffers that this process and its children have mapped."""
    processes = [psutil.Process(), *psutil.Process().children()]
    maps = [region for process in processes for region in process.memory_maps()]
    return sum(region.pss for region in maps if "memfd:headrace" in region.path)


@pytest.mark.parametrize("outlier", [0, 7, 11])
def test_the_memory_of_an_outlier_goes_back(outlier):
    sizes = [2**25 if index == outlier else 2**18 for index in range(12)]
    dataset = Calls(lambda i: torch.full((sizes[i],), i, dtype=torch.uint8), 12)
    before = mapped_bytes()
    with DataLoader(dataset, num_workers=1, persistent_workers=True) as loader:
        for _ in range(3):
            assert [batch.max().item() for batch in loader] == list(range(12))
        wait_until(lambda: mapped_bytes() - before < 2**23)


def test_batches_of_varying_size_reuse_their_buffers():
    sizes = random.Random(0).choices(range(40_000, 2_000_000), k=100)
    before, seen = buffers(), set()
    for _ in DataLoader(Calls(lambda i: torch.zeros(sizes[i] // 4), 100), num_workers=1):
        seen |= buffers() - before
    assert len(seen) <= 10


def is_in_a_buffer(tensor):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:headrace" in line]
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def test_batches_kept_from_one_epoch_do_not_make_copies_of_the_next():
    with DataLoader(Calls(large, 12), num_workers=1, persistent_workers=True) as loader:
        kept, descriptors = [], []
        for _ in range(4):
            kept += loader
            assert not is_in_a_buffer(kept[-1])
            assert all(is_in_a_buffer(batch) for batch in loader)
            descriptors.append(max(child.num_fds() for child in psutil.Process().children()))
    assert holds(torch.cat(kept), list(range(12)) * 4)
    assert descriptors[-1] <= descriptors[0] + 4


def test_memory_is_shared_in_a_python_built_without_memfd_as_condas_is():
    script = """
        import os
        vars(os).pop("memfd_create", None)
        import headrace, torch
        (batch,) = headrace.DataLoader(torch.ones(1, 2**16), num_workers=1)
        print("memfd:headrace" in open("/proc/self/maps").read())
    """
    assert run_python(script).stdout == "True\n"


def test_a_worker_with_no_descriptor_left_says_so():
    def limit(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))

    with pytest.raises(MemoryError, match="Too many open files"):
        next(iter(DataLoader(Calls(large, 1), num_workers=1, worker_init_fn=limit)))
