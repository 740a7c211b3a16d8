"""Recipes that people really use, steps that the decoder does not know, and the kernels."""

import image_files as files
import numpy as np
import pytest
import torch
from image_files import COLOUR, GEOMETRIC, MEAN, STD, Files, assert_close, epoch, every_backend
from PIL import Image, ImageFilter
from torch.utils import data
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

from headrace import DataLoader, ImageDecoder
from headrace._images import resizing
from headrace._images.kernels import colour
from headrace._images.run import stage
from support import SHARED_IMAGES, assert_same, needs_cuda, needs_shared_images

pytestmark = files.dali_must_work
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
JPEGS = [
    files.encode(paint(*shape), quality=95)
    for paint in (files.blobs, files.speckles)
    for shape in ((150, 200), (260, 130), (97, 97))
]
FINISH = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
FINISH_V2 = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


def simclr(version, finish):
    jitter = version.RandomApply([version.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
    steps = [version.RandomResizedCrop(96), version.RandomHorizontalFlip(), jitter]
    steps += [version.RandomGrayscale(0.3), version.RandomApply([version.GaussianBlur(9)])]
    return version.Compose([*steps, *finish, version.RandomErasing(value="random")])


GEOMETRIC_RECIPES = {
    "train": files.recipe(224),
    "train v2": v2.Compose([v2.RandomResizedCrop(96), v2.RandomVerticalFlip(), *FINISH_V2]),
    "evaluate": v1.Compose([v1.Resize(256), v1.CenterCrop(224), *FINISH]),
    "cifar": v1.Compose([v1.Resize((32, 32)), v1.RandomCrop(32, 4), *FINISH]),
    "bilinear preset": models.ResNet50_Weights.DEFAULT.transforms(),
    "bicubic preset": models.EfficientNet_B0_Weights.DEFAULT.transforms(),
}
COLOUR_RECIPES = {"simclr": simclr(v1, FINISH), "simclr v2": simclr(v2, FINISH_V2)}
RECIPES = GEOMETRIC_RECIPES | COLOUR_RECIPES


def compare(transform, backend, tolerance=GEOMETRIC, sources=JPEGS, device=None, **options):
    theirs = epoch(data.DataLoader(files.with_pillow(sources, transform), 4, **options))
    decoder = ImageDecoder(transform, backend=backend)
    ours = epoch(DataLoader(Files(sources), 4, decode=decoder, device=device, **options))
    assert_close(ours, theirs, tolerance)


@every_backend
@devices
@pytest.mark.parametrize("name", RECIPES)
def test_recipes(backend, device, name):
    ImageDecoder(RECIPES[name], strict=True)
    compare(RECIPES[name], backend, COLOUR if name in COLOUR_RECIPES else GEOMETRIC, device=device)


@every_backend
def test_workers_draw_what_torchs_workers_draw(backend):
    compare(RECIPES["simclr"], backend, COLOUR, JPEGS * 2, num_workers=2, shuffle=True)


@needs_shared_images
@devices
@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_photographs(name, device):
    root = SHARED_IMAGES / "imagenet"
    theirs = epoch(data.DataLoader(ImageFolder(root, RECIPES[name]), 16))
    for backend in files.BACKENDS:
        folder = ImageFolder(root, ImageDecoder(RECIPES[name], backend=backend))
        assert_close(epoch(DataLoader(folder, 16, decode=True, device=device)), theirs)


class Corner(v1.CenterCrop):
    def forward(self, image):
        return functional.crop(image, 0, 0, *self.size)


PUT_OFF = {
    "Lambda": v1.Lambda(lambda image: image.rotate(90)),
    "Corner": Corner(30),
    "Resize": v1.Resize(20, v1.InterpolationMode.LANCZOS),
    "RandomApply(RandomRotation)": v1.RandomApply([v1.RandomRotation(30)]),
}
LOOKING = {
    "Lambda": v1.Lambda(lambda image: image.filter(ImageFilter.MedianFilter)),
    "RandomPerspective": v2.RandomPerspective(p=1),
    "RandomApply(AugMix)": v1.RandomApply([v1.AugMix()], 1),
}


def around(step):
    return v1.Compose([v1.RandomCrop(40), step, v1.RandomHorizontalFlip(), *FINISH])


@every_backend
@pytest.mark.parametrize("name", LOOKING)
def test_a_step_that_needs_pixels_runs_in_its_place(backend, name):
    compare(around(LOOKING[name]), backend, tolerance=0)


@every_backend
@pytest.mark.parametrize("name", PUT_OFF)
def test_a_step_that_is_written_with_pillow_is_put_off(backend, name):
    compare(around(PUT_OFF[name]), backend, tolerance=GEOMETRIC if name == "Resize" else 0)
    decoder = ImageDecoder(around(PUT_OFF[name]), backend="dali", strict=True)
    assert "worker" not in decoder.explain()


@pytest.mark.parametrize("name", LOOKING)
def test_explain_and_strict_name_a_step_that_needs_pixels(name):
    decoder = ImageDecoder(transform := around(LOOKING[name]), backend="dali")
    name = {"Lambda": "<lambda> (test_transforms.py:", "RandomApply(AugMix)": "AugMix"}.get(
        name, name
    )
    lines = decoder.explain().splitlines()
    assert lines[0] == "decode: worker, with Pillow (32 images)"
    assert "normalize: stage (32 images)" in lines
    assert lines[-1].startswith(f"early, because {name}")
    assert f"early, because {name}" in DataLoader(Files(JPEGS), decode=decoder).explain()
    with pytest.raises(ValueError, match="would run in the workers") as caught:
        ImageDecoder(transform, strict=True)
    assert name in str(caught.value)


def test_strict_also_catches_a_step_that_looks_at_only_some_images():
    def sometimes(image):
        return image.filter(ImageFilter.MedianFilter) if image.width == 130 else image

    decoder = ImageDecoder(v1.Compose([sometimes, v1.CenterCrop(9)]), strict=True)
    with pytest.raises(ValueError, match=r"sometimes \(.*\) would run in the workers"):
        list(DataLoader(Files(JPEGS), 2, decode=decoder))


@every_backend
def test_an_unknown_step_gets_the_type_that_it_expects(backend):
    seen = []

    def note(image):
        kinds = Image.Image, tv_tensors.Image, torch.Tensor
        kind = next(kind for kind in kinds if isinstance(image, kind))
        seen.append(kind if kind is Image.Image else (kind, image.dtype))
        return image

    steps = [note, v2.CenterCrop(9), note, v2.PILToTensor(), note, *FINISH_V2, note]
    next(iter(DataLoader(Files(JPEGS), decode=ImageDecoder(v2.Compose(steps), backend=backend))))
    bytes_, floats = (torch.Tensor, torch.uint8), (tv_tensors.Image, torch.float32)
    assert seen == [Image.Image, Image.Image, bytes_, floats]


@every_backend
def test_an_unknown_step_may_return_several_images(backend):
    stack = v1.Lambda(lambda crops: torch.stack(crops))
    compare(v1.Compose([*FINISH, v1.FiveCrop(8), stack]), backend, tolerance=0)


@pytest.mark.parametrize(
    "steps", [[v1.RandomCrop(500)], [v1.Normalize(MEAN, STD)], [v1.ToTensor(), v1.ToTensor()]]
)
def test_what_torchvision_refuses_gets_its_error(steps):
    with pytest.raises((TypeError, ValueError)) as theirs:
        v1.Compose(steps)(files.open_rgb(JPEGS[0]))
    with pytest.raises(theirs.type) as ours:
        list(DataLoader(Files(JPEGS), decode=v1.Compose(steps)))
    assert str(ours.value).split("Got")[0] == str(theirs.value).split("Got")[0]


@pytest.mark.parametrize("backend", ["auto", "dali"])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "lanczos"])
def test_resizes_match_pillow_at_extreme_sizes(backend, mode):
    shapes = [(1, 1), (1, 7), (7, 1), (4, 2), (2, 5), (33, 50), (2000, 3), (3, 2000)]
    step = v1.Resize((1, 1), v1.InterpolationMode(mode))
    decoder = ImageDecoder(step, backend=backend)
    for new in shapes:
        step.size = new
        # Others would pass through 2000x2000.
        olds = [old for old in shapes if min(max(old[0], new[0]), max(old[1], new[1])) < 2000]
        sources = [files.encode(files.noise(*old), quality=95) for old in olds]
        theirs = [functional.pil_to_tensor(step(files.open_rgb(file))) for file in sources]
        assert files.distance(decoder.run(images=sources), torch.stack(theirs)) <= GEOMETRIC, new


@every_backend
def test_grayscale_of_a_grey_tensor(backend):
    for version in (v1, v2):
        steps = [v1.CenterCrop(9), v1.Grayscale(), v1.ToTensor(), version.Grayscale(3)]
        compare(v1.Compose(steps), backend)


@pytest.mark.parametrize("shape", [(1500, 16), (1500, 48), (1, 1500), (192, 288), (95, 97)])
def test_dalis_resize_is_close_on_noise(monkeypatch, shape):
    monkeypatch.setattr(stage, "_CHECKED_IMAGES", 0)
    monkeypatch.setattr(resizing, "interpolate", None)  # so that only DALI can have resized
    transform = v1.Compose([v1.Resize((96, 96)), *FINISH])
    sources = [files.encode(files.speckles(*shape, n), quality=95, subsampling=0) for n in range(8)]
    compare(transform, "dali", sources=sources)


@pytest.mark.parametrize("after", [v1.RandomCrop((96, 1)), v1.Pad(60, padding_mode="edge")])
def test_steps_that_dwell_on_the_edge_of_a_resized_image(after):
    sources = [files.encode(files.speckles(400, 400), quality=95)] * 24
    compare(v1.Compose([v1.Resize(96), after, *FINISH]), "dali", sources=sources)


@devices
@pytest.mark.parametrize("shift", [-0.5, -0.1, -0.002, 0, 0.03, 0.5])
def test_hue(device, shift):
    image = files.noise(100, 100)
    image.paste((7, 7, 7), (0, 0, 9, 9))
    image.paste(files.speckles(9, 9), (9, 9))
    pixels = functional.pil_to_tensor(image)
    cases = [(pixels, True, functional.pil_to_tensor(functional.adjust_hue(image, shift)))]
    cases += [(each, False, functional.adjust_hue(each, shift)) for each in (pixels, pixels / 255)]
    for source, pil, expected in cases:
        shifts = torch.tensor([shift], dtype=torch.float64, device=device)
        shifted = colour.hue.run(source[None].to(device), shifts, pil)
        assert files.distance(shifted[0], expected) < 0.05


@pytest.mark.parametrize("shift", [-0.37, 0.1])
def test_hue_rounds_every_colour_as_pillow_does(shift):
    levels = np.arange(0, 256, 3, dtype=np.uint8)
    image = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(86, -1, 3))
    expected = functional.pil_to_tensor(functional.adjust_hue(image, shift))
    shifts = torch.tensor([shift], dtype=torch.float64)
    shifted = colour.hue.run(functional.pil_to_tensor(image)[None], shifts, True)
    difference = (shifted[0].int() - expected).abs()
    assert difference.max() <= 1 and difference.count_nonzero() < difference.numel() / 1000


@devices
@pytest.mark.parametrize("name", COLOUR_RECIPES)
def test_a_batch_together_equals_its_images_one_by_one(device, name):
    decoder = ImageDecoder(RECIPES[name], backend="dali", device=device)
    torch.manual_seed(0)
    expected = torch.cat([decoder.run(images=[file]).cpu() for file in JPEGS * 2])
    torch.manual_seed(0)
    assert files.distance(decoder.run(images=JPEGS * 2), expected, 1 / max(STD)) < 0.05


def test_autocast_changes_nothing():
    decoder = ImageDecoder(v1.Compose([v1.CenterCrop(9), *FINISH, v1.GaussianBlur(3, 1)]))
    with torch.autocast("cpu"):
        inside = decoder.run(images=JPEGS)
    assert_same(inside, decoder.run(images=JPEGS))
