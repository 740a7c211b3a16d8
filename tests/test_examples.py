"""Runs the examples as a user would. Those that need a framework are in tests/frameworks."""

import re

from support import ROOT, SHARED_IMAGES, needs_shared_images, run_python

EXAMPLES = ROOT / "examples"


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+), \d+ images/s", output)]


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


def test_http_images_gives_torchs_images():
    done = run_python(EXAMPLES / "http_images.py", "--images", 96)
    assert "the same images: True" in done.stdout


def test_follow_advice_is_told_to_raise_item_concurrency():
    assert "With {'item_concurrency': 16" in run_python(EXAMPLES / "follow_advice.py").stdout
