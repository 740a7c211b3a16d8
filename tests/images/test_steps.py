"""Steps run their own code, so whatever a user has done to one counts as it does under torch."""

import inspect
import io
import pickle

import image_files as files
import numpy as np
import pytest
import torch
from image_files import MEAN, STD, Files, assert_like, epoch
from PIL import Image, ImageEnhance, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional, v2
from torchvision.transforms.functional import normalize, resized_crop, to_tensor

from headrace import DataLoader
from headrace._images.record import hooks, shortcuts
from support import ROOT, assert_same, needs_cuda, run_python

pytestmark = [files.dali_must_work, pytest.mark.filterwarnings("ignore:decode found nothing")]
devices = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
JPEGS = files.jpegs(4)
FLOATS = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def both(transform, sources=JPEGS, device=None, size=1):
    dataset = Files(sources, lambda file: transform(files.open_rgb(file)))
    loader = DataLoader(dataset, size, decode=True, device=device)
    return epoch(loader), epoch(data.DataLoader(dataset, size)), loader.explain()


def assert_exact(transform, sources=JPEGS):
    ours, theirs, explained = both(transform, sources)
    assert_same(ours, theirs)
    return explained


def test_every_hook_fits_the_installed_libraries():
    DataLoader(JPEGS, decode=True)
    assert hooks.unhooked == []
    assert list(inspect.signature(to_tensor).parameters) == ["pic"]
    assert pickle.loads(pickle.dumps(to_tensor)) is functional.to_tensor


def test_a_function_that_was_replaced_before_the_first_loader_is_left_alone():
    script = """
        import functools, torch, image_files as files
        from PIL import Image
        from torchvision import transforms
        import headrace

        crop = Image.Image.crop
        Image.Image.crop = functools.wraps(crop)(lambda image, box: crop(image, (0, 0, 9, 9)))
        transforms.functional.to_tensor = lambda pic: torch.tensor(pic.size)
        steps = transforms.Compose([transforms.CenterCrop(20), transforms.ToTensor()])
        dataset = files.with_pillow(files.jpegs(1), steps)
        print(next(iter(headrace.DataLoader(dataset, decode=True)))[0].tolist())
    """
    assert run_python(script, cwd=ROOT / "tests" / "helpers").stdout == "[[9, 9]]\n"


@pytest.mark.parametrize("on_class", [False, True])
def test_a_replaced_get_params(monkeypatch, on_class):
    DataLoader(JPEGS, decode=True)
    crop = v1.RandomResizedCrop(8)
    corner = staticmethod(lambda *_: (0, 0, 8, 8))
    monkeypatch.setattr(type(crop) if on_class else crop, "get_params", corner)
    assert "needs the pixels" not in assert_exact(v1.Compose([crop, v1.ToTensor()]))


@pytest.mark.parametrize("scale", [(0.08, 1), (0.9, 1), (1, 1)])
@pytest.mark.parametrize("ratio", [(3 / 4, 4 / 3), (1, 1), (3, 4)])
def test_the_quick_box_is_the_librarys_own(monkeypatch, scale, ratio):
    boxes, quick = [], shortcuts.resized_crop_box
    monkeypatch.setattr(shortcuts, "resized_crop_box", lambda *a: boxes.append(1) or quick(*a))
    assert_exact(lambda image: v1.RandomResizedCrop.get_params(image, scale, ratio), JPEGS * 9)
    assert len(boxes) >= 36


@pytest.mark.parametrize(
    "step",
    [
        v1.Compose([v1.RandomCrop((20, 48)), v1.RandomCrop(9), v1.ToTensor()]),
        v1.Compose([v1.ToTensor(), v1.RandomErasing(1, value="random")]),
        v1.Compose([v1.ToTensor(), v1.RandomErasing(1, (0.9, 1), value=(0.1, 0.2, 0.3))]),
    ],
)
def test_the_other_quick_draws_are_the_librarys_own(step):
    assert_exact(step, JPEGS * 5)


def test_a_quick_box_that_disagrees_with_the_library_is_not_used(monkeypatch):
    monkeypatch.setattr(shortcuts, "resized_crop_box", lambda *_: (0, 0, 1, 1))
    assert_exact(lambda image: v1.RandomResizedCrop.get_params(image, (0.123, 1), (1, 2)))


def test_forward_hooks_are_called_and_may_change_the_result():
    step, shapes = v1.Normalize(MEAN, STD), []
    step.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    step.register_forward_hook(lambda _, inputs, output: output * 2)
    assert "needs the pixels" not in assert_exact(v1.Compose([v1.ToTensor(), step]))
    assert shapes[:4] == shapes[4:] != []


@devices
@pytest.mark.parametrize(
    "finish",
    [
        lambda image: normalize(to_tensor(image), MEAN, STD),
        lambda image: v2.functional.to_dtype(tv_tensors.Image(image), scale=True),
        lambda image: (functional.pil_to_tensor(image) / 255 - 0.5) * 2,
        lambda image: to_tensor(image).sub_(torch.tensor(MEAN)[:, None, None]).half(),
    ],
)
def test_a_dataset_that_calls_the_functions_itself_is_deferred(finish, device):
    def transform(image):
        return finish(resized_crop(image, 3, 4, 30, 40, [32, 32]))

    ours, theirs, explained = both(transform, device=device, size=4)
    assert_like(ours, theirs)
    assert "with DALI (4 images)" in explained and "needs the pixels" not in explained


@pytest.mark.parametrize("kind", [tv_tensors.Image, torch.Tensor])
def test_a_subclass_finds_its_entry_for_the_inputs_type(kind):
    class ToFloat(v2.ToDtype):
        pass

    first = v2.ToImage() if kind is tv_tensors.Image else v2.PILToTensor()
    steps = v2.Compose([first, ToFloat({kind: torch.float32, "others": None}, scale=True)])
    assert "needs the pixels" not in assert_exact(steps)


@pytest.mark.parametrize(
    "step",
    [
        v1.Pad(2),
        v1.Pad(2, padding_mode="reflect"),
        v1.Grayscale(3),
        v1.Grayscale(),
        v1.GaussianBlur(3),
        v1.RandomRotation(9),
        v1.Resize(20),
        v1.RandomAutocontrast(1),
        v1.RandomAdjustSharpness(2, 1),
        *(
            v1.ColorJitter(**{name: 0.3})
            for name in ("brightness", "contrast", "saturation", "hue")
        ),
    ],
    ids=str,
)
def test_an_image_keeps_its_exif_tag_only_where_it_does_under_torch(step):
    exif = Image.Exif()
    exif[0x0112] = 6
    sources = [files.encode(files.blobs(40, 48), exif=exif)]
    assert_exact(
        lambda image: [str(step(image).info), ImageOps.exif_transpose(step(image)).size], sources
    )


@pytest.mark.parametrize("before", [v1.ToTensor(), FLOATS, v2.Compose([FLOATS, v2.RandomCrop(20)])])
def test_noise_follows_torchs_strides(before):
    assert_exact(v2.Compose([before, v2.GaussianNoise()]))


@pytest.mark.parametrize(
    "fill", [np.uint8(200), np.int64(200), np.float64(200), 200.7, (1, 2.5, 3)]
)
@pytest.mark.parametrize("padding", [2, np.int64(2)])
def test_numpys_numbers(fill, padding):
    assert_exact(v1.Compose([v1.Pad(padding, fill), v1.ToTensor()]))


@pytest.mark.parametrize("version", [v1, v2])
def test_a_tensor_resized_to_one_column_is_torchs(version):
    assert_exact(version.Compose([v1.ToTensor(), version.Resize((20, 1))]))


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("first", [v1.ToTensor(), FLOATS])
def test_steps_in_place_reach_the_tensor_its_aliases_and_its_crops(first, version):
    def transform(image):
        tensor = first(image)
        crop, alias, copy = (
            v1.CenterCrop(20)(tensor),
            tensor.as_subclass(torch.Tensor),
            tensor.clone(),
        )
        version.RandomErasing(1, inplace=True)(tensor)
        version.Normalize(MEAN, STD, inplace=True)(tensor)
        return tensor, crop, alias, copy

    assert_exact(transform)


@pytest.mark.parametrize(
    "write",
    [
        lambda crop: crop.zero_(),
        lambda crop: crop.mul_(2),
        v1.Normalize(MEAN, STD, inplace=True),
        v1.RandomErasing(1, inplace=True),
    ],
)
@pytest.mark.parametrize("first", [v1.ToTensor(), FLOATS])
def test_writing_into_a_crop_reaches_its_tensor(first, write):
    def transform(image):
        tensor = first(image)
        before, other = v2.functional.horizontal_flip(tensor), v2.CenterCrop(30)(tensor)
        write(v2.CenterCrop(20)(tensor))
        return before, other, tensor

    assert_exact(transform)


def test_arguments_that_are_edited_after_the_call_do_not_count():
    def transform(image):
        mean, value, sides = [0.1, 0.2, 0.3], torch.rand(3, 4, 5), [1, 2]
        tensor = normalize(to_tensor(functional.pad(image, sides)), mean, STD)
        tensor[:, :4, :5] = value
        mean[0], sides[0] = 9, 9
        value.zero_()
        return tensor

    assert_exact(transform)
    assert_exact(lambda image: transform(image).square())


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", ["Brightness", "Color", "Contrast", "Sharpness"])
def test_an_enhancer_has_the_degenerate_of_the_image_as_it_was(name, mode):
    def transform(image):
        image = image.convert(mode)
        enhancer = getattr(ImageEnhance, name)(image)
        before = enhancer.enhance(1.5)
        image.paste("white", (0, 0, 30, 30))
        images = before, enhancer.enhance(1.5), enhancer.degenerate
        return [np.array(each) for each in images]

    assert_exact(transform)


def test_a_deferred_values_type_equals_the_plain_one():
    def kinds(file):
        opened = Image.open(io.BytesIO(file))
        image = opened.convert("RGB")
        return [type(opened), type(image), type(to_tensor(image)), type(FLOATS(image))]

    dataset = Files(JPEGS[:1], kinds)
    assert list(DataLoader(dataset, None, decode=True)) == [[*dataset[0]]]
