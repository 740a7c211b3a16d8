"""An option is declared once, and shows up everywhere."""

import inspect
from importlib import metadata

import pytest

import headrace
from headrace import DataLoader, StatefulDataLoader
from headrace._config import OPTIONS, STATEFUL_OPTIONS
from support import ROOT


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_is_a_keyword_and_an_attribute_and_is_documented(name):
    default = OPTIONS[name].default
    for kind in (
        [StatefulDataLoader] if name in STATEFUL_OPTIONS else [DataLoader, StatefulDataLoader]
    ):
        assert inspect.signature(kind).parameters[name].default == default
        assert getattr(kind([0]), name) == default
    assert f"{name}: " in DataLoader.__doc__ + StatefulDataLoader.__doc__
    assert f"`{name}`" in (ROOT / "docs" / "reference.md").read_text()


@pytest.mark.parametrize("name", STATEFUL_OPTIONS)
def test_a_plain_loader_points_to_the_stateful_one(name):
    assert name not in inspect.signature(DataLoader).parameters
    with pytest.raises(TypeError, match="StatefulDataLoader"):
        DataLoader([0], **{name: 1})


def test_the_version_is_that_of_the_package():
    assert headrace.__version__ == metadata.version("headrace")
