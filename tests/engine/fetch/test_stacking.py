"""NumPy samples are collated as `default_collate` would in the same place, errors included."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils import data

import headrace
from headrace._core import torch_private
from support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = "? u1 i1 i2 u2 i4 u4 i8 u8 q f2 f4 f8 g c8 c16 >i4 M8[s] U2 O".split()  # noqa: SIM905
# Workers of older versions of torch say this of arrays whose shapes differ.
OBSCURE = "Trying to resize storage that is not resizable"
LAYOUTS = {
    "plain": lambda array: array,
    "fortran": lambda array: array.copy("F"),
    "spread": lambda array: np.stack([array, array], -1)[..., 0],
    "reversed": np.flip,
    "new axis": lambda array: array[None],
    "channels last": lambda array: np.moveaxis(array[..., None, None], -2, 0),
    "read-only": lambda array: np.broadcast_to(array, array.shape),
    "masked": np.ma.array,
    "memmap": lambda array: array.view(np.memmap),
    "list": np.ndarray.tolist,
    "scalar": lambda array: np.append(array, np.zeros(1, array.dtype))[0],
}


def random_form(rng):
    shape = tuple(rng.choice([0, *[1, 2, 3] * 6], rng.integers(5)))
    return [rng.choice(DTYPES), shape, rng.choice([*LAYOUTS, *["plain", "scalar"] * 4])]


def random_batch(rng):
    """Arrays of random bits, so NaNs too. In some batches one sample differs in one respect."""
    form = random_form(rng)
    forms = [[*form] for _ in range(rng.integers(1, 5))]
    if rng.random() < 0.3:
        respect = rng.integers(3)
        forms[rng.integers(len(forms))][respect] = random_form(rng)[respect]
    return [LAYOUTS[layout](random_array(rng, np.dtype(t), shape)) for t, shape, layout in forms]


def random_array(rng, dtype, shape):
    if dtype.kind not in "iufc":
        return np.array(rng.integers(0, 2, shape)).astype(dtype)
    bits = rng.choice(np.uint8([0, 1, 127, 128, 255, 255]), np.zeros(shape, dtype).nbytes)
    return bits.view(dtype).reshape(shape)


def outcome(batches):
    try:
        batch = next(batches)
    except Exception as error:
        lines = [line for line in str(error).splitlines() if not line.startswith("While")]
        return type(error), lines[-1]
    if not isinstance(batch, torch.Tensor):
        return repr(batch)
    bits = bytes(batch.flatten().clone().untyped_storage())
    return batch.dtype, batch.shape, batch.stride() if batch.numel() else None, bits


@pytest.mark.parametrize("workers", [0, 1])
def test_any_arrays_and_scalars(workers):
    rng = np.random.default_rng(workers)
    cases = [random_batch(rng) for _ in range(1500)]
    samples = [sample for case in cases for sample in case]
    numbers = iter(range(len(samples)))
    sampler = [[next(numbers) for _ in case] for case in cases]
    ours, theirs = (
        iter(kind(samples, batch_sampler=sampler, num_workers=workers))
        for kind in (headrace.DataLoader, data.DataLoader)
    )
    for case in cases:
        got, expected = outcome(ours), outcome(theirs)
        if expected == (RuntimeError, "RuntimeError: " + OBSCURE):
            assert got[0] is RuntimeError and "equal size" in got[1], case
        else:
            assert got == expected, case


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "worker_type": "thread"}], ids=str
)
def test_no_tensor_is_made_for_each_sample(monkeypatch, options):
    rows = [{"x": np.full((50, 4), i, np.float32), "y": np.int32(i)} for i in range(64)]
    expected, as_tensor, calls = data.default_collate(rows), torch.as_tensor, []

    def at_most_once(value):
        calls.append(value)
        assert len(calls) == 1
        return as_tensor(value)

    rules = dict(torch_private.collate_rules)
    monkeypatch.setattr(torch, "as_tensor", at_most_once)
    assert_same(list(headrace.DataLoader(rows, 64, **options)), [expected])
    assert torch_private.collate_rules == rules


def test_the_batch_is_an_ordinary_tensor_on_the_default_device():
    rows = [(np.ones(2), np.int64(1))] * 2
    assert all(field.resize_(99).numel() == 99 for field in next(iter(headrace.DataLoader(rows))))
    batches = iter(headrace.DataLoader(rows))
    with torch.device("meta"):
        assert all(field.is_meta for field in next(batches))


def test_nothing_is_written_to_a_fake_tensor():
    batches = iter(headrace.DataLoader(np.ones((2, 3)), 2))
    with FakeTensorMode():
        assert isinstance(next(batches), FakeTensor)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [torch.Tensor, np.ndarray])
def test_the_users_own_rules_still_apply(monkeypatch, kind, workers):
    monkeypatch.setitem(torch_private.collate_rules, kind, lambda batch, **_: len(batch))
    assert list(headrace.DataLoader(np.ones((3, 2)), 3, num_workers=workers)) == [3]
