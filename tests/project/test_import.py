"""What `import headrace` brings in."""

from support import run_python


def test_it_is_light_and_a_users_modules_do_not_shadow_it(tmp_path):
    for name in ("loader", "collate", "samplers"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "train.py").write_text(
        """
import multiprocessing, sys
import collate, loader, samplers
import headrace, headrace.collate, headrace.samplers

multiprocessing.set_start_method("fork")
batches = headrace.DataLoader.builder(range(2)).collate_fn(headrace.collate.as_list).num_workers(1)
print(list(batches.build()), collate.MINE and loader.MINE and samplers.MINE)
print([name for name in ("torchvision", "nvidia.dali") if name in sys.modules])
"""
    )
    assert run_python(tmp_path / "train.py", cwd=tmp_path).stdout == "[[0], [1]] True\n[]\n"


def test_a_program_may_put_anything_in_place_of_torchs_loader():
    """That is the only way to reach a library that builds its own, as timm does."""
    script = """
        import functools, importlib, pkgutil, torch
        stock, torch.utils.data.DataLoader = torch.utils.data.DataLoader, None
        import headrace

        for module in pkgutil.walk_packages(headrace.__path__, "headrace."):
            if module.name != "headrace.__main__":
                names = vars(importlib.import_module(module.name))
                assert names.get("DataLoader", stock) is not None, module.name
        torch.utils.data.DataLoader = functools.partial(headrace.StatefulDataLoader, seed=0)
        loader = torch.utils.data.DataLoader(range(2), 2, num_workers=1)
        loader.load_state_dict(loader.state_dict())
        print(*loader, *headrace.DataLoader.from_loader(stock(range(2), 2)))
    """
    assert run_python(script).stdout == "tensor([0, 1]) tensor([0, 1])\n"
