import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from support import ROOT, needs_cuda


def run(module, out, *arguments):
    command = [sys.executable, "-m", module, "--quick", "--out", out, *arguments]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert finished.returncode == 0, finished.stderr


def test_the_comparison_runs(tmp_path):
    run("benchmarks", tmp_path, "--no-peers", "peers", "table", "latency")

    workloads = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(workloads) == ["images", "table", "latency"]
    for name, workload in workloads.items():
        assert len(workload["loaders"]) > 1
        assert all(loader["ratio"] > 0 for loader in workload["loaders"].values())
        assert f"### {name}:" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").stat().st_size > 0


def test_the_overheads_run(tmp_path):
    run("benchmarks.overheads", tmp_path, "dicts")

    results = json.loads((tmp_path / "overheads.json").read_text())["results"]
    assert set(results) == {"leaks", "scaling", "idle", "gil"}


def test_the_stages_graph_is_timed(tmp_path):
    run("benchmarks.stage", tmp_path)

    rates = json.loads((tmp_path / "stage.json").read_text())["results"]
    assert set(rates) == {"hand-written", "headrace"} and min(rates.values()) > 0


def test_the_stream_benchmark_runs():
    options = (
        "--contenders headrace torchdata --workers 0 --documents 500 --window 100 --batches 30"
    )
    command = [sys.executable, "-m", "benchmarks.streams", *options.split()]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=110)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("| headrace |") == finished.stdout.count("| torchdata |") == 2


@pytest.fixture
def trials(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import trials

    return trials


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        from benchmarks.photos import Photos

    photos = Photos(None, tmp_path_factory.mktemp("photos"))
    del photos.files[1:]
    return photos


def audit(trials, photos, workload, contender):
    job = photos.stage(replace(workload.job, samples=4, batch_size=2))
    with trials.audit(job, contender.build, contender.candidates[0], pause=0):
        return job


@pytest.mark.parametrize("part", ["recipes", "cache"])
def test_every_recipe_delivers_its_work(trials, photos, part):
    from benchmarks.workloads import parts

    for workload in parts(1, "cpu")[part]:
        for contender in workload.contenders:
            if contender.ours:
                audit(trials, photos, workload, contender)


def test_half_a_cache_gives_about_half_of_the_hits(trials, photos):
    job = photos.stage(trials.Job("images:folder", 8, 4, recipe="evaluation", photos="ordinary"))
    settings = {"num_workers": 0, "decode": True, "cache": True, "cache_bytes": 4 * 3 * 230**2}
    with trials.timing(job, "ours:stock", settings, seconds=0) as figures:
        assert figures["cache_hit_rate"] == pytest.approx(0.5)


def test_results_are_joined_only_by_others_from_the_same_conditions(trials, photos, tmp_path):
    from benchmarks.session import Session

    session = Session({"cores": 2}, {}, photos, rounds=1, quick=False, out=tmp_path)
    assert session.load("results.json") == {}
    session.save("results.json", {"table": 1})
    assert session.load("results.json") == {"table": 1}
    for change in ({"quick": True}, {"machine": {"cores": 4}}):
        assert replace(session, **change).load("results.json") == {}


def test_no_two_files_of_an_epoch_have_the_same_bytes(trials, photos):
    from PIL import Image

    job = photos.stage(trials.Job("images:folder", 3, 1, photos="ordinary"))
    paths = list(job.folder.rglob("*.jpg"))
    assert len({path.read_bytes() for path in paths}) == 3
    assert len({Image.open(path).tobytes() for path in [*paths, *photos.files]}) == 1


@needs_cuda
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("images", "DALI"),
        ("images", "headrace, decode=True"),
        ("views", "headrace, decode=True"),
        ("large", "bare pinned copy"),
        ("large", 'headrace, device="cuda"'),
    ],
)
def test_on_cuda_these_deliver_to_the_gpu_themselves(trials, photos, name, loader):
    from benchmarks.workloads import parts

    (workload,) = [w for part in parts(1, "cuda").values() for w in part if w.name == name]
    (contender,) = [each for each in workload.contenders if each.name == loader]
    job = audit(trials, photos, workload, contender)
    with trials.Trial(job, contender.build, contender.candidates[0]) as trial:
        data, _ = next(iter(trial.loader))
        assert (data[0] if name == "views" else data).is_cuda
        torch.cuda.synchronize()


def test_the_hosts_time_is_split_by_place(trials, photos):
    from benchmarks.probes import cpu_time

    job = photos.stage(trials.Job("images:folder", 8, 4, recipe="crop", photos="ordinary"))
    with cpu_time(job, "pytorch:stock", {"num_workers": 1}, epochs=1) as theirs:
        assert theirs["workers"] > theirs["stage"] == 0
    with cpu_time(job, "ours:staged", {"num_workers": 1, "decode": True}, epochs=1) as ours:
        assert ours["workers"] > 0 and ours["stage"] > 0


def test_a_short_epoch_is_not_timed(trials):
    job = trials.Job("datasets:plain", samples=10, batch_size=4)
    settings = {"num_workers": 0, "drop_last": True}

    with (
        pytest.raises(trials.BadEpochError, match="8 samples came, not 10"),
        trials.timing(job, "pytorch:stock", settings, seconds=0),
    ):
        pass


def test_a_sample_delivered_in_place_of_another_fails_the_audit(trials):
    job = trials.Job("datasets:plain", samples=4, batch_size=2)
    settings = {"num_workers": 0, "shuffle": False, "sampler": [0, 1, 2, 2]}

    with (
        pytest.raises(trials.BadEpochError, match="1 of 4 never did"),
        trials.audit(job, "pytorch:stock", settings, pause=0),
    ):
        pass
