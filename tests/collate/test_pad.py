"""`pad` and `as_list`."""

import math
import pickle
from collections import OrderedDict, UserDict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from headrace.collate import _memory, as_list, default_collate, pad

Pair = namedtuple("Pair", "tokens label")
T = torch.tensor


def same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True, scope="module")
def dirty_memory():
    """As in a worker, the batch's buffer holds an earlier batch's bytes."""

    def allocate(shape, dtype):
        raw = torch.full((math.prod(shape) * dtype.itemsize,), 0x5A, dtype=torch.uint8)
        handed_out.add(raw.data_ptr())
        return raw.view(dtype).view(shape)

    handed_out = set()
    token = _memory.allocator.set(allocate)
    yield handed_out
    _memory.allocator.reset(token)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=5),
    st.sampled_from([(), (1,), (2, 3)]),
    st.sampled_from([torch.clone, torch.Tensor.numpy, torch.Tensor.tolist]),
    st.sampled_from([torch.int64, torch.float64]),
    st.integers(1, 4),
)
def test_matches_pad_sequence(sizes, rest, convert, dtype, multiple):
    rest = rest if any(sizes) else ()
    rows = [torch.arange(n * math.prod(rest), dtype=dtype).view(n, *rest) + n for n in sizes]
    width = math.ceil(max(sizes) / multiple) * multiple
    spacer = torch.zeros(width, *rest, dtype=dtype)
    expected = torch.nn.utils.rnn.pad_sequence([*rows, spacer], True, -1)[:-1]
    collate = pad(
        -1.0 if dtype.is_floating_point else -1, multiple=multiple, lengths=True, mask=True
    )
    mask = torch.arange(width) < T(sizes)[:, None]
    same(collate([convert(row) for row in rows]), (expected, T(sizes), mask))


def test_named_fields_are_written_into_the_batchs_memory(dirty_memory):
    collate = pad({"ids": 0, "labels": -100}, multiple=2, lengths={"ids": "n"}, mask={"ids": "m"})
    samples = [
        {"ids": [1, 2, 3], "labels": T([4]), "box": T([1.0]), "name": "a"},
        {"ids": [5], "labels": T([6, 7]), "box": T([2.0]), "name": "b"},
    ]
    dirty_memory.clear()
    batch = pickle.loads(pickle.dumps(collate))(samples)
    assert {batch[key].data_ptr() for key in ("ids", "labels", "n", "m")} == dirty_memory
    assert batch.pop("name") == ["a", "b"]
    expected = {
        "ids": T([[1, 2, 3, 0], [5, 0, 0, 0]]),
        "labels": T([[4, -100], [6, 7]]),
        "box": T([[1.0], [2.0]]),
        "n": T([3, 1]),
        "m": T([[1, 1, 1, 0], [1, 0, 0, 0]]).bool(),
    }
    same(batch, expected)
    assert len(samples[0]) == 4


@pytest.mark.parametrize("second", [[3], [3, 0]], ids=["ragged", "equal"])
@pytest.mark.parametrize(
    ("wrap", "value"),
    [
        (lambda row: row, 0),
        (lambda row: (row, 7), 0),
        (lambda row: [row, 7], 0),
        (lambda row: (row, 7), {0: 0}),
        (lambda row: Pair(row, 7), {"tokens": 0}),
        (lambda row: Pair(row, 7), 0),
        (lambda row: OrderedDict(a=row), 0),
        (lambda row: UserDict(a=row), {"a": 0}),
        (lambda row: MappingProxyType({"a": row}), 0),
        (lambda row: ({"a": row}, 7), 0),
        (lambda row: ({"a": row}, 7), {0: {"a": 0}}),
    ],
)
def test_the_structure_is_default_collates_whatever_the_lengths(wrap, value, second):
    batch = pad(value)([wrap([1, 2]), wrap(second)])
    expected = default_collate([wrap(T([1, 2])), wrap(T([3, 0]))])
    assert type(batch) is type(expected)
    same(batch, expected)


@pytest.mark.parametrize(
    ("rows", "value", "expected"),
    [
        ([[True], []], 0, T([[True], [False]])),
        ([[1], [], [0.1]], 0, T([[1], [0], [0.1]], dtype=torch.float64)),
        ([[np.float32(1)], []], math.nan, T([[1], [math.nan]])),
        ([[2**62 + 1], []], 2**62 + 3, T([[2**62 + 1], [2**62 + 3]])),
        ([T([1]), T([])], 2**62 + 3, T([[1], [2**62 + 3]])),
        ([T([1]).bfloat16(), T([])], -math.inf, T([[1], [-math.inf]]).bfloat16()),
        ([T([1j]), T([])], 0.1, T([[1j], [0.1]])),
        ([np.array([2, 1], ">i2")[::-1], np.array([3], ">i2")], 9, T([[1, 2], [3, 9]]).short()),
        ([np.ones(1, "u2"), np.ones(0)], 65535, T([[1], [65535]], dtype=torch.uint16)),
        ([T([1, 0, 2])[::2], np.array([3]), [4]], 0.0, T([[1, 2], [3, 0], [4, 0]])),
        ([[], []], 0.0, torch.empty(2, 0, dtype=torch.float64)),
    ],
)
def test_dtypes_and_values_are_kept(rows, value, expected):
    same(pad(value)(rows), expected)


def test_gradients_are_kept():
    row = torch.ones(2, requires_grad=True)
    pad()([torch.ones(3), row]).sum().backward()
    same(row.grad, torch.ones(2))


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({"value": -100}, [np.ones(1, "u1")], "-100 does not fit torch.uint8"),
        ({"value": 0.5}, [[1]], "0.5 does not fit torch.int64"),
        ({"value": math.nan}, [[1]], "nan does not fit"),
        ({"value": 2}, [[True]], "2 does not fit torch.bool"),
        ({"value": -1e9}, [T([1]).half()], "does not fit torch.float16"),
        ({"value": 1e-20}, [T([1]).half()], "does not fit torch.float16"),
        ({"value": 50257}, [T([1]).half()], "does not fit torch.float16"),
        ({}, [[2**63]], "does not fit"),
        ({}, [[2**53 + 1], [0.5]], "does not fit"),
        ({}, [[1], [None]], "no tensor can hold"),
        ({}, [T([1]), T([1.0])], "int64 in one sample and torch.float32"),
        ({}, [torch.ones(1, 2), torch.ones(1, 1)], "only the first axis"),
        ({"axis": -1}, [torch.ones(1, 2), torch.ones(2, 2)], "only axis 1 may vary"),
        ({"axis": 1}, [[1, 2]], r"shape \(2,\), with no axis 1"),
        ({}, [[[1, 2], [3]]], "only the first axis"),
        ({}, [{"a": [1]}, {"a": [1], "b": 1}], r"keys \['a', 'b'\]"),
        ({}, [([1], 1), ([1],)], "tuple of 2, but another is a tuple of 1"),
        ({}, [(1, 2)], "nothing to pad"),
        ({}, [], "no samples"),
        ({"value": {"typo": 0}}, [{"a": [1]}], r"'typo', but sample has \['a'\]"),
        ({"value": {"a": 0}}, [T([1])], "give one number"),
        ({"value": {"a": 0}}, [{"a": T(1)}], r"sample\['a'\]: it is a scalar"),
        ({"value": {"a": 0}}, [{"a": "text"}], "it is a str"),
        ({"value": {0: 0, "tokens": 1}}, [Pair([1], 1)], "twice"),
        ({"value": {0: 0}}, [([1], [1]), ([1], [])], r"sample\[1\] is not padded"),
        ({"mask": {"a": "b"}}, [{"a": [1], "b": 1}], "already have the key 'b'"),
        ({"mask": {"b": "m"}}, [{"a": [1], "b": 1}], r"padded fields are \['a'\]"),
        ({"mask": {0: "m"}}, [([1], 1)], "pass True"),
    ],
)
def test_bad_samples(options, samples, message):
    collate = pad(**options)
    with pytest.raises(ValueError, match=message):
        collate(samples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "0"}, "value must"),
        ({"value": {}}, "value must"),
        ({"value": [[1], [2]]}, r"collate_fn=pad\(\)"),
        ({"multiple": 0}, "multiple"),
        ({"axis": 1.5}, "axis .* not 1.5"),
        ({"side": "start"}, "side .* not 'start'"),
        ({"mask": "attention_mask"}, "{'input_ids': 'attention_mask'}"),
        ({"value": {"a": 0}, "lengths": {"b": "n"}}, "lengths names 'b'"),
        ({"lengths": {"a": "n"}, "mask": {"a": "n"}}, "'n' twice"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        pad(**options)


def test_as_list_returns_the_same_objects():
    samples = (object(), object())
    assert as_list(samples) == list(samples)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=4).filter(any),
    st.sampled_from([((), ()), ((), (2,)), ((2,), ()), ((1,), (3,)), ((2, 3), ())]),
    st.sampled_from([torch.clone, torch.Tensor.numpy, torch.Tensor.tolist]),
    st.sampled_from([torch.int64, torch.float64]),
    st.sampled_from(["left", "right"]),
    st.booleans(),
)
def test_any_axis_and_side_match_torchs_pad(sizes, around, convert, dtype, side, from_the_end):
    before, after = around
    if convert is torch.Tensor.tolist and before and after:
        sizes = [size or 1 for size in sizes]  # lists cannot say what lies behind an empty axis
    shapes = [(*before, size, *after) for size in sizes]
    rows = [torch.arange(math.prod(shape), dtype=dtype).view(shape) for shape in shapes]
    width = max(sizes) + max(sizes) % 2
    gaps = [(width - size, 0) if side == "left" else (0, width - size) for size in sizes]
    expected = torch.stack(
        [
            F.pad(row, (0, 0) * len(after) + gap, value=-1)
            for row, gap in zip(rows, gaps, strict=True)
        ]
    )
    mask = torch.stack([F.pad(torch.ones(n), gap) for n, gap in zip(sizes, gaps, strict=True)])
    axis = -1 - len(after) if from_the_end else len(before)
    collate = pad(-1, axis=axis, side=side, multiple=2, lengths=True, mask=True)
    same(collate([convert(row) for row in rows]), (expected, T(sizes), mask.bool()))


def test_gradients_are_kept_on_any_axis_and_side():
    row = torch.ones(2, 1, requires_grad=True)
    batch = pad(axis=-1, side="left")([torch.ones(2, 3), row])
    (batch * torch.arange(3)).sum().backward()
    same(row.grad, torch.full((2, 1), 2.0))
