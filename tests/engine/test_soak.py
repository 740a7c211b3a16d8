"""A few rounds of the soak script."""

import re

from support import ROOT, run_python


def test_a_few_rounds_pass():
    report = run_python(ROOT / "tests" / "helpers" / "soak.py", "--rounds", 30).stdout
    assert re.match(r"30 rounds passed: .* interrupts, \d+ kills, \d+ resumes", report)
