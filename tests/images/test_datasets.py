"""The forms of `decode=`, and the datasets that they go with."""

import io
import tarfile
from collections import namedtuple
from types import SimpleNamespace

import image_files as files
import numpy as np
import pytest
import torch
from image_files import Files, assert_close, epoch, every_backend, recipe
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder, StatefulDataLoader
from support import assert_same

pytestmark = files.dali_must_work
JPEGS = files.jpegs(10)


@pytest.fixture
def root(tmp_path):
    return files.write_folder(tmp_path, JPEGS)


def assert_like_torch(dataset, **options):
    theirs = epoch(data.DataLoader(dataset, 4, shuffle=True, **options))
    assert_close(epoch(DataLoader(dataset, 4, shuffle=True, decode=True, **options)), theirs)


@pytest.mark.parametrize("workers", [0, 2])
def test_image_folder(root, workers):
    assert_like_torch(ImageFolder(root, recipe()), num_workers=workers)


def test_subsets_and_concatenations_keep_each_folders_transforms(root):
    first = ImageFolder(root, recipe(), target_transform=lambda label: label + 10)
    second = ImageFolder(root, v1.Compose([v1.Pad(9), recipe()]))
    assert_like_torch(data.Subset(data.Subset(first, [7, 1, 2]) + second, [0, 2, 3, 8, 12]))


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_a_custom_loader_is_kept_and_so_is_its_mode(root, mode):
    def loader(path):
        return ImageOps.invert(files.open_rgb(path)).convert(mode)

    folder = ImageFolder(root, v1.Compose([v1.RandomCrop(20), v1.ToTensor()]), loader=loader)
    assert_same(epoch(DataLoader(folder, 4, decode=True)), epoch(data.DataLoader(folder, 4)))


def test_an_overridden_getitem_runs_and_may_use_the_loaded_image(root):
    class Turned(ImageFolder):
        def __getitem__(self, index):
            image = self.loader(self.samples[index][0])
            return self.transform(image.rotate(90) if index % 2 else image), image.height

    assert_like_torch(Turned(root, recipe()))


@pytest.mark.parametrize("loader", [default_loader, files.open_rgb], ids=["encoded", "decoded"])
def test_a_decoder_may_follow_a_folder_that_has_no_transform(root, loader):
    class Late(ImageFolder):
        view = ImageDecoder(recipe())

        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return self.view(image), label

    assert_like_torch(Late(root, loader=loader))


def test_a_transform_that_is_called_by_keyword_runs_as_it_is(root):
    class Named(ImageFolder):
        def __getitem__(self, index):
            return self.transform(image=self.loader(self.samples[index][0]))["image"], index

    assert_like_torch(Named(root, lambda *_, image=None: {"image": recipe()(image)}))


@pytest.mark.parametrize("transform", [None, v1.CenterCrop(9)])
def test_a_folder_that_ends_on_pil_images_does_as_under_torch(root, transform):
    folder = ImageFolder(root, transform)
    (ours,) = DataLoader(folder, 10, collate_fn=list, decode=True)
    files.assert_like(ours, [*folder], tolerance=0)
    with pytest.raises(TypeError, match="batch must contain tensors"):
        list(DataLoader(folder, 10, decode=True))


@pytest.mark.filterwarnings("ignore:decode found nothing")
def test_a_batch_with_no_image_from_the_folder(root):
    ready = [(torch.zeros(3, 24, 24), 0)] * 6
    both = data.ConcatDataset([ready, ImageFolder(root, recipe())])
    assert_close(epoch(DataLoader(both, 4, decode=True)), epoch(data.DataLoader(both, 4)))


def test_a_compose_that_is_edited_in_place_counts_on_every_route():
    transform = v1.Compose([v1.Resize((8, 8)), v1.ToTensor()])
    decoder = ImageDecoder(transform)
    loader = DataLoader(JPEGS, 10, decode=decoder)
    for side in 8, 16:
        transform.transforms[0] = v1.Resize((side, side))
        made = decoder(JPEGS[0]), decoder.run(images=JPEGS), *loader
        assert [images.shape[-1] for images in made] == [side] * 3


@every_backend
@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_in_a_plain_object(backend, workers):
    def run(kind, transform, **options):
        def collate(samples):
            return data.default_collate([(sample.views[0], label) for sample, label in samples])

        cycle = []
        cycle.append(cycle)
        dataset = Files(JPEGS, lambda file: SimpleNamespace(views=[transform(file)], other=cycle))
        return epoch(kind(dataset, 4, collate_fn=collate, num_workers=workers, **options))

    theirs = run(data.DataLoader, v1.Compose([files.open_rgb, recipe()]))
    assert_close(run(DataLoader, ImageDecoder(recipe(), backend=backend), decode=True), theirs)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_swapped_between_epochs_is_used(root, workers):
    folder = ImageFolder(root, recipe(24))
    with DataLoader.builder(folder).batch_size(4).num_workers(workers).decode().build() as loader:
        assert {images.shape[-1] for images, _ in loader} == {24}
        folder.transform = recipe(16)
        assert {images.shape[-1] for images, _ in loader} == {16}


def test_the_users_dataset_is_never_changed(root):
    folder = ImageFolder(root, recipe())
    subset = data.Subset(folder, range(6))
    before = dict(vars(folder))
    for _ in DataLoader(subset, 4, decode=True):
        assert vars(folder) == before
        assert subset.dataset is folder
        assert type(folder[0][0]) is torch.Tensor


@every_backend
@pytest.mark.parametrize("form", ["bytes", "str", "path", "unread", "read", "array", "tensor"])
def test_each_form_of_source(root, backend, form):
    make = {
        "bytes": lambda path: path.read_bytes(),
        "str": str,
        "path": lambda path: path,
        "unread": lambda path: Image.open(io.BytesIO(path.read_bytes())),
        "read": files.open_rgb,
        "array": lambda path: np.fromfile(path, np.uint8),
        "tensor": lambda path: torch.from_numpy(np.fromfile(path, np.uint8)),
    }[form]
    dataset = Files([make(path) for path in sorted(root.rglob("*.JPEG"))])
    ours = epoch(DataLoader(dataset, 4, decode=ImageDecoder(recipe(), backend=backend)))
    assert_close(ours, epoch(data.DataLoader(files.with_pillow(JPEGS, recipe()), 4)))


@pytest.mark.parametrize("kind", [dict, namedtuple("Sample", "label image")])
def test_a_named_field(kind):
    samples = [kind(label=label, image=file) for label, file in enumerate(JPEGS)]
    (batch,) = DataLoader(samples, 10, decode=ImageDecoder(recipe(), field="image"))
    assert type(batch) is kind
    label, image = batch.values() if kind is dict else batch
    assert (label.tolist(), image.shape) == (list(range(10)), (10, 3, 24, 24))
    with pytest.raises(LookupError, match="no field 'jpg'"):
        list(DataLoader(samples, 10, decode=ImageDecoder(field="jpg")))


@every_backend
@pytest.mark.parametrize("workers", [0, 2])
def test_two_views_of_an_unread_image_anywhere_in_the_sample(backend, workers):
    def views(large, small):
        def make(file):
            image = Image.open(io.BytesIO(file))
            return {"views": [large(image), {"small": small(image)}], "width": image.width}

        return Files(JPEGS, make)

    decoders = [ImageDecoder(recipe(size), backend=backend) for size in (24, 16)]
    ours = epoch(DataLoader(views(*decoders), 4, num_workers=workers, decode=True))
    theirs = epoch(data.DataLoader(views(recipe(24), recipe(16)), 4, num_workers=workers))
    for pick in (lambda views: views[0], lambda views: views[1]["small"]):
        assert_close(*([(pick(b["views"]), b["width"]) for b, _ in e] for e in (ours, theirs)))


def test_elsewhere_a_decoder_works_on_the_spot():
    expected = epoch(data.DataLoader(files.with_pillow(JPEGS, recipe()), 4))
    for loader in (data.DataLoader, DataLoader):
        assert_same(epoch(loader(Files(JPEGS, ImageDecoder(recipe())), 4)), expected)


def test_hugging_face_datasets():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": JPEGS, "label": range(10)})
    table = table.cast_column("image", datasets.Image())
    decoder, transform = ImageDecoder(recipe()), recipe()

    def run(loader, table, each, **options):
        table = table.with_transform(lambda rows: rows | {"image": [*map(each, rows["image"])]})
        return [(batch["image"], batch["label"]) for batch in epoch(loader(table, 4, **options))]

    theirs = run(data.DataLoader, table, transform)
    assert_close(run(DataLoader, table, decoder, decode=True), theirs)
    table = table.cast_column("image", datasets.Image(decode=False))
    assert_close(run(DataLoader, table, lambda file: decoder(file["bytes"]), decode=True), theirs)


@pytest.mark.parametrize("workers", [0, 1])
def test_webdataset(tmp_path, workers):
    wds = pytest.importorskip("webdataset")
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for number, file in enumerate(JPEGS):
            for suffix, content in (("jpg", file), ("cls", b"%d" % number)):
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))

    def stream(transform):
        shard = wds.WebDataset(str(tmp_path / "shard.tar"), shardshuffle=False)
        return shard.to_tuple("jpg", "cls").map_tuple(transform, int)

    with_pillow = stream(v1.Compose([files.open_rgb, recipe()]))
    theirs = epoch(data.DataLoader(with_pillow, 4, num_workers=workers))
    for dataset, decode in ((stream(ImageDecoder(recipe())), True), (stream(bytes), recipe())):
        assert_close(epoch(DataLoader(dataset, 4, num_workers=workers, decode=decode)), theirs)


@every_backend
@pytest.mark.parametrize("mix", [v2.MixUp, v2.CutMix])
def test_a_custom_collate_fn_sees_pixels(backend, mix):
    def collate(samples):
        return mix(num_classes=10)(*data.default_collate(samples))

    decoder = ImageDecoder(recipe(), backend=backend)
    ours = epoch(DataLoader(Files(JPEGS), 5, collate_fn=collate, decode=decoder))
    dataset = files.with_pillow(JPEGS, recipe())
    assert_close(ours, epoch(data.DataLoader(dataset, 5, collate_fn=collate)))
    with DataLoader(Files(JPEGS), 5, collate_fn=collate, decode=decoder, num_workers=1) as loader:
        shapes = [(images.shape, labels.shape) for images, labels in loader]
    assert shapes == [((5, 3, 24, 24), (5, 10))] * 2


@every_backend
def test_without_batches_each_image_keeps_its_size(backend):
    loader = DataLoader(Files(JPEGS), None, num_workers=1, decode=ImageDecoder(backend=backend))
    assert_same(list(loader), [[v1.PILToTensor()(files.open_rgb(f)), n] for f, n in Files(JPEGS)])


@every_backend
def test_draws_do_not_depend_on_threads(backend):
    def run(seed=0, loader=DataLoader, **options):
        decoder = ImageDecoder(recipe(), backend=backend)
        with loader(Files(JPEGS * 2), 3, decode=decoder, **options) as loader:
            return epoch(loader, seed)

    threads = {"worker_type": "thread", "num_workers": 3}
    lanes = {"item_concurrency": 4}
    for options in (threads, lanes, threads | lanes, lanes | {"num_workers": 2}):
        first = run(**options)
        assert_same(run(**options), first)
        assert not torch.equal(run(seed=1, **options)[0][0], first[0][0])

    def stateful(*arguments, **options):
        return StatefulDataLoader(*arguments, seed=5, **options)

    assert_same(run(1, stateful, **threads), run(2, stateful))
    assert_same(run(1, stateful, **threads, **lanes), run(2, stateful, **lanes))


def test_a_dataset_that_decode_cannot_speed_up_still_loads_and_says_why_once():
    dataset = Files(JPEGS, lambda file: torch.tensor(len(file)))
    with pytest.warns(UserWarning, match="nothing to speed up.*opens no JPEG") as caught:
        loader = DataLoader(dataset, 4, num_workers=2, decode=True)
        epochs = [list(loader), list(loader)]
    assert [each.category for each in caught].count(UserWarning) == 1
    assert_same(epochs, [list(data.DataLoader(dataset, 4))] * 2)
