"""`pin_memory` and `device`."""

import dataclasses
from collections import UserList, deque
from collections.abc import Mapping

import pytest
import torch
from sample_datasets import Calls, Pair, first, holds, large, nothing_left, values
from torch.nn.utils.rnn import pack_sequence

from headrace import DataLoader, _config
from headrace._engine import engines
from support import needs_cuda

no_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")


@dataclasses.dataclass(frozen=True)
class Record:
    tensor: torch.Tensor


class Frozen(Mapping):
    def __init__(self, *, tensor):
        self.tensor = tensor

    def __getitem__(self, key):
        return {"tensor": self.tensor}[key]

    def __iter__(self):
        return iter(["tensor"])

    def __len__(self):
        return 1


class Pinnable:
    """No container, since releases of torch differ on a container that has this method."""

    def __init__(self, samples):
        self.samples = samples

    def pin_memory(self):
        return f"pinned {self.samples[0]}"


@no_gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_without_a_gpu_pinning_warns_and_is_off(workers):
    with pytest.warns(UserWarning, match="'pin_memory' argument is set as true but no accelerator"):
        (batch,) = DataLoader([0], pin_memory=True, num_workers=workers, collate_fn=Pinnable)
    assert batch.samples == [0]


@no_gpu
@pytest.mark.parametrize("device", ["cuda", "cuda:1", 0])
def test_without_a_gpu_cuda_is_refused(device):
    with pytest.raises(RuntimeError, match="needs a CUDA GPU, and torch finds none"):
        DataLoader([0], device=device)


@no_gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_a_pin_memory_method_is_called_where_there_is_an_accelerator(monkeypatch, workers):
    for module in (engines, _config):
        monkeypatch.setattr(module, "accelerator_type", lambda: "cuda")
    monkeypatch.setattr(torch, "get_device_module", lambda: torch.cpu)
    loader = DataLoader(
        range(5), pin_memory=True, num_workers=workers, collate_fn=lambda s: {"a": Pinnable(s)}
    )
    with nothing_left():
        assert list(loader) == [{"a": f"pinned {n}"} for n in range(5)]


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("workers", [0, 1])
def test_every_tensor_of_a_nested_batch_is_moved(device, workers):
    one = torch.ones(2)
    sample = {
        "named": Pair(one, "text"),
        "sequences": [(one,), deque([one]), UserList([one])],
        "record": Record(one),
        "frozen": Frozen(tensor=one),
        "packed": pack_sequence([one]),
    }
    (batch,) = DataLoader([sample], device=device, num_workers=workers, collate_fn=first)
    moved = [batch["named"].left, batch["record"].tensor, batch["frozen"]["tensor"]]
    moved += [batch["packed"].data, *(sequence[0] for sequence in batch["sequences"])]
    assert [tensor.device.type for tensor in moved] == [device] * 7
    assert list(map(type, batch["sequences"])) == [tuple, deque, UserList]
    assert batch["named"].right == "text" and batch["packed"].batch_sizes.is_cpu
    assert sample["record"].tensor is one and all(each[0] is one for each in sample["sequences"])


def test_the_cpu_is_a_device_too():
    assert values(DataLoader(range(2), device="cpu")) == [[0], [1]]


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches(workers):
    dataset = Calls(lambda i: {"image": large(i), "rest": (i, "text")}, 12)
    for index, batch in enumerate(list(DataLoader(dataset, pin_memory=True, num_workers=workers))):
        assert batch["image"].is_pinned() and batch["rest"][0].is_pinned()
        assert holds(batch["image"], [index])


@needs_cuda
def test_a_pin_memory_method_is_called():
    loader = DataLoader([7], pin_memory=True, num_workers=1, collate_fn=Pinnable)
    assert list(loader) == ["pinned 7"]


@needs_cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_a_lagging_consumer_stream_reads_every_batch_intact(gpu, workers):
    side = 8 if gpu else 4096  # a simulated stream lags without any work
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = torch.ones(side, side, device="cuda")
        for batch in DataLoader(Calls(large, 64), device="cuda", num_workers=workers):
            weights @ weights  # the read below waits behind this, while the batch is dropped
            sums.append(batch.mean())
    torch.cuda.synchronize()
    assert torch.stack(sums).tolist() == list(range(64))
