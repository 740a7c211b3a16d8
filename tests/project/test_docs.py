"""Runs every Python block of the docs. The blocks of one page share a namespace."""

import re
import runpy

import numpy as np
import pytest
from PIL import Image

from support import ROOT, needs_cuda, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# The docs leave out the `__main__` guard, which every other way to start workers needs.
FORK = "import multiprocessing; multiprocessing.set_start_method('fork')\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory that the docs assume: `images/` is an ImageFolder."""
    rng = np.random.default_rng(0)
    for label in ("cat", "dog"):
        (tmp_path / "images" / label).mkdir(parents=True)
        for number in range(8):
            pixels = rng.integers(0, 256, (30, 40, 3), np.uint8)
            Image.fromarray(pixels).resize((320, 240)).save(
                tmp_path / f"images/{label}/{number}.jpg"
            )
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_code_runs(page, folder):
    script = folder / f"{page.stem}.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())) + "\nreached_the_end = True\n")
    if "enable_accelerate()" in script.read_text():  # which changes the process for good
        script.write_text(FORK + script.read_text())
        assert run_python(script).returncode == 0
    else:
        assert runpy.run_path(str(script), run_name="page")["reached_the_end"]


@needs_cuda
def test_the_gpu_page_runs_on_a_gpu(folder):
    namespace = {}
    exec("\n".join(BLOCK.findall((ROOT / "docs" / "gpu.md").read_text())), namespace)
    assert namespace["images"].is_cuda


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_anchors_are_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text().lower()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
