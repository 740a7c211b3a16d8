"""Loads generated JPEGs through each backend and device, and compares them with torch's."""

import tempfile
import time
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data.dataloader import DataLoader as TorchLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from headrace import DataLoader, ImageDecoder
from headrace._core.machine import usable_cores

# None is the loader without `decode`.
Backend = Literal["pillow", "auto", "dali"] | None

_STD = 0.25
_RECIPE = transforms.Compose(
    [
        transforms.RandomResizedCrop(224),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [_STD] * 3),
    ]
)
# A GPU decodes each of these in another way: 4:2:0, 4:4:4, 4:2:2, progressive and grey.
_KINDS: list[tuple[str, dict[str, int]]] = [
    ("RGB", {"subsampling": 2}),
    ("RGB", {"subsampling": 0}),
    ("RGB", {"subsampling": 1}),
    ("RGB", {"progressive": True}),
    ("L", {}),
]


class _Load(NamedTuple):
    images: torch.Tensor
    per_second: float


def compare_all(images: int, has_dali: bool) -> int:
    """Print a row for each backend on each device, and return how many failed."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    backends: list[Backend] = [None, "pillow", "auto", "dali"] if has_dali else [None, "pillow"]
    with tempfile.TemporaryDirectory(prefix="headrace-check-") as scratch:
        root = Path(scratch)
        _generate(root / "photos", images)
        print(f"{'loader':<18}{'device':<8}{'distance':>12}{'images/s':>10}{'ratio':>7}")
        theirs = _load(TorchLoader(ImageFolder(root, _RECIPE), **_options()))
        print(f"{'torch':<18}{'cpu':<8}{'':>12}{theirs.per_second:>10,.0f}{1:>7.2f}")
        return sum(not _passes(root, b, device, theirs) for device in devices for b in backends)


def _passes(root: Path, backend: Backend, device: str, theirs: _Load) -> bool:
    # The row's name comes first, in case the process does not survive it.
    print(f"{f'backend={backend}' if backend else 'no decode':<18}{device:<8}", end="", flush=True)
    problems = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            transform = ImageDecoder(_RECIPE, backend=backend) if backend else _RECIPE
            folder = ImageFolder(root, transform)
            with DataLoader(folder, **_options(), decode=bool(backend), device=device) as loader:
                ours = _load(loader)
            distance = 255 * _STD * (ours.images - theirs.images).abs().mean((1, 2, 3)).max()
            ratio = ours.per_second / theirs.per_second
            print(f"{distance:>8.3f}/255{ours.per_second:>10,.0f}{ratio:>7.2f}", end="")
            if not distance <= (limit := _limit(backend, device)):  # NaN fails too.
                problems.append(f"An image is further than {limit}/255 from torch's.")
        except Exception:
            problems.append(traceback.format_exc().rstrip())
    # The loader warns when it falls back to a slower way, which then gives the right pixels.
    problems += dict.fromkeys(str(each.message) for each in caught if each.category is UserWarning)
    print("  FAILED" if problems else "  ok", *problems, sep="\n", flush=True)
    return not problems


def _limit(backend: Backend, device: str) -> float:
    """The most that an image's mean difference may be. A GPU's decoder rounds in its own way."""
    if backend is None:
        return 0
    return 0.5 if device == "cpu" or backend == "pillow" else 2


def _options() -> dict[str, Any]:
    workers = min(4, usable_cores())
    return {"batch_size": 16, "num_workers": workers, "persistent_workers": True, "timeout": 120}


def _load(loader: Iterable[Any]) -> _Load:
    """The first epoch gives the pixels, and the second the speed."""
    torch.manual_seed(0)
    images = torch.cat([batch.cpu() for batch, _ in loader])
    start = time.perf_counter()
    count = sum(len(batch) for batch, _ in loader)
    return _Load(images, count / (time.perf_counter() - start))


def _generate(folder: Path, count: int) -> None:
    """Smooth colours under fine grain, with about the dimensions and file size of ImageNet's."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    grain = rng.integers(56, size=(375, 500, 1), dtype=np.uint8)
    for number in range(count):
        height, width = 375 - number % 40, 500 - number % 30
        colours = Image.fromarray(rng.integers(200, size=(12, 16, 3), dtype=np.uint8))
        pixels = np.asarray(colours.resize((width, height), Image.Resampling.BILINEAR))
        mode, options = _KINDS[number % len(_KINDS)]
        image = Image.fromarray(pixels + grain[:height, :width]).convert(mode)
        image.save(folder / f"{number:04}.jpg", "JPEG", quality=90, **options)
