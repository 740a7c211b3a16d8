"""A few rounds of the soak script."""

import re

from support import ROOT, run_python


def test_a_few_rounds_pass():
    report = run_python(ROOT / "tests" / "soak.py", "--rounds", 15).stdout
    assert re.match(r"15 rounds passed: .* kills, \d+ resumes", report)
