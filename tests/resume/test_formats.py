"""Stored states of each format. Never write the files in states/ again.

Each file holds a state from two batches into the second epoch, and the rest of that epoch.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from format_2 import LOADERS
from format_3 import LOADERS as OF_FORMAT_3
from long_run_datasets import Windows, indices
from released import LOADERS as OF_FORMAT_1

from headrace import StatefulDataLoader
from support import assert_same

STATES = Path(__file__).parent / "states"

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads", "ignore:torch.distributed is")


def stored(version, name):
    state, rest = torch.load(STATES / f"version-{version}-{name}.pt", weights_only=True)
    assert state["version"] == version and (len(rest) == 2 or (version > 2 and rest))
    return state, rest


@pytest.mark.parametrize(
    ("version", "name"), [*((2, name) for name in LOADERS), *((3, name) for name in OF_FORMAT_3)]
)
def test_a_state_resumes_to_the_same_batches(version, name):
    state, rest = stored(version, name)
    with OF_FORMAT_3[name]() as loader:
        loader.load_state_dict(state)
        assert_same(loader.state_dict(), state)
        assert_same(list(loader), rest)


@pytest.mark.parametrize("name", [*OF_FORMAT_1, "own-iterator"])
def test_format_1_is_migrated_whole(name):
    loader = LOADERS[name]()
    loader.load_state_dict(stored(1, name)[0])
    assert_same((loader.state_dict(), list(loader)), stored(2, name))


@pytest.mark.parametrize("name", ["sampler", "stream"])
def test_format_1_loads_from_a_distributed_checkpoint(name, tmp_path):
    state, rest = stored(1, name)
    dcp.save({"loader": state}, checkpoint_id=tmp_path)
    dcp.load({"loader": (loader := LOADERS[name]())}, checkpoint_id=tmp_path)
    assert_same(list(loader), rest)


def test_format_1_holds_no_state_of_a_map_style_dataset_and_fits_any_worker_count():
    state, rest = stored(1, "shuffled")
    loader = StatefulDataLoader(Windows(), 3, shuffle=True, num_workers=1, seed=1)
    loader.load_state_dict(state)
    assert indices(loader) == indices(rest)
