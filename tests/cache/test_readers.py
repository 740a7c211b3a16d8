"""Without `decode`, a cache keeps torch's batches bit for bit, whoever decodes them."""

import io
import pickle

import albumentations
import cv2
import image_files as files
import numpy as np
import pytest
from image_files import Files, epoch
from PIL import Image, ImageOps, PngImagePlugin
from torch.utils import data

from headrace import DataLoader
from support import assert_same, run_python

PHOTO = files.blobs(40, 48)
EXIF, TEXT = Image.Exif(), PngImagePlugin.PngInfo()
EXIF[0x0112] = 6
TEXT.add_text("Author", "someone")
SOURCES = [
    *(files.encode(PHOTO.convert(mode), exif=EXIF) for mode in ("RGB", "L", "CMYK")),
    *(
        files.encode(PHOTO.convert(mode), "PNG", pnginfo=TEXT)
        for mode in ("RGBA", "P", "1", "I;16")
    ),
    files.encode(PHOTO.convert("P"), "PNG", transparency=3),
    files.encode(PHOTO, "WEBP"),
]


def three_epochs(dataset, **options):
    """The hit rate, of batches that must be torch's."""
    options |= {"batch_size": None}
    theirs = data.DataLoader(dataset, **options)
    with DataLoader(dataset, cache=True, **options) as loader:
        for seed in range(3):
            assert_same(epoch(loader, seed), epoch(theirs, seed))
        assert loader.stats().cache_bytes > 0
        return loader.stats().cache_hit_rate


@pytest.fixture
def paths(tmp_path):
    for number, source in enumerate(SOURCES):
        (tmp_path / str(number)).write_bytes(source)
    return [str(tmp_path / str(number)) for number in range(len(SOURCES))]


def all_about(source):
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
        image.load()
        facts = image.info, image.getpalette(), getattr(image, "text", ""), image.fp, image.tile
        turned = ImageOps.exif_transpose(image)
        return str(facts), image.tobytes(), np.array(turned.convert("RGBA")), image.mode


@pytest.mark.parametrize("workers", [0, 2])
def test_pillow_from_files_and_from_bytes(paths, workers):
    for sources in paths, SOURCES:
        assert three_epochs(Files(sources, all_about), num_workers=workers) == 2 / 3


def test_a_random_transform_is_torchs_and_a_hit_decodes_nothing(paths, monkeypatch):
    dataset = files.with_pillow(paths[:3], files.recipe())
    assert three_epochs(dataset) == 2 / 3
    first = epoch(loader := DataLoader(dataset, cache=True))
    monkeypatch.setattr(Image.core, "jpeg_decoder", None)
    assert_same(epoch(loader), first)


def test_a_draft_and_an_animation_get_their_own_pixels():
    def load(case):
        source, step = case
        image = Image.open(io.BytesIO(source))
        step(image)
        return np.array(image)

    frames = files.encode(PHOTO, "PNG", save_all=True, append_images=[PHOTO.rotate(90)])
    cases = [
        (SOURCES[0], Image.Image.getbands),
        (SOURCES[0], lambda image: image.draft("L", (10, 10))),
        (frames, Image.Image.getbands),
        (frames, lambda image: image.seek(1)),
    ]
    assert three_epochs(Files(cases, load)) == 2 / 3


@pytest.mark.parametrize("workers", [0, 2])
def test_opencv_with_albumentations(paths, workers):
    def load(path):
        augment = albumentations.Compose([albumentations.RandomCrop(9, 9)], seed=len(path))
        image = cv2.imread(path)
        cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image)  # in place
        grey = cv2.imdecode(np.fromfile(path, np.uint8), flags=cv2.IMREAD_GRAYSCALE)
        return augment(image=image)["image"], grey, cv2.imread(path, cv2.IMREAD_UNCHANGED).tobytes()

    assert three_epochs(Files(paths, load), num_workers=workers) == 2 / 3
    assert pickle.loads(pickle.dumps(cv2.imread)) is cv2.imread


def test_a_file_that_opencv_cannot_read_is_none(tmp_path):
    (tmp_path / "bad").write_bytes(b"no image")
    sources = [str(tmp_path / name) for name in ("bad", "missing")]
    three_epochs(Files(sources, lambda path: cv2.imread(path) is None))


def test_it_needs_no_torchvision():
    script = """
        import sys, headrace
        list(headrace.DataLoader(range(2), cache=True))
        print("torchvision" in sys.modules)
    """
    assert run_python(script).stdout == "False\n"
