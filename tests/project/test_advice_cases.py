"""The benchmark that follows the advice of `stats()`, without its timings."""

import pytest

from headrace._stats.advice import CURES
from support import ROOT


@pytest.fixture
def advice(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import advice

    return advice


def test_every_cure_has_a_case(advice):
    assert set(advice.cases()) == set(CURES)


def test_a_case_takes_its_setting_from_the_advice(advice):
    case = advice.Case({"dataset": advice.Costs(32, wait=0.01)})
    _, text = advice.run(case, case.before)
    assert advice.setting_in(text, "threads") == {"item_concurrency": 8}
    assert advice.setting_in(text, "workers") is None
