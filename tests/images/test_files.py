"""Whatever Pillow opens gives what `convert("RGB")` gives, and a bad file costs only its batch."""

import random
import struct
import traceback
from contextlib import suppress

import image_files as files
import pytest
import torch
from image_files import Files, encode, every_backend
from PIL import Image, ImageFile
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import crop, pil_to_tensor

from headrace import DataLoader, ImageDecoder
from support import SHARED_IMAGES, assert_same, needs_cuda, needs_shared_images

pytestmark = files.dali_must_work
IMAGE = files.noise(64, 64)
JPEG = encode(IMAGE)


def turned_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(IMAGE, exif=exif)


def with_luma_sampling(factors, subsampling):
    """Pillow cannot write these, but the blocks of one that it can are as many."""
    data = bytearray(encode(IMAGE, subsampling=subsampling))
    data[data.index(b"\xff\xc0") + 11] = factors
    return bytes(data)


def claiming(height, width):
    data = bytearray(JPEG)
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return bytes(data)


SUBSAMPLED = {
    **{name: encode(IMAGE, subsampling=name) for name in ("4:4:4", "4:2:2", "4:2:0")},
    "4:4:0": with_luma_sampling(0x12, "4:2:2"),
    "4:1:1": with_luma_sampling(0x41, "4:2:0"),
    "progressive": encode(IMAGE, progressive=True),
}
GOOD = [
    *SUBSAMPLED.values(),
    *(encode(IMAGE.convert(mode)) for mode in ("L", "CMYK")),
    encode(IMAGE, keep_rgb=True),
    encode(IMAGE, restart_marker_blocks=3),
    turned_by_exif(),
    JPEG + b"trailing bytes",
    JPEG + JPEG,
    encode(IMAGE, "MPO", save_all=True, append_images=[IMAGE.rotate(90)]),
    *(encode(IMAGE.convert(mode), "PNG") for mode in ("RGB", "RGBA", "LA", "P", "1")),
    *(encode(IMAGE, format) for format in ("WEBP", "BMP", "TIFF", "GIF")),
]
BAD = {
    "empty": b"",
    "text": b"not an image",
    "cut in its header": JPEG[:100],
    "cut in its data": JPEG[:-300],
    "cut PNG": encode(IMAGE, "PNG")[:-3000],
    "bad past its header": files.bad_past_its_header(),
}
# The first is found when the file is opened, and the second only when it is loaded.
early_and_late = pytest.mark.parametrize("bad", ["text", "bad past its header"])


def rgb(files_):
    return [pil_to_tensor(files.open_rgb(file)) for file in files_]


def story(error):
    """What a traceback ends with: the message and its notes."""
    return "".join(traceback.format_exception_only(error))


def folder_with(root, bad, backend, places=(4,)):
    contents = [bad if number in places else JPEG for number in range(9)]
    # The window lies in the part of a cut file that is whole.
    decoder = ImageDecoder(v1.CenterCrop(8), backend=backend)
    folder = ImageFolder(files.write_folder(root, contents), decoder)
    folder.samples = [(path, number) for number, (path, _) in enumerate(folder.samples)]
    return folder


@every_backend
@pytest.mark.parametrize("workers", [0, 1])
def test_every_format_in_one_batch(tmp_path, backend, workers):
    folder = ImageFolder(files.write_folder(tmp_path, GOOD), ImageDecoder(backend=backend))
    ((images, _),) = DataLoader(folder, len(GOOD), num_workers=workers, decode=True)
    assert_same(list(images), rgb(GOOD))


@needs_cuda
def test_every_format_on_cuda():
    ((images, _),) = DataLoader(Files(GOOD), len(GOOD), decode=ImageDecoder(), device="cuda")
    assert files.distance(images, torch.stack(rgb(GOOD))) <= files.GEOMETRIC


@needs_shared_images
@every_backend
@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_pngsuite(backend):
    expected = {}
    paths = sorted((SHARED_IMAGES / "pngsuite").rglob("*.png"))
    for number, path in enumerate(paths):
        try:
            expected[number] = rgb([path])[0]
        except (OSError, SyntaxError, ValueError):
            continue
    options = {
        "decode": ImageDecoder(mode="RGB", backend=backend),
        "collate_fn": list,
        "on_error": "skip",
    }
    (samples,) = DataLoader(Files(paths), len(paths), **options)
    assert_same({number: image for image, number in samples}, expected)


@pytest.mark.parametrize("backend", ["auto", "dali"])
@pytest.mark.parametrize("kind", SUBSAMPLED)
def test_a_window_is_exact_however_small_and_wherever_it_lies(backend, kind):
    (whole,) = rgb([SUBSAMPLED[kind]])
    for size in ((1, 1), (9, 1), (1, 2), (3, 15), (1, 16), (17, 17), (33, 63)):
        torch.manual_seed(0)
        boxes = [v1.RandomCrop.get_params(whole, size) for _ in range(128)]
        torch.manual_seed(0)
        decoder = ImageDecoder(v1.RandomCrop(size), backend=backend, threads=1)
        images = decoder.run(images=[SUBSAMPLED[kind]] * 128)
        assert_same(images, torch.stack([crop(whole, *box) for box in boxes]))


@every_backend
def test_load_truncated_images_is_honoured(monkeypatch, backend):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    cut = [BAD["cut in its data"], BAD["cut PNG"], JPEG]
    ((images, _),) = DataLoader(Files(cut), 3, decode=ImageDecoder(backend=backend))
    assert_same(list(images), rgb(cut))


@every_backend
@pytest.mark.filterwarnings("ignore:DALI failed")
def test_damage_that_pillow_reads_past(backend):
    damaged = [JPEG[:-300] + b"\xff\xd9", JPEG[:900] + bytes(50) + JPEG[950:], JPEG]
    assert_same(list(ImageDecoder(backend=backend).run(images=damaged)), rgb(damaged))


@every_backend
@pytest.mark.filterwarnings("ignore:DALI failed")
def test_damage_anywhere_is_refused_exactly_where_pillow_refuses_it(backend):
    draw, damaged = random.Random(0), []
    for file in [JPEG, SUBSAMPLED["progressive"], encode(IMAGE, restart_marker_blocks=3)] * 40:
        cut = draw.randrange(2, len(file))
        noise = draw.randbytes(draw.choice([1, 8, 400]))
        damaged.append(file[:cut] + draw.choice([file, noise + file[cut + len(noise) :]]))
    sound = []
    for number, file in enumerate(damaged):
        with suppress(Exception):
            sound.append(files.open_rgb(file) and number)
    assert 20 < len(sound) < 100
    # The window lies above most of the damage.
    decoder = ImageDecoder(v1.Lambda(lambda image: image.crop((0, 0, 1, 1))), backend=backend)
    loader = DataLoader(Files(damaged), 120, decode=decoder, on_error="skip", max_errors=120)
    assert [labels.tolist() for _, labels in loader] == [sound]


@every_backend
@pytest.mark.parametrize(
    ("bad", "workers"), [*((bad, 0) for bad in BAD), ("empty", 2), ("bad past its header", 2)]
)
def test_a_bad_file_raises_at_its_turn_with_its_index_and_path(tmp_path, backend, bad, workers):
    folder = folder_with(tmp_path, BAD[bad], backend)
    with DataLoader(folder, 3, num_workers=workers, decode=True) as loader:
        batches = iter(loader)
        first, labels = next(batches)
        assert labels.tolist() == [0, 1, 2]
        with pytest.raises(OSError) as caught:
            next(batches)
        assert f"sample 4 ({folder.samples[4][0]})" in str(caught.value)
        assert_same(list(batches), [[first, torch.tensor([6, 7, 8])]])


@every_backend
@early_and_late
def test_the_index_is_right_for_a_dataset_that_loads_whole_batches(backend, bad):
    class Batched(Files):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    dataset = Batched([JPEG, JPEG, BAD[bad]], ImageDecoder(backend=backend))
    with pytest.raises(OSError, match="cannot decode sample 2:"):
        list(DataLoader(dataset, 3, decode=True))


@every_backend
@early_and_late
@pytest.mark.parametrize("workers", [0, 2])
def test_skip(tmp_path, backend, bad, workers):
    folder = folder_with(tmp_path, BAD[bad], backend, places=(1, 3, 4, 5))
    with DataLoader(folder, 3, num_workers=workers, decode=True, on_error="skip") as loader:
        assert [(len(x), y.tolist()) for x, y in loader] == [(2, [0, 2]), (3, [6, 7, 8])]


@every_backend
@early_and_late
@pytest.mark.parametrize("workers", [0, 2])
def test_replace_keeps_each_image_with_its_label(backend, bad, workers):
    contents = [encode(files.noise(20, 20, seed)) for seed in range(9)]
    contents[1] = contents[3] = contents[5] = BAD[bad]
    decoder = ImageDecoder(backend=backend)
    loader = DataLoader(Files(contents), 3, num_workers=workers, decode=decoder, on_error="replace")
    batches = list(loader)
    assert [len(images) for images, _ in batches] == [3, 3, 3]
    assert {int(label) for _, labels in batches for label in labels} == {0, 2, 4, 6, 7, 8}
    for images, labels in batches:
        assert_same(list(images), rgb(contents[label] for label in labels))


@every_backend
@early_and_late
def test_bad_files_count_towards_max_errors(tmp_path, backend, bad):
    folder = folder_with(tmp_path, BAD[bad], backend, places=(1, 7))
    with pytest.raises(OSError) as caught:
        list(DataLoader(folder, 3, decode=True, on_error="skip", max_errors=1))
    assert "sample 7" in story(caught.value)
    assert "max_errors=1" in story(caught.value)


@early_and_late
def test_a_bad_file_in_front_of_an_unknown_step(bad):
    transform = v1.Compose([v1.CenterCrop(20), v1.Lambda(lambda image: image)])
    loader = DataLoader(Files([JPEG, BAD[bad], JPEG]), 3, decode=transform, on_error="skip")
    assert [labels.tolist() for _, labels in loader] == [[0, 2]]


@every_backend
@pytest.mark.parametrize(("side", "options"), [(64, {"max_pixels": 4095}), (60000, {})])
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, backend, side, options):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    decoder = ImageDecoder(backend=backend, **options)
    with pytest.raises(Image.DecompressionBombError, match="sample 0"):
        list(DataLoader(Files([claiming(side, side)]), decode=decoder))


def test_what_is_no_file_at_all(tmp_path):
    with pytest.raises(TypeError, match="sample 0 should be encoded bytes, a path or a PIL image"):
        list(DataLoader(Files([3.5]), decode=ImageDecoder()))
    with pytest.raises(FileNotFoundError) as caught:
        list(DataLoader(Files([tmp_path / "gone.jpg"]), decode=ImageDecoder()))
    assert "gone.jpg" in story(caught.value)
    assert "sample 0" in story(caught.value)
