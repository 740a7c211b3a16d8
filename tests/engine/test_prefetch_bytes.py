"""`prefetch_bytes` bounds the batches in flight by their size, and changes none of them."""

import numpy as np
import pytest
import torch
from long_run_datasets import Augmented, Stream
from PIL import Image
from sample_datasets import Calls

from headrace import DataLoader, StatefulDataLoader
from support import assert_same


@pytest.mark.parametrize(("budget", "most"), [(1, 1), (13_000, 3), (10**9, 10)])
@pytest.mark.parametrize(
    "value",
    [torch.zeros(1000), Image.new("L", (40, 100)), np.array([bytearray(4000), None], object)],
    ids=lambda value: type(value).__name__,
)
def test_as_many_batches_are_in_flight_as_fit(budget, most, value):
    dataset = Calls(lambda index: {"values": value}, 40)
    builder = DataLoader.builder(dataset).num_workers(2).prefetch_depth(8).prefetch_bytes(budget)
    with builder.collate_fn(list).build() as loader:
        batches = iter(loader)
        assert batches.engine._pool._sent == 1  # Nothing is known of their size yet.
        assert max(batches.engine._pool._sent for _ in batches) == most


@pytest.mark.parametrize("dataset", [Augmented, Stream])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_the_batches_are_the_same(kind, dataset):
    def run(**options):
        torch.manual_seed(0)
        with kind(dataset(), 2, num_workers=3, persistent_workers=True, **options) as loader:
            return [next(iter(loader)), *loader, *loader]

    assert_same(run(prefetch_bytes=1), run())
