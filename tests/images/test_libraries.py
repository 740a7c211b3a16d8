"""The datasets and transforms of other libraries, unchanged, with `decode=True`."""

import random

import image_files as files
import numpy as np
import pytest
import torch
from image_files import MEAN, STD, assert_like, recipe
from PIL import Image, ImageFilter, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder
from support import needs_cuda

pytestmark = files.dali_must_work
devices = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
JPEGS = [files.encode(files.blobs(70 + 3 * n, 90, n), quality=95) for n in range(8)]
FINISH = [v1.ToTensor(), v1.Normalize(MEAN, STD)]


def epoch(loader):
    random.seed(0)
    np.random.seed(0)
    return files.epoch(loader)


def compare(dataset, batch_size=4, device=None, **options):
    """Every image must have been put off until its batch."""
    theirs = epoch(data.DataLoader(dataset, batch_size, **options))
    loader = DataLoader(dataset, batch_size, decode=True, device=device, **options)
    assert_like(epoch(loader), theirs)
    assert "with DALI" in loader.explain()
    assert "needs the pixels" not in loader.explain()


@devices
@pytest.mark.parametrize("training", [False, True])
def test_timms_dataset(tmp_path, device, training):
    timm_data = pytest.importorskip("timm.data")
    transform = timm_data.create_transform(32, is_training=training, color_jitter=None)
    compare(
        timm_data.ImageDataset(str(files.write_folder(tmp_path, JPEGS)), transform=transform),
        device=device,
    )


@pytest.mark.parametrize("training", [False, True])
def test_open_clips_transform(training):
    transform = pytest.importorskip("open_clip").image_transform(32, is_train=training)
    compare(files.with_pillow(JPEGS, transform), num_workers=1)


@devices
@pytest.mark.parametrize("streaming", [False, True])
def test_a_hugging_face_column_with_every_exif_rotation(device, streaming):
    datasets = pytest.importorskip("datasets")
    turned = []
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        turned.append(files.encode(files.blobs(40, 60, orientation), exif=exif))
    table = datasets.Dataset.from_dict({"image": turned}).cast_column("image", datasets.Image())
    if streaming:
        table = table.to_iterable_dataset().map(lambda row: {"image": recipe()(row["image"])})
    else:
        table = table.with_transform(lambda rows: {"image": [*map(recipe(), rows["image"])]})
    compare(table, device=device)


@pytest.mark.parametrize("batched", [False, True])
def test_webdatasets_decoding(tmp_path, batched):
    wds = pytest.importorskip("webdataset")
    with wds.TarWriter(str(tmp_path / "0.tar")) as shard:
        for number, file in enumerate(JPEGS):
            shard.write({"__key__": str(number), "jpg": file, "cls": number})
    stream = wds.WebDataset(str(tmp_path / "0.tar"), shardshuffle=False).decode("pil")
    stream = stream.to_tuple("jpg", "cls").map_tuple(recipe(), int)
    if not batched:
        return compare(stream, num_workers=1)
    theirs = epoch(data.DataLoader(stream.batched(4), None))
    assert_like(epoch(DataLoader(stream.batched(4), None, decode=True)), theirs)


def sometimes(chance, function):
    """As DINO writes its blur and its solarisation."""
    return v1.Lambda(lambda image: function(image) if random.random() < chance else image)


def dino():
    jitter = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)
    blur = sometimes(
        0.7, lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
    )
    crop = v1.RandomResizedCrop(48, interpolation=v1.InterpolationMode.BICUBIC)
    return v1.Compose(
        [crop, jitter, v1.RandomGrayscale(0.2), blur, sometimes(0.3, ImageOps.solarize), *FINISH]
    )


def timm(policy):
    options = {
        "auto_augment": policy,
        "re_prob": 0.5,
        "re_mode": "pixel",
        "interpolation": "random",
    }
    return pytest.importorskip("timm.data").create_transform(48, is_training=True, **options)


def reference(version, name, mode="bilinear", **options):
    """Torchvision's reference recipe for classification."""
    if name != "RandomSolarize":
        options["interpolation"] = v1.InterpolationMode(mode)
    steps = [version.RandomResizedCrop(48), version.RandomHorizontalFlip()]
    steps += [getattr(version, name)(**options), version.PILToTensor()]
    steps += [version.ConvertImageDtype(torch.float32), version.Normalize(MEAN, STD)]
    return version.Compose([*steps, version.RandomErasing(0.3)])


AUGMENTATIONS = {
    "DINO": dino,
    "timm's RandAugment": lambda: timm("rand-m9-mstd0.5-inc1"),
    "timm's AutoAugment": lambda: timm("original"),
    **{
        f"{label} {name}": lambda version=version, name=name, options=options: reference(
            version, name, **options
        )
        for label, version in [("v1", v1), ("v2", v2)]
        for name, options in {
            "RandAugment": {},
            "TrivialAugmentWide": {},
            "AutoAugment": {"mode": "nearest"},
            "RandomSolarize": {"threshold": 128},
            "RandomRotation": {"degrees": 40, "mode": "nearest", "fill": 90},
            "RandomAffine": {"degrees": 20, "shear": 10, "scale": (0.8, 1.2), "mode": "bicubic"},
        }.items()
    },
}


@pytest.mark.parametrize(
    ("backend", "device"),
    [("auto", None), ("dali", None), pytest.param("auto", "cuda", marks=needs_cuda)],
)
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentations_are_put_off_and_draw_as_their_library_does(name, backend, device):
    transform = AUGMENTATIONS[name]()
    ((theirs, _),) = epoch(data.DataLoader(files.with_pillow(JPEGS * 6, transform), 48))
    state = torch.get_rng_state(), random.getstate()
    decoder = ImageDecoder(transform, backend=backend, strict=True)
    loader = DataLoader(files.Files(JPEGS * 6), 48, decode=decoder, device=device)
    ((ours, _),) = epoch(loader)
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]
    # A threshold can turn a difference of one level into a large one, so the batch is bounded.
    levels = (ours.cpu() - theirs).abs() * torch.tensor(STD)[:, None, None] * 255
    assert levels.mean() <= files.AUGMENTED
    assert levels.mean((1, 2, 3)).max() <= 10
    if backend == "dali" or device:
        assert "worker," not in loader.explain()
