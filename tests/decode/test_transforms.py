"""Recipes that people really use, steps that the decoder does not know, and the kernels."""

import itertools

import image_files as files
import pytest
import torch
from image_files import COLOUR, GEOMETRIC, MEAN, STD, Files, assert_close, epoch, every_backend
from PIL import Image
from torch.utils import data
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional, v2

from headrace import DataLoader, ImageDecoder
from headrace._decode import colour, execute, jpegs, ops
from headrace._decode.draws import Draws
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


UNKNOWN = {
    "Lambda": v1.Lambda(lambda image: image.rotate(90)),
    "RandAugment": v1.RandAugment(),
    "TrivialAugmentWide": v2.TrivialAugmentWide(),
    "Corner": Corner(30),
    "Resize": v1.Resize(20, v1.InterpolationMode.LANCZOS),
    "RandomApply(RandomRotation)": v1.RandomApply([v1.RandomRotation(30)]),
}


def around(step):
    return v1.Compose([v1.RandomCrop(40), step, v1.RandomHorizontalFlip(), *FINISH])


@every_backend
@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_step_runs_in_its_place(backend, name):
    compare(around(UNKNOWN[name]), backend, tolerance=0)


@pytest.mark.parametrize("name", UNKNOWN)
def test_explain_and_strict_name_an_unknown_step(name):
    decoder = ImageDecoder(around(UNKNOWN[name]), backend="dali")
    assert decoder.explain().splitlines() == [
        "decode: worker, with DALI",
        "RandomCrop: worker",
        f"{name}: worker, by its own code (not a known step)",
        *(f"{step}: stage" for step in ("RandomHorizontalFlip", "ToTensor", "Normalize")),
    ]
    assert f"{name}: worker" in DataLoader(Files(JPEGS), decode=decoder).explain()
    with pytest.raises(ValueError, match="would run in the workers") as caught:
        ImageDecoder(around(UNKNOWN[name]), strict=True)
    assert name in str(caught.value)


@every_backend
def test_an_unknown_step_gets_the_type_that_it_expects(backend):
    seen = []

    def note(image):
        seen.append(Image.Image if isinstance(image, Image.Image) else (type(image), image.dtype))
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


@pytest.mark.parametrize("way", ["cpu", "floats", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resizes_match_pillow_at_extreme_sizes(monkeypatch, way, mode):
    if way == "floats":  # the GPU's code, on the CPU
        monkeypatch.setattr(ops, "resize_bytes", lambda x, _, *to: ops.resize_as_floats(x, *to))
    shapes = [(1, 1), (1, 7), (7, 1), (4, 2), (2, 5), (33, 50), (2000, 3), (3, 2000)]
    for old, new in itertools.product(shapes, shapes):
        if max(old[0], new[0]) == max(old[1], new[1]) == 2000:
            continue  # it would pass through 2000x2000
        image = files.noise(*old)
        theirs = image.resize(new[::-1], Image.Resampling[mode.upper()])
        pixels = functional.pil_to_tensor(image).to("cuda" if way == "cuda" else "cpu")
        ours = execute.run_one(pixels, [ops.Op(ops.resize, (new, mode))])
        assert files.distance(ours, functional.pil_to_tensor(theirs)) <= GEOMETRIC, (old, new)


@every_backend
def test_grayscale_of_a_grey_tensor(backend):
    for version in (v1, v2):
        steps = [v1.CenterCrop(9), v1.Grayscale(), v1.ToTensor(), version.Grayscale(3)]
        compare(v1.Compose(steps), backend)


@pytest.mark.parametrize("shape", [(1500, 16), (1500, 48), (1, 1500), (192, 288), (95, 97)])
def test_dalis_resize_is_close_enough_at_the_least_size_that_it_is_given(monkeypatch, shape):
    monkeypatch.setattr(ops, "interpolate", None)  # so that only DALI can have resized
    transform = v1.Compose([v1.Resize([jpegs._LEAST_DALI_SIDE] * 2), *FINISH])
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
        assert files.distance(colour.hue(source[None].to(device), [shift], pil)[0], expected) < 0.05


@devices
@pytest.mark.parametrize("name", COLOUR_RECIPES)
def test_a_batch_together_equals_its_images_one_by_one(device, name):
    plan = ImageDecoder(RECIPES[name], backend="pillow")._plan
    draws = Draws(torch.Generator().manual_seed(0))
    images = [plan.apply(plan.open(file, "image"), draws, None) for file in JPEGS * 4]
    expected = torch.stack([execute.run_one(image.source, image.program) for image in images])
    batch = torch.stack([image.source for image in images]).to(device)
    together = execute.run_together(batch, [image.program for image in images])
    assert files.distance(together, expected, 1 / max(STD)) < 0.05


def test_autocast_changes_nothing():
    decoder = ImageDecoder(v1.Compose([v1.CenterCrop(9), *FINISH, v1.GaussianBlur(3, 1)]))
    with torch.autocast("cpu"):
        inside = decoder.run(images=JPEGS)
    assert_same(inside, decoder.run(images=JPEGS))
