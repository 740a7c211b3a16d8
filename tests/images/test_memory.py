"""A batch holds its results and a few whole images, whatever its size and its steps."""

import tracemalloc

import image_files as files
import numpy as np
import pytest
from image_files import Files, assert_like, epoch
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1

from headrace import DataLoader, ImageDecoder
from headrace._images.record import recording
from support import ROOT, run_python

pytestmark = files.dali_must_work
PHOTO = files.noise(500, 600)
OPENERS = {
    "array": lambda _, pixels=np.array(PHOTO): Image.fromarray(pixels),  # noqa: B008
    "JPEG": lambda number, file=files.encode(PHOTO, quality=100): files.open_rgb(  # noqa: B008
        files.commented(file, number)
    ),
}
STEPS = {
    "crop": [v1.RandomCrop(16), v1.ToTensor()],
    "tensor first": [v1.ToTensor(), v1.RandomCrop(16), v1.Normalize(0.5, 1)],
    "turned": [v1.RandomRotation(9), v1.RandomCrop(16), v1.ColorJitter(0.3), v1.ToTensor()],
}


@pytest.mark.parametrize("backend", ["auto", "dali"])
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("opener", OPENERS)
def test_sources_are_cut_down_once_they_add_up(monkeypatch, opener, steps, backend):
    monkeypatch.setattr(recording, "_MOST_HELD_BYTES", 2 * 2**20)
    decoder = ImageDecoder(v1.Compose(STEPS[steps]), backend=backend)
    dataset = Files(range(40), v1.Compose([OPENERS[opener], decoder]))
    loader = DataLoader(dataset, 40, decode=True)
    assert_like(epoch(loader), epoch(data.DataLoader(dataset, 40)))
    tracemalloc.start()  # It sees arrays and bytes, which is what sources are.
    try:
        list(loader)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20


def test_crops_of_turned_photographs_do_not_keep_them():
    script = """
        import resource, image_files as files
        from torchvision import transforms as v1
        import headrace

        steps = v1.Compose([v1.RandomRotation(10), v1.RandomCrop(64), v1.ToTensor()])
        photo = files.encode(files.blobs(1000, 1000))
        dataset = files.with_pillow([files.commented(photo, n) for n in range(64)], steps)
        for size in 4, 64:
            before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            next(iter(headrace.DataLoader(dataset, size, decode=True)))
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
    """
    assert int(run_python(script, cwd=ROOT / "tests" / "helpers").stdout) < 100
