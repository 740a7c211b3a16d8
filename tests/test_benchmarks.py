import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(module, out, *arguments):
    command = [sys.executable, "-m", module, "--quick", "--out", out, *arguments]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert finished.returncode == 0, finished.stderr


def test_the_comparison_runs(tmp_path):
    names = ["images", "table", "latency"]
    run("benchmarks", tmp_path, "--no-peers", *names)

    workloads = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(workloads) == names
    for workload in workloads.values():
        assert len(workload["loaders"]) > 1
        assert all(loader["ratio"] > 0 for loader in workload["loaders"].values())
    assert (tmp_path / "results.png").stat().st_size > 0


def test_the_overheads_run(tmp_path):
    run("benchmarks.overheads", tmp_path, "dicts")

    results = json.loads((tmp_path / "overheads.json").read_text())["results"]
    assert set(results) == {"leaks", "scaling", "idle", "gil"}


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import trials

    return trials


def test_a_short_epoch_is_not_timed(trials):
    job = trials.Job("plain", samples=10, batch_size=4)
    settings = {"num_workers": 0, "drop_last": True}

    with (
        pytest.raises(trials.BadEpochError, match="8 samples came, not 10"),
        trials.timing(job, "pytorch:stock", settings, seconds=0),
    ):
        pass


def test_a_sample_delivered_in_place_of_another_fails_the_audit(trials):
    job = trials.Job("plain", samples=4, batch_size=2)
    settings = {"num_workers": 0, "shuffle": False, "sampler": [0, 1, 2, 2]}

    with (
        pytest.raises(trials.BadEpochError, match="1 of 4 never did"),
        trials.audit(job, "pytorch:stock", settings, pause=0),
    ):
        pass
