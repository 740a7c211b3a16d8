"""Image files and datasets for the decode stage's tests. Spawned workers import this module."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors

BACKENDS = ["auto", "dali", "pillow"]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The promised mean distance from torch's loader, in levels of 255.
GEOMETRIC, COLOUR = 0.5, 2.5
# The same for a whole batch, after steps that can magnify a difference.
AUGMENTED = 1.0

every_backend = pytest.mark.parametrize("backend", BACKENDS)
# Pillow steps in when DALI fails, with the right pixels: a broken graph would pass every test.
dali_must_work = pytest.mark.filterwarnings("error:DALI failed")


def noise(height, width, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def speckles(height, width, seed=0):
    """Noise at full contrast, the worst case for a resize."""
    return noise(height, width, seed).point(lambda level: 255 * (level > 127))


def blobs(height, width, seed=0):
    """Smooth, like most of a photograph."""
    return noise(6, 6, seed).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def commented(jpeg, number):
    """The same image in other bytes."""
    return jpeg[:2] + b"\xff\xfe\x00\x0a" + b"%08d" % number + jpeg[2:]


def open_rgb(source):
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source).convert("RGB")


def jpegs(count, height=40, width=48):
    return [encode(blobs(height + seed, width, seed)) for seed in range(count)]


def bad_past_its_header():
    """A JPEG that opens and ends properly, but whose Huffman table no decoder accepts."""
    data = bytearray(encode(blobs(40, 48)))
    counts = data.index(b"\xff\xc4") + 5
    data[counts : counts + 3] = b"\x06\x00\x00"  # six codes of one bit
    return bytes(data)


def write_folder(root, files):
    """An `ImageFolder` of two classes, in which sample n is `files[n]`."""
    for number, data in enumerate(files):
        path = Path(root, "ab"[2 * number >= len(files)], f"{number:03}.JPEG")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return root


def recipe(size=24, version=v1):
    steps = version.RandomResizedCrop(size), version.RandomHorizontalFlip()
    return version.Compose([*steps, v1.ToTensor(), version.Normalize(MEAN, STD)])


class Files(Dataset):
    """Yields (file, index), with the file passed through `transform` if there is one."""

    def __init__(self, files, transform=None):
        self.files = files
        self.transform = transform

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        return file if self.transform is None else self.transform(file), index


def with_pillow(files, transform):
    """The dataset that a user of torch's loader would write."""
    return Files(files, v1.Compose([open_rgb, transform]))


def epoch(loader, seed=0):
    torch.manual_seed(seed)
    return list(loader)


def distance(ours, theirs, unit=None):
    """The largest mean difference of any one image, in levels. `unit` is the value of white."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    unit = unit or (1 if theirs.is_floating_point() else 255)
    difference = (ours.cpu().double() - theirs.double()).abs() * 255 / unit
    return difference.mean((-3, -2, -1)).max().item()


def assert_close(ours, theirs, tolerance=GEOMETRIC):
    """Two epochs of (images, labels). Differences are measured with `Normalize` undone."""
    assert len(ours) == len(theirs) > 0
    for (images, labels), (expected, expected_labels) in zip(ours, theirs, strict=True):
        assert torch.equal(labels.cpu(), expected_labels)
        assert images.shape == expected.shape
        scale = torch.tensor(STD)[:, None, None]
        assert distance(images.cpu() * scale, expected * scale) <= tolerance


def assert_like(ours, theirs, tolerance=GEOMETRIC):
    """The same structure and types. Images are close, and everything else is equal."""
    assert type(ours) is type(theirs)
    if isinstance(theirs, Image.Image):
        assert_like(*map(v1.functional.pil_to_tensor, (ours, theirs)), tolerance)
    elif isinstance(theirs, torch.Tensor):
        assert vars(ours) == vars(theirs)
        if theirs.ndim < 3 or not theirs.numel() or isinstance(theirs, tv_tensors.Mask):
            assert torch.equal(ours.cpu(), theirs)
        else:
            is_normalized = theirs.min() < 0
            assert distance(ours, theirs, 1 / min(STD) if is_normalized else None) <= tolerance
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs)
        assert_like(list(ours.values()), list(theirs.values()), tolerance)
    elif isinstance(theirs, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            assert_like(mine, other, tolerance)
    else:
        assert ours == theirs
