"""Runs the examples as a user would. Those that need a framework are in tests/frameworks."""

import re
import runpy
import sys

import image_files as files
import pytest
import torch

from support import ROOT, SHARED_IMAGES, needs_cuda, needs_shared_images, run_python

EXAMPLES = ROOT / "examples"


def losses(output):
    return [float(loss) for loss in re.findall(r"epoch \d+: loss ([^\s,]+)", output)]


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs an example in this process, which has the simulated GPU and has paid for the imports."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, a small model's threads only wait for each other.
    yield run
    torch.set_num_threads(threads)


def test_train_images_learns():
    done = run_python(EXAMPLES / "train_images.py", "--epochs", 2)
    first, last = losses(done.stdout)
    assert last < first
    assert "with DALI" in done.stdout
    assert "epoch 1" in done.stderr  # the progress bar


@needs_shared_images
def test_train_images_takes_a_folder():
    done = run_python(EXAMPLES / "train_images.py", SHARED_IMAGES / "imagenet", "--epochs", 1)
    assert len(losses(done.stdout)) == 1


@files.dali_must_work
@pytest.mark.filterwarnings("error:decode found nothing")
class TestDecoding:
    def test_train_timm_learns(self, run_here):
        output = run_here("train_timm.py", "--model", "test_resnet", "--size", 32, "--epochs", 3)
        assert losses(output)[-1] < losses(output)[0]
        assert "with DALI" in output

    def test_train_detection_learns(self, run_here):
        output = run_here("train_detection.py", "--images", 16, "--epochs", 3)
        assert losses(output)[-1] < losses(output)[0]
        assert "with DALI" in output

    @needs_cuda
    @pytest.mark.parametrize(
        "command", ["train_images.py", "train_timm.py --model test_resnet --size 32"]
    )
    def test_classifiers_train_on_a_gpu(self, run_here, tmp_path, command):
        folder = files.write_folder(tmp_path, files.jpegs(64))
        output = run_here(*command.split(), folder, "--epochs", 1)
        (loss,) = losses(output)
        assert 0 < loss < 5 and " on cuda" in output
        assert "decode: stage, on the GPU, with DALI" in output

    @needs_cuda
    def test_the_detector_trains_on_a_gpu(self, run_here):
        output = run_here("train_detection.py", "--images", 4, "--epochs", 1)
        (loss,) = losses(output)
        assert 0 < loss < 10 and " on cuda" in output
        assert "decode: stage, on the GPU, with DALI" in output


def test_train_video_learns(run_here):
    output = run_here("train_video.py")
    assert losses(output)[-1] < 0.5 * losses(output)[0]
    assert "cache: 90% hits" in output


def test_http_images_gives_torchs_images():
    done = run_python(EXAMPLES / "http_images.py", "--images", 96)
    assert "the same images: True" in done.stdout


def test_follow_advice_is_told_to_raise_item_concurrency():
    assert "With {'item_concurrency': 16" in run_python(EXAMPLES / "follow_advice.py").stdout
