"""What a user gets: a wheel built from the sdist, installed outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, run_python

FOLDERS = {"loader": "", "collate": "collate", "samplers": "samplers"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    work = tmp_path_factory.mktemp("package")
    # A copy, so that the build leaves nothing in the checkout and sees nothing stale in it.
    for name in FOLDERS:
        shutil.copytree(ROOT / name, work / "source" / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, work / "source")
    subprocess.run([sys.executable, "-m", "build", "-o", work, work / "source"], check=True)
    (wheel,) = work.glob("*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", work / "site", wheel], check=True)
    return work / "site"


def test_the_wheel_holds_every_module_under_one_name_and_loads_a_batch(installed, tmp_path):
    source = {
        installed / "headrace" / package / path.relative_to(ROOT / folder)
        for folder, package in FOLDERS.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert set(installed.rglob("*.py")) == source
    assert (installed / "headrace" / "py.typed").exists()

    script = """
        import headrace
        print(headrace.__file__, *headrace.DataLoader(range(2), 2, num_workers=1))
    """
    done = run_python(script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(installed)})
    assert done.stdout == f"{installed}/headrace/__init__.py tensor([0, 1])\n"
