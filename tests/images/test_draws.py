"""Random draws: those of a `collate_fn`, and those of datasets that seed the global generators."""

import asyncio
import pickle
import random
import sys

import image_files as files
import numpy as np
import pytest
import torch
from image_files import Files, assert_like, recipe
from released import DECODING_LOADERS, mix
from torch import manual_seed
from torch.utils import data
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder, StatefulDataLoader
from support import assert_same, needs_cuda

pytestmark = files.dali_must_work
JPEGS = files.jpegs(6)
THREADS = [{"item_concurrency": 2}, {"num_workers": 2, "worker_type": "thread"}]


def epoch(loader):
    np.random.seed(0)
    return files.epoch(loader)


def timms(**options):
    mixer = pytest.importorskip("timm.data").Mixup(num_classes=6, **options)
    return lambda images, labels: list(mixer(images, labels))


def permuted(images, labels):
    order, share = torch.randperm(len(images)), np.random.beta(1, 1)
    return share * images + (1 - share) * images[order], labels[order]


def through_a_view(images, labels):
    rolled = images.roll(1, 0)
    images[:, 0].mul_(float(torch.rand(())))
    return images - rolled, labels


MIXES = {
    "MixUp": lambda: v2.MixUp(num_classes=6),
    "CutMix": lambda: v2.CutMix(num_classes=6),
    "timm's mixup": timms,
    "timm's cutmix": lambda: timms(mixup_alpha=0, cutmix_alpha=1, mode="elem"),
    "permuted": lambda: permuted,
    "through a view": lambda: through_a_view,
    "looking": lambda: lambda images, labels: (permuted(images, labels)[0] - images.mean(), labels),
}


@pytest.mark.parametrize(
    ("backend", "device", "workers"),
    [("auto", None, 1), ("dali", None, 1), pytest.param("auto", "cuda", 0, marks=needs_cuda)],
)
@pytest.mark.parametrize("name", MIXES)
def test_a_collate_fn_draws_as_under_torch_wherever_the_pixels_are_made(
    name, backend, device, workers
):
    mixer = MIXES[name]()
    options = {
        "collate_fn": lambda each: mixer(*data.default_collate(each)),
        "num_workers": workers,
    }
    theirs = epoch(data.DataLoader(files.with_pillow(JPEGS, recipe()), 2, **options))
    decoder = ImageDecoder(recipe(), backend=backend)
    loader = DataLoader(Files(JPEGS), 2, decode=decoder, device=device, **options)
    assert_like(epoch(loader), theirs)
    in_stage = (backend == "dali" or device is not None) and name != "looking"
    assert ("decode: stage" in loader.explain()) == in_stage


def test_a_collate_fn_may_transform_and_stack_the_images_itself():
    def collate(samples):
        return torch.stack([recipe()(files.open_rgb(file)) for file, _ in samples])

    loader = DataLoader(Files(JPEGS), 3, collate_fn=collate, decode=True)
    assert_like(epoch(loader), epoch(data.DataLoader(Files(JPEGS), 3, collate_fn=collate)))
    assert "with DALI (6 images)" in loader.explain()


def test_a_run_may_turn_decode_on_when_it_resumes():
    def loader(**options):
        dataset = files.with_pillow(JPEGS, recipe())
        return StatefulDataLoader(dataset, 2, True, seed=0, collate_fn=mix, **options)

    next(batches := iter(plain := loader()))
    (decoding := loader(decode=True)).load_state_dict(plain.state_dict())
    assert_like(list(decoding), list(batches))


def test_a_run_that_was_begun_under_an_earlier_format_keeps_its_draws():
    def resumed(state):
        (loader := DECODING_LOADERS["decode"](JPEGS)).load_state_dict(state)
        return loader

    fresh = DECODING_LOADERS["decode"](JPEGS).state_dict()
    old = resumed(fresh | {"version": 2})
    assert not torch.equal(list(old)[0][0], list(resumed(fresh))[0][0])  # noqa: RUF015
    later = old.state_dict()
    assert (fresh["version"], later["version"]) == (3, 2)
    assert_same(list(resumed(later)), list(old))


def by_state(get, put):
    def begin():
        state = get()
        return lambda: put(state)

    return begin


def by_seed(seed):
    def begin():
        seed(number := int(torch.randint(2**31, ())))
        return lambda: seed(number)

    return begin


def by_fork():
    (fork := torch.random.fork_rng([])).__enter__()
    return lambda: fork.__exit__(None, None, None)


GLOBAL = torch.default_generator
OF_TORCH = {
    "imported": by_seed(manual_seed),
    "torch.random": by_seed(lambda number: torch.random.manual_seed(number)),
    "the generator's method": by_seed(GLOBAL.manual_seed),
    "rng_state": by_state(torch.get_rng_state, torch.set_rng_state),
    "the generator's state": by_state(GLOBAL.get_state, GLOBAL.set_state),
    "fork_rng": by_fork,
}
OF_OTHERS = {
    "random": by_seed(random.seed),
    "random's state": by_state(random.getstate, random.setstate),
    "NumPy": by_seed(lambda number: np.random.seed(number)),
}


def seeded_alike(begin, only=JPEGS):
    def load(file):
        restore = begin() if file in only else lambda: None
        image = recipe()(files.open_rgb(file))
        restore()
        return image, recipe()(files.open_rgb(file))

    return Files(JPEGS, load)


@pytest.mark.parametrize("name", OF_TORCH)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_and_its_mask_that_are_seeded_alike_get_one_crop(name, workers):
    dataset = seeded_alike(OF_TORCH[name])
    (((images, masks), _),) = StatefulDataLoader(
        dataset, 6, num_workers=workers, seed=0, decode=True
    )
    assert_same(images, masks)


@pytest.mark.parametrize("name", OF_TORCH | OF_OTHERS)
@pytest.mark.parametrize("threads", THREADS, ids=str)
def test_on_threads_that_is_an_error_however_it_is_spelled(name, threads):
    dataset = seeded_alike((OF_TORCH | OF_OTHERS)[name], only=JPEGS[4:5])
    with pytest.raises(RuntimeError, match="the crops would differ"):
        list(DataLoader(dataset, 6, decode=True, **threads))
    assert pickle.loads(pickle.dumps(np.random.seed)) is np.random.seed


def test_a_generator_of_the_datasets_own_may_be_seeded_on_threads():
    def begin():
        return lambda: (torch.Generator().manual_seed(1), random.Random().seed(1))

    assert len(list(DataLoader(seeded_alike(begin), 6, decode=True, item_concurrency=2))) == 1


def test_tasks_that_take_turns_on_one_thread_each_have_their_own_draws():
    class Awaited(Files):
        async def __getitem__(self, index):
            image = v2.RandomCrop(30)(files.open_rgb(self.files[index]))
            for _ in range(random.SystemRandom().randrange(4)):
                await asyncio.sleep(0)
            return recipe()(image), index

    def threaded(file):
        return recipe()(v2.RandomCrop(30)(files.open_rgb(file)))

    def batches(dataset):
        return list(StatefulDataLoader(dataset, 6, seed=0, decode=True, item_concurrency=6))

    assert_same(batches(Awaited(JPEGS)), batches(Files(JPEGS, threaded)))
    assert sys.getprofile() is None
