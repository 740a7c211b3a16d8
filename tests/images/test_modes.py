"""What an `ImageDecoder` takes, and what it converts."""

import io
import warnings

import image_files as files
import numpy as np
import pytest
import torch
from image_files import Files, assert_like, epoch, every_backend, recipe
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms.functional import pil_to_tensor

from headrace import DataLoader, ImageDecoder
from support import assert_same

pytestmark = files.dali_must_work
JPEGS = files.jpegs(4)
PHOTO = files.blobs(20, 30)
LOSSY = {
    "clips the values": files.encode(Image.fromarray(np.full((4, 4), 9000, np.uint16)), "PNG"),
    "palette's indices": files.encode(PHOTO.convert("P"), "PNG"),
    "own mode L": PHOTO.convert("L"),
    "own mode RGBA": PHOTO.convert("RGBA"),
}


def in_and_out_of_a_loader(source, **options):
    loader = DataLoader(Files([source] * 2), num_workers=1, decode=ImageDecoder(**options))
    decoder = ImageDecoder(**options)
    return [images[0] for images, _ in loader] + [decoder(source), decoder(source)]


@pytest.mark.parametrize("loss", ["clips the values", "own mode L", "own mode RGBA"])
def test_the_default_mode_keeps_what_rgb_would_lose(loss):
    assert_same(in_and_out_of_a_loader(LOSSY[loss]), in_and_out_of_a_loader(LOSSY[loss], mode=None))


def test_the_default_mode_gives_a_palettes_colours_and_says_so():
    with pytest.warns(UserWarning, match="palette's indices.*mode=None"):
        images = in_and_out_of_a_loader(source := LOSSY["palette's indices"])
    assert_same(images, [pil_to_tensor(files.open_rgb(source))] * 4)


@pytest.mark.parametrize("loss", LOSSY)
@pytest.mark.parametrize("mode", [None, "L", "RGB"])
def test_a_mode_that_is_given_is_obeyed_in_silence(loss, mode):
    source = LOSSY[loss]
    image = Image.open(io.BytesIO(source)) if isinstance(source, bytes) else source
    expected = pil_to_tensor(image.convert(mode) if mode else image)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ImageDecoder")
        assert_same(in_and_out_of_a_loader(source, mode=mode), [expected] * 4)


@pytest.mark.filterwarnings("error:ImageDecoder")
def test_grey_and_cmyk_photographs_are_no_cause_for_a_warning():
    sources = [files.encode(PHOTO.convert(mode)) for mode in ("L", "CMYK")]
    assert ImageDecoder().run(images=sources).shape == (2, 3, 20, 30)


@every_backend
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif(backend, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = files.encode(PHOTO, exif=exif)
    expected = pil_to_tensor(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert_same(ImageDecoder(exif=True, backend=backend).run(images=[file])[0], expected)


@pytest.mark.parametrize(
    ("loader", "first"),
    [
        (decode_image, v1.ConvertImageDtype(torch.float32)),
        (lambda path: np.array(Image.open(path)), v1.ToTensor()),
    ],
)
def test_a_folders_loader_may_return_pixels(tmp_path, loader, first):
    transform = v1.Compose([first, v1.RandomResizedCrop(16)])
    root = files.write_folder(tmp_path, JPEGS)
    ours = DataLoader(ImageFolder(root, ImageDecoder(transform), loader=loader), 2, decode=True)
    assert_like(epoch(ours), epoch(data.DataLoader(ImageFolder(root, transform, loader=loader), 2)))


def test_hugging_faces_dict_of_bytes_and_path(tmp_path):
    (tmp_path / "1.jpg").write_bytes(JPEGS[1])
    records = [
        {"bytes": JPEGS[0], "path": "0.jpg"},
        {"bytes": None, "path": str(tmp_path / "1.jpg")},
    ]
    theirs = epoch(data.DataLoader(files.with_pillow(JPEGS[:2], recipe()), 2))
    assert_like(epoch(DataLoader(Files(records), 2, decode=recipe())), theirs)
    with pytest.raises(OSError, match=r"sample 0 \(bad.jpg\)"):
        list(DataLoader([{"bytes": b"text", "path": "bad.jpg"}], decode=recipe()))


@pytest.mark.parametrize("options", [{"mode": "rgb"}, {"hw_decoder_load": 2}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ImageDecoder(**options)
