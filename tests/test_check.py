"""`python -m headrace check`."""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from headrace import __main__
from headrace._check import check, versions
from headrace._engine.transfer import Upload
from support import needs_cuda

LOADERS = ["no decode", "backend=pillow", "backend=auto", "backend=dali"]
CUDA_12, CUDA_13 = "nvidia-dali-cuda120", "nvidia-dali-cuda130"


def verdicts(report):
    rows = re.findall(r"^(no decode|backend=\w+) +(\S+) .*(ok|FAILED)$", report, re.MULTILINE)
    return {(loader, device): verdict for loader, device, verdict in rows}


def failed(report):
    return [row for row, verdict in verdicts(report).items() if verdict == "FAILED"]


def command(**environment):
    arguments = [sys.executable, "-m", "headrace", "check", "--images", "5"]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | environment)


def test_the_command_reports_versions_distances_and_speeds(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 580.65.06; echo 580.65.06\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    done = command(PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"torch       {torch.__version__}\n" in done.stdout
    assert "driver      580.65.06\nGPUs" in done.stdout
    build, version = re.search(r"^DALI +(\S+) (\S+)$", done.stdout, re.MULTILINE).groups()
    assert metadata.version(build) == version
    rows = re.findall(r"^(.+?) +cpu +([\d.]+)/255 +[\d,]+ +[\d.]+  ok$", done.stdout, re.MULTILINE)
    distances = {loader: float(distance) for loader, distance in rows}
    assert list(distances) == LOADERS
    assert distances["no decode"] == 0 < distances["backend=dali"] <= 0.5


def test_a_failure_is_the_exit_status(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["headrace", "check"])
    monkeypatch.setattr(__main__.faulthandler, "enable", lambda: None)
    monkeypatch.setattr(__main__, "check", lambda images: False)
    assert __main__.main() == 1


@pytest.mark.parametrize("images", ["0", "1000000"])
def test_an_unreasonable_number_of_images_is_refused(monkeypatch, capsys, images):
    monkeypatch.setattr(sys, "argv", ["headrace", "check", "--images", images])
    with pytest.raises(SystemExit, match="2"):
        __main__.main()
    assert "must be from 1 to 2048" in capsys.readouterr().err


@needs_cuda
def test_every_backend_is_tried_on_every_gpu(capsys):
    assert check(images=5)
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    expected = {(loader, device): "ok" for device in devices for loader in LOADERS}
    assert verdicts(capsys.readouterr().out) == expected


@needs_cuda
def test_wrong_pixels_fail(monkeypatch, capsys):
    def finish(self, batch, finish=Upload.finish):
        images, labels = finish(self, batch)
        return [images.flip(1), labels]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(versions, "dali_builds", dict)
    monkeypatch.setattr(Upload, "finish", finish)
    assert not check(images=2)
    report = capsys.readouterr().out
    assert failed(report) == [("no decode", "cuda:0"), ("backend=pillow", "cuda:0")]
    assert "further than 0.5/255" in report and report.endswith("2 FAILED.\n")


def test_a_graph_that_cannot_be_built_fails_even_where_pillow_steps_in(monkeypatch, capsys):
    from nvidia.dali import Pipeline

    def refuse(*_):
        raise RuntimeError("no codec for you")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(Pipeline, "build", refuse)
    assert not check(images=2)
    report = capsys.readouterr().out
    assert failed(report) == [("backend=auto", "cpu"), ("backend=dali", "cpu")]
    assert "no codec for you" in report


def test_without_dali_the_rest_is_checked(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(versions, "dali_builds", dict)
    assert check(images=2)
    report = capsys.readouterr().out
    assert list(verdicts(report)) == [("no decode", "cpu"), ("backend=pillow", "cpu")]
    assert f"pip install {CUDA_12}" in report


@pytest.mark.parametrize(
    ("builds", "cuda", "advice"),
    [
        ([CUDA_12], "12.8", None),
        ([CUDA_13], "13.0", None),
        ([CUDA_12], None, None),
        ([CUDA_13], None, None),
        (["nvidia-dali-nightly-cuda130"], "13.0", None),
        ([], "13.0", f"pip install {CUDA_13}"),
        ([CUDA_12], "13.0", f"pip uninstall {CUDA_12} && pip install {CUDA_13}"),
        ([CUDA_13], "12.6", f"pip uninstall {CUDA_13} && pip install {CUDA_12}"),
        ([CUDA_12, CUDA_13], None, f"pip uninstall {CUDA_12} {CUDA_13} && pip install {CUDA_12}"),
    ],
)
def test_it_names_the_build_to_install(builds, cuda, advice):
    given = versions.dali_advice(builds, cuda)
    assert (given and given.partition(": ")[2]) == advice
