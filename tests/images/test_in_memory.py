"""Images that are in memory already: CIFAR, MNIST, and a dataset's own `Image.fromarray`."""

import copy

import numpy as np
import pytest
import torch
from image_files import COLOUR, MEAN, STD, Files, assert_like, epoch
from PIL import Image
from released import mix
from torch.utils import data
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder, StatefulDataLoader
from support import assert_same, needs_cuda

COUNT = 22
USUAL = v1.Compose(
    [v1.RandomCrop(12, 4), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.25)]
)
EXACT = {
    "usual": USUAL,
    "bytes": v1.PILToTensor(),
    "v2": v2.Compose([v2.ToImage(), v2.RandomCrop(8), v2.ToDtype(torch.float32)]),
    "in place": v1.Compose(
        [v1.PILToTensor(), v1.RandomErasing(1, inplace=True), v1.RandomVerticalFlip()]
    ),
    # A negative padding is not recorded, so the real function gets the image.
    "declined": v1.Compose([v1.RandomHorizontalFlip(), v1.Pad(-1), v1.ToTensor()]),
    "declined by chance": v1.Compose(
        [v1.ToTensor(), v1.RandomApply([v1.Pad([-1, 0, 1, 0])]), v1.RandomHorizontalFlip()]
    ),
    # The last steps draw nothing, but what they do depends on the image that reaches them.
    "sizes differ": v1.Compose(
        [v1.RandomApply([v1.Pad(2)]), v1.RandomVerticalFlip(), v1.CenterCrop(15), v1.ToTensor()]
    ),
    "same count, other sizes": v1.Compose(
        [*(v1.RandomApply([v1.Pad(n)]) for n in (1, 3)), v1.CenterCrop(13), v1.PILToTensor()]
    ),
    "own code": v1.Compose([v1.RandomCrop(8), v1.ToTensor(), lambda image: image + torch.rand(1)]),
}


def cifar(transform, kind=datasets.CIFAR10):
    dataset = kind.__new__(kind)  # The constructor wants the download.
    datasets.VisionDataset.__init__(dataset, transform=transform)
    dataset.data = np.random.default_rng(0).integers(0, 256, (COUNT, 12, 14, 3), np.uint8)
    dataset.targets = list(range(COUNT))
    return dataset


def mnist(transform, kind=datasets.FashionMNIST):
    dataset = cifar(transform, kind)
    dataset.data = torch.from_numpy(dataset.data[..., 0].copy())
    dataset.targets = torch.arange(COUNT, dtype=torch.uint8)
    return dataset


class HandWritten(datasets.CIFAR10):
    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


def hand_written(transform):
    return cifar(transform, HandWritten)


def split(dataset):
    return data.Subset(data.Subset(dataset, range(2, COUNT)), torch.arange(-15, 0))


def both(dataset, device=None, **options):
    ours = DataLoader(dataset, 5, shuffle=True, decode=True, device=device, **options)
    return epoch(ours), epoch(data.DataLoader(dataset, 5, shuffle=True, **options))


@pytest.mark.filterwarnings("ignore:decode found nothing")
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("make", [cifar, mnist, hand_written])
def test_the_batches_are_torchs_and_the_data_is_left_alone(make, name):
    dataset = make(EXACT[name])
    before = copy.deepcopy(dataset.data)
    ours, theirs = both(dataset)
    assert_same(ours, theirs)
    for images, _ in ours:
        images.zero_()
    assert_same(dataset.data, before)


@pytest.mark.parametrize("make", [cifar, mnist])
def test_a_split_in_workers(make):
    assert_same(*both(split(make(USUAL)), num_workers=2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_resizing_and_colour(device):
    steps = v1.RandomResizedCrop(16), v1.ColorJitter(0.4, 0.4), v1.ToTensor()
    ours, theirs = both(cifar(v1.Compose([*steps, v1.Normalize(MEAN, STD)])), device)
    assert {images.device.type for images, _ in ours} == {device}
    assert_like(ours, theirs, COLOUR)


@pytest.mark.parametrize("make", [cifar, hand_written])
def test_an_array_is_never_unpacked_by_pillow_and_its_steps_are_explained(make, monkeypatch):
    monkeypatch.setattr(Image.Image, "__init__", lambda _: pytest.fail("a PIL image was made"))
    loader = DataLoader(split(make(USUAL)), 5, decode=True)
    assert len(list(loader)) == 3
    for name in "pad", "crop", "normalize":
        assert f"{name}: worker (15 images)" in loader.explain()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"on_error": "replace"}], ids=str)
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, split], ids=["whole", "split"])
def test_a_stateful_loader_draws_as_without_decode(wrap, options):
    def batches(**decode):
        dataset = cifar(USUAL)
        if "on_error" in options and wrap is not split:
            dataset.targets = {index: index for index in range(COUNT) if index % 7}
        loader = StatefulDataLoader(
            wrap(dataset), 5, True, seed=1, collate_fn=mix, **decode, **options
        )
        return list(loader)

    assert_same(batches(decode=True), batches())


def test_an_array_that_is_changed_after_fromarray_is_not_seen():
    def load(index):
        image = Image.fromarray(shared := np.full((4, 4, 3), index, np.uint8))
        shared[:] = 99
        return v1.PILToTensor()(image)

    assert_same(*both(Files(range(5), load)))


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: {"data": list(dataset.data)},
        lambda dataset: {"data": dataset.data[::-1]},
        lambda dataset: {"data": dataset.data[..., 0]},
        lambda dataset: {"data": np.broadcast_to(dataset.data[0], dataset.data.shape)},
        lambda dataset: {"targets": np.eye(COUNT)},
        lambda dataset: {"target_transform": lambda label: label + torch.rand(())},
        lambda dataset: {"__getitems__": lambda indices: [dataset[0] for _ in indices]},
        lambda dataset: {"transform": ImageDecoder(USUAL)},
    ],
)
def test_whatever_a_user_has_changed_counts(change):
    dataset = cifar(USUAL)
    vars(dataset).update(change(dataset))
    assert_same(*both(dataset))


def test_a_step_that_is_edited_between_batches_counts_at_once():
    def batches(kind, **options):
        normalize = v1.Normalize(0.5, 0.25)
        for batch in kind(cifar(v1.Compose([v1.ToTensor(), normalize])), 5, **options):
            normalize.mean += 1
            yield batch

    assert_same(list(batches(DataLoader, decode=True)), list(batches(data.DataLoader)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("before", [[], [v1.Pad(1)], [v1.CenterCrop(11)], [v1.PILToTensor()]])
def test_each_image_of_a_batch_gets_its_own_crop_in_any_memory_layout(before, device):
    steps = v1.Compose([*before, v1.RandomCrop((9, 10)), v2.ToImage(), v2.ToPureTensor()])
    ours, theirs = both(cifar(steps), device)
    assert_same([[part.cpu() for part in batch] for batch in ours], theirs)


def test_a_patched_class_is_read_by_its_patch(monkeypatch):
    read = datasets.CIFAR10.__getitem__
    monkeypatch.setattr(datasets.CIFAR10, "__getitem__", lambda self, n: (*read(self, n), n))
    assert_same(*both(cifar(USUAL)))


def test_a_transform_that_is_a_property_is_asked_for_each_sample():
    def choose(_):
        return v1.Compose([v1.ToTensor(), v1.Normalize(torch.rand(()).item(), 1)])

    class Chooses(datasets.CIFAR10):
        transform = property(choose, lambda *_: None)

    assert_same(*both(cifar(None, Chooses)))


def test_a_collate_fn_and_the_loaders_transform_get_tensors():
    assert_same(*both(cifar(USUAL), collate_fn=list))
    kinds = DataLoader(
        cifar(USUAL), COUNT, decode=True, transform=lambda _, s: isinstance(s[0], torch.Tensor)
    )
    with pytest.warns(UserWarning, match="nothing to speed up"):
        assert next(iter(kinds)).all()


@pytest.mark.parametrize(
    ("transform", "error", "words"),
    [
        (None, TypeError, "batch must contain tensors"),
        (v1.RandomCrop(8), TypeError, "batch must contain tensors"),
        (v1.Compose([v1.RandomApply([v1.Pad(1)]), v1.ToTensor()]), RuntimeError, "equal size"),
    ],
)
def test_torchs_errors_stay(transform, error, words):
    with pytest.raises(error, match=words):
        epoch(DataLoader(cifar(transform), COUNT, decode=True))
