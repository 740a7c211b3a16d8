"""Any framework, data, sampler, ranks, workers, look and stop. `DRAWN_JOBS=600` runs more."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

COUNT = int(os.environ.get("DRAWN_JOBS", 24))


@pytest.mark.timeout(20 * COUNT)
def test_each_epoch_covers_every_sample_and_a_resumed_job_equals_the_unbroken_one():
    command = [sys.executable, Path(__file__).with_name("drawn_jobs.py"), "0", str(COUNT)]
    job = subprocess.run(command, capture_output=True, text=True)
    lines = job.stdout.splitlines()
    assert [line for line in lines if not line.startswith("ok ")] == [], job.stderr
    assert len(lines) == COUNT, job.stderr
