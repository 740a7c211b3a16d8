"""What users stored with a release. Never write the files in states/ again."""

from pathlib import Path

import image_files as files
import pytest
import torch
from released import DECODING_LOADERS, LOADERS

from support import assert_same

STATES = Path(__file__).parent / "states"
# The images were made with torch 2.14. Older libraries round a resize otherwise, under 0.1.0 too.
TOLERANCE = 0.01 if torch.__version__ >= "2.14" else files.GEOMETRIC

pytestmark = pytest.mark.filterwarnings("ignore:Resuming reads")


@pytest.mark.parametrize("name", LOADERS)
def test_states_of_format_1_resume_to_the_same_batches(name):
    state, rest = torch.load(STATES / f"version-1-{name}.pt", weights_only=True)
    loader = LOADERS[name]()
    loader.load_state_dict(state)
    assert len(rest) == 2
    assert_same(list(loader), rest)


@pytest.mark.parametrize("name", DECODING_LOADERS)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}], ids=str
)
def test_states_of_format_1_resume_to_the_same_images(name, options):
    state, rest, jpegs = torch.load(STATES / f"version-1-{name}.pt", weights_only=True)
    loader = DECODING_LOADERS[name]([jpeg.numpy().tobytes() for jpeg in jpegs], **options)
    loader.load_state_dict(state)
    files.assert_close(list(loader), rest, TOLERANCE)
