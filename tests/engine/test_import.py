"""What `import headrace` brings in."""

from support import run_python


def test_it_is_light_and_a_users_modules_do_not_shadow_it(tmp_path):
    for name in ("loader", "collate", "samplers"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "train.py").write_text(
        """
import sys
import collate, loader, samplers
import headrace, headrace.collate, headrace.samplers

batches = headrace.DataLoader.builder(range(2)).collate_fn(headrace.collate.as_list).num_workers(1)
print(list(batches.build()), collate.MINE and loader.MINE and samplers.MINE)
print([name for name in ("torchvision", "nvidia.dali") if name in sys.modules])
"""
    )
    assert run_python(tmp_path / "train.py", cwd=tmp_path).stdout == "[[0], [1]] True\n[]\n"
