import re
import runpy

import image_files as files
from PIL import Image

from support import ROOT


def test_the_example_saves_both_batches_side_by_side(tmp_path, monkeypatch, capsys):
    output = tmp_path / "batches.png"
    monkeypatch.setattr("sys.argv", ["compare_batches.py", "--output", str(output)])
    runpy.run_path(str(ROOT / "examples" / "compare_batches.py"), run_name="__main__")
    assert float(re.search(r"([\d.]+)/255", capsys.readouterr().out)[1]) <= files.COLOUR
    with Image.open(output) as picture:
        assert picture.width > 2 * picture.height
