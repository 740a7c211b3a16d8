"""The options as `inspect` and a type checker see them."""

import inspect
import typing

import pytest

from headrace import DataLoader, StatefulDataLoader
from headrace._core.options import OptionKeywords, Options


def test_the_keywords_and_their_values_are_the_same_list():
    assert typing.get_type_hints(OptionKeywords) == typing.get_type_hints(Options)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_every_option_is_in_the_signature_with_its_default(kind):
    parameters = inspect.signature(kind).parameters
    for name, default in vars(Options()).items():
        assert parameters[name].default == default
        assert f"{name}: " in DataLoader.__doc__
