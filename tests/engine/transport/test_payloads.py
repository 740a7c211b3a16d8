"""Whatever torch's workers can deliver arrives alike."""

import dataclasses
import types
from collections import OrderedDict, UserDict, deque
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from sample_datasets import Calls, Pair, first
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

import headrace
from headrace._core import torch_private
from headrace._engine.transport import memory
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|deprecated|invariant)")

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.fixture(params=["shared memory", "no memfd"])
def transport(request, monkeypatch):
    if request.param == "no memfd":
        monkeypatch.setattr(memory, "CAN_SHARE", False)


def both(dataset, **options):
    return [list(kind(dataset, **options)) for kind in (headrace.DataLoader, data.DataLoader)]


def delivered(make):
    dataset = Calls(lambda _: make(), 1)
    (batch,) = headrace.DataLoader(dataset, num_workers=1, collate_fn=first)
    return batch


class Tagged(torch.Tensor):
    pass


class Restored(torch.Tensor):
    def __getstate__(self):
        return "saved"

    def __setstate__(self, state):
        self.note = state


class Shelf(list):
    pass


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize("workers", [0, 1])
def test_default_collation(transport, workers):
    def sample(i):
        tensors = {
            f"{name} {size}": (torch.arange(size) % 5 + i).to(getattr(torch, name))
            for name in DTYPES.split()
            for size in (3, 20_000)
        }
        return {
            **tensors,
            "empty": torch.empty(0, 3),
            "subclass": torch.ones(9_000).as_subclass(Tagged),
            "scalar": torch.tensor(i),
            "strided": torch.arange(24.0).view(4, 6).t()[::2] + i,
            "array": np.full((2, 3), i, np.int16),
            "numbers": (i, i / 3, i > 0, np.float16(i), np.uint8(i)),
            "text": [str(i), bytes([i])],
            "named": Pair(i, Pair("x", torch.ones(2))),
            "mappings": [OrderedDict(b=i, a=i), UserDict(a=i)],
            "sequence": Shelf([i, i]),
        }

    assert_same(*both(Calls(sample, 3), batch_size=2, num_workers=workers))


def test_samples_without_batching(transport):
    def sample(i):
        return np.arange(3) + i, np.array(["a", "b"]), np.int32(i), Pair(i, (1, 2)), None, {i}

    assert_same(*both(Calls(sample, 2), batch_size=None, num_workers=1))


@pytest.mark.parametrize("size", [4, 200])
def test_views_keep_their_strides_offsets_and_aliasing(transport, size):
    def views():
        base = torch.arange(size * size, dtype=torch.float32).view(size, size)
        last = torch.ones(2, 3, size, 4).contiguous(memory_format=torch.channels_last)
        return [base, base.t(), base[1:, ::2], base[0].expand(3, size), base[2:2], last, base]

    batch = delivered(views)
    assert_same(batch, views())
    for ours, made in zip(batch, views(), strict=True):
        assert (ours.stride(), ours.storage_offset()) == (made.stride(), made.storage_offset())
    batch[0][1, 0] = -1
    assert batch[1][0, 1] == batch[2][0, 0] == -1
    assert batch[0] is batch[-1]


def test_unusual_tensors(transport):
    def tensors():
        eye = torch.eye(200)
        return {
            "coo": eye.to_sparse(),
            "csr": eye.to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(eye, 0.5, 1, torch.quint8),
            "conjugate": torch.tensor([1 + 2j]).conj(),
            "negated": torch.tensor([1 + 2j]).conj().imag,
            "leaf": torch.ones(2, requires_grad=True),
            "parameter": torch.nn.Parameter(eye),
            "meta": torch.empty(2, 3, device="meta"),
            "packed": pack_sequence([torch.ones(3), torch.zeros(2)]),
            "array": np.arange(50_000).reshape(100, 500).T,
        }

    batch = delivered(tensors)
    assert_same(batch, tensors())
    assert batch["leaf"].requires_grad and batch["parameter"].requires_grad
    assert batch["array"].flags.writeable


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    parts = [torch.ones(2, 3), torch.zeros(1, 3)]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    batch = delivered(lambda: nested)
    assert batch.layout is layout
    assert_same(list(batch.unbind()), parts)


def test_tensor_subclasses_keep_their_type_and_state(transport):
    def make():
        tagged = torch.arange(6).as_subclass(Tagged)
        tagged.tag = {"size": torch.ones(1)}
        return tagged, torch.ones(2).as_subclass(Restored)

    tagged, restored = delivered(make)
    assert (type(tagged), type(restored)) == (Tagged, Restored)
    assert tagged.tolist() == list(range(6))
    assert_same(tagged.tag, {"size": torch.ones(1)})
    assert restored.note == "saved"


def test_user_classes_from_a_collate_fn(transport):
    def collate(samples):
        return Box(types.SimpleNamespace(rows=deque([data.default_collate(samples)])))

    dataset = Calls(lambda i: torch.full((9_000,), i), 4)
    ours, theirs = both(dataset, batch_size=2, num_workers=1, collate_fn=collate)
    assert [type(batch) for batch in ours] == [Box, Box]
    assert_same(*([batch.content.rows[0] for batch in each] for each in (ours, theirs)))


def test_multiprocessing_reducers_apply(monkeypatch):
    monkeypatch.setattr(ForkingPickler, "_extra_reducers", dict(ForkingPickler._extra_reducers))
    ForkingPickler.register(Box, lambda box: (str, (box.content,)))
    ForkingPickler.register(Tagged, lambda tensor: (list, (tensor.tolist(),)))
    assert delivered(lambda: [Box(5), torch.ones(1).as_subclass(Tagged)]) == ["5", [1.0]]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_extended_collate_map(monkeypatch, workers):
    monkeypatch.setitem(torch_private.collate_rules, Box, lambda batch, **_: len(batch))
    monkeypatch.setitem(
        torch_private.collate_rules, torch.Tensor, lambda batch, **_: torch.cat(batch)
    )
    ours, theirs = both([(Box(0), torch.ones(2))] * 2, batch_size=2, num_workers=workers)
    assert_same(ours, theirs)
    assert_same(ours, [[2, torch.ones(4)]])


@pytest.mark.parametrize("workers", [0, 1])
def test_mixed_dtypes_are_stacked_as_torch_stacks_them(workers):
    samples = [torch.ones(2), torch.ones(2, dtype=torch.float64)]
    assert_same(*both(samples, batch_size=2, num_workers=workers))


@pytest.mark.parametrize(
    ("samples", "error", "words"),
    [
        ([torch.ones(1), torch.ones(2)], RuntimeError, "equal size"),
        ([torch.eye(2).to_sparse()] * 2, RuntimeError, "not currently supported"),
        ([torch.ones(1, requires_grad=True)] * 2, RuntimeError, "requires grad"),
        ([np.array(["a"])] * 2, TypeError, "default_collate"),
        ([None, None], TypeError, "default_collate"),
        ([[1], [1, 2]], RuntimeError, "equal size"),
    ],
)
def test_what_torch_cannot_collate_raises_alike(samples, error, words):
    with pytest.raises(error, match=words):
        list(headrace.DataLoader(samples, batch_size=2, num_workers=1))
