"""Boxes, masks and keypoints move with their image, exactly as under torch."""

import image_files as files
import pytest
import torch
from image_files import Files, assert_like, epoch
from PIL import Image, JpegImagePlugin
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder
from headrace.collate import as_list
from support import needs_cuda

pytestmark = [files.dali_must_work, pytest.mark.filterwarnings("ignore:decode found nothing")]
devices = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
JPEGS = [files.encode(files.blobs(50 + 9 * n, 90 - 5 * n, n)) for n in range(6)]
FINISH = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
PUT_OFF = {
    "crop": [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), *FINISH],
    "tensors first": [v2.ToImage(), v2.RandomResizedCrop(32), v2.RandomVerticalFlip(), FINISH[1]],
    "many sizes": [v2.RandomShortestSize([30, 40]), v2.RandomHorizontalFlip(), *FINISH],
    "jitter": [
        v2.ToImage(),
        v2.ScaleJitter((40, 40)),
        v2.CenterCrop(30),
        FINISH[1],
        v2.Normalize([0.5], [1]),
    ],
    "turned": [v2.RandomRotation(30), v2.ColorJitter(0.3, 0.3), v2.Pad(3), *FINISH],
}
SSD = [v2.ToImage(), v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop()]
COLOURS = {tv_tensors.Image: (200, 9, 90), "others": 0}
COLOURS |= dict.fromkeys([Image.Image, JpegImagePlugin.JpegImageFile], (9, 200, 90))
TYPES = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
BY_TYPE = [v2.RandomRotation(30, fill=COLOURS), v2.ToImage(), v2.RandomZoomOut(COLOURS, p=1)]
PUT_OFF["dtypes by type"] = [v2.ToImage(), v2.ToDtype(TYPES, scale=True)]
STEPS = PUT_OFF | {
    "fills by type": [*BY_TYPE, v2.ToDtype(TYPES | {tv_tensors.Image: torch.int16})],
    "SSD": [*SSD, v2.SanitizeBoundingBoxes(), FINISH[1]],
}


def target_for(file):
    width, height = files.open_rgb(file).size
    boxes = [[2, 3, 20, 30], [10, 10, width, height]]
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width)),
        "masks": tv_tensors.Mask(torch.arange(2 * height * width).view(2, height, width).byte()),
        "labels": torch.tensor([1, 2]),
    }
    if hasattr(tv_tensors, "KeyPoints"):
        target["points"] = tv_tensors.KeyPoints([[5, 6], [20, 9]], canvas_size=(height, width))
    return target


TARGETS = {file: target_for(file) for file in JPEGS}


@devices
@pytest.mark.parametrize("name", STEPS)
def test_a_dataset_with_a_joint_transform(device, name):
    transform = v2.Compose(STEPS[name])
    dataset = Files(JPEGS, lambda file: transform(files.open_rgb(file), TARGETS[file]))
    loader = DataLoader(dataset, 3, collate_fn=as_list, decode=True, device=device)
    assert_like(epoch(loader), epoch(data.DataLoader(dataset, 3, collate_fn=as_list)))
    assert ("needs the pixels" in loader.explain()) == (name not in PUT_OFF)


@pytest.mark.parametrize("backend", ["auto", "dali"])
def test_a_decoder_takes_targets(backend):
    transform = v2.Compose(STEPS["many sizes"])
    decoder = ImageDecoder(transform, backend=backend)
    dataset = Files(JPEGS, lambda file: decoder(file, TARGETS[file]))
    theirs = epoch(data.DataLoader(dataset, 3, collate_fn=as_list))
    assert_like(epoch(DataLoader(dataset, 3, collate_fn=as_list, decode=True)), theirs)


@pytest.mark.parametrize("name", STEPS)
def test_what_lies_beside_a_field_moves_with_it(name):
    transform = v2.Compose(STEPS[name])
    rows = [{"image": file, **TARGETS[file]} for file in JPEGS]
    loader = DataLoader(rows, 6, collate_fn=as_list, decode=ImageDecoder(transform, field="image"))
    opened = Files(rows, lambda row: transform(row | {"image": files.open_rgb(row["image"])}))
    theirs = epoch(data.DataLoader(opened, 6, collate_fn=lambda batch: [row for row, _ in batch]))
    assert_like(epoch(loader), theirs)


def test_a_tensor_in_front_of_the_field_is_not_taken_for_the_image():
    steps = [v2.RandomHorizontalFlip(1), v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
    rows = [{"label": torch.tensor(7), "image": file, **TARGETS[file]} for file in JPEGS[:1]]
    (batch,) = DataLoader(rows, decode=ImageDecoder(v2.Compose(steps), field="image"))
    assert_like(batch["label"], torch.tensor([7]))
    assert_like(batch["image"][0], v2.Compose(steps)(files.open_rgb(JPEGS[0])))


def test_a_step_that_would_leave_them_behind_is_refused():
    rows = [(file, TARGETS[file]) for file in JPEGS]
    with pytest.raises(TypeError, match=r"CenterCrop takes only the image.*BoundingBoxes and Mask"):
        list(DataLoader(rows, decode=v1.Compose([v1.CenterCrop(9), v1.ToTensor()])))
    images, target = next(
        iter(DataLoader(rows, decode=v1.Compose([v1.Grayscale(), v1.ToTensor()])))
    )
    assert images.shape[-2:] == target["masks"].shape[-2:]
