"""Random chains of torchvision's steps, on images of any shape, against torchvision itself."""

import copy
import os
import warnings
from functools import partial

import image_files as files
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.functional import pil_to_tensor

from headrace import DataLoader, ImageDecoder
from support import needs_cuda

pytestmark = files.dali_must_work
examples = settings(
    phases=[Phase.generate],  # shrinking images would outlast the timeout
    max_examples=int(os.environ.get("CHAIN_EXAMPLES", 50)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

one_of = st.sampled_from
sides = st.integers(1, 12) | st.integers(13, 140) | one_of([96, 97, 128])
long_sides = st.integers(300, 4000)
shapes = st.one_of(
    st.tuples(sides, sides),
    st.tuples(st.integers(96, 260), st.integers(96, 260)),
    st.tuples(st.integers(1, 20), long_sides),
    st.tuples(long_sides, st.integers(1, 20)),
)
sizes = sides | st.tuples(sides, sides)
modes = one_of([InterpolationMode(name) for name in ("bilinear", "bicubic", "nearest")])
margins = st.integers(0, 9)
paddings = margins | st.tuples(margins, margins) | st.tuples(margins, margins, margins, margins)
padding_modes = one_of(["constant", "edge", "reflect", "symmetric"])
chances = one_of([0.5, 1.0])


class Mirror:
    """A step that the decoder does not know, and that draws."""

    def __call__(self, image):
        if torch.rand(()) < 0.3:
            return image
        return ImageOps.mirror(image) if isinstance(image, Image.Image) else image.flip(-1)


def subclassed(step):
    """The same step, of a class that turns its result upside down."""

    def forward(self, image):
        return v2.functional.vertical_flip(type(step).forward(self, image))

    clone = copy.copy(step)
    clone.__class__ = type("Subclass", (type(step),), {"forward": forward})
    return clone


def hooked(step):
    step.register_forward_hook(lambda _, inputs, output: v2.functional.horizontal_flip(output))
    return step


def varied(steps):
    modules = steps.filter(lambda step: isinstance(step, torch.nn.Module))
    return st.one_of(steps, steps, modules.map(subclassed), modules.map(hooked))


def functions(version, floats):
    """Calls that a dataset makes itself, with Python's numbers or NumPy's."""
    library = v1.functional if version is v1 else v2.functional

    def numbers(values):
        return values | values.map(np.int64)

    def call(name, **arguments):
        return st.builds(partial, st.just(getattr(library, name)), **arguments)

    box = {"top": numbers(st.integers(-2, 9)), "left": numbers(margins)}
    box |= {"height": numbers(sides), "width": numbers(sides)}
    fills = one_of([0.5, np.float32(0.5)] if floats else [200, np.uint8(200), np.float64(9.5)])
    return st.one_of(
        call("crop", **box),
        call("resized_crop", **box, size=st.lists(numbers(sides), min_size=2, max_size=2)),
        call("pad", padding=numbers(margins), fill=fills),
        call("hflip"),
    )


def in_place(step):
    """It drops the step's result, so only what the step did to its input counts."""
    return lambda image: [step(image), image][1]


def erased_through_a_crop(image):
    v1.functional.crop(image, 0, 0, 1, 1)[:] = 0
    return image


@st.composite
def encoded(draw):
    paint = draw(one_of([files.noise, files.speckles, files.blobs]))
    image = paint(*draw(shapes), draw(st.integers(0, 99)))
    if draw(st.integers(0, 7)) == 7:
        return files.encode(image, "PNG")
    return files.encode(image, quality=95, subsampling=draw(st.integers(0, 2)))


def geometric(version, floats):
    fills = one_of([0, 0.5] if floats else [0, 200, (10, 120, 250)])
    filters = {"interpolation": modes, "antialias": one_of([True, True, False])}
    edges = {"fill": fills, "padding_mode": padding_modes}
    limited = [st.builds(version.Resize, st.just(None), max_size=sides)] if version is v2 else []
    return st.one_of(
        st.builds(version.Resize, st.tuples(sides, sides), **filters),
        st.builds(version.Resize, sides, max_size=st.just(300), **filters),
        st.builds(version.Resize, st.tuples(st.integers(1, 12))),
        st.builds(version.RandomResizedCrop, sizes, one_of([(0.08, 1), (0.9, 1)]), **filters),
        st.builds(version.CenterCrop, sizes),
        st.builds(version.RandomCrop, sizes, st.none() | paddings, st.just(True), **edges),
        st.builds(version.Pad, paddings, **edges),
        st.builds(version.RandomHorizontalFlip, chances),
        st.builds(version.RandomVerticalFlip, chances),
        st.builds(Mirror),
        *limited,
    )


def colour(version):
    strengths = one_of([0, 0.4, 0.8])
    kernels = one_of([1, 3, (3, 7), 9])
    return st.one_of(
        st.builds(version.ColorJitter, strengths, strengths, strengths, one_of([0, 0.1, 0.5])),
        st.builds(version.Grayscale, one_of([1, 3])),
        st.builds(version.RandomGrayscale, chances),
        st.builds(version.GaussianBlur, kernels, one_of([(0.1, 2.0), 1.5])),
    )


@st.composite
def chains(draw, coloured):
    """A transform, and the value that it gives to white."""
    version = draw(one_of([v1, v2]))

    def steps(most, tensors=False, floats=False):
        step = varied(geometric(version, floats)) | functions(version, floats)
        if tensors:
            values = one_of([0, "random", (0.1, 0.5, 0.9)] if floats else [0, 90])
            erasing = partial(st.builds, version.RandomErasing, chances, value=values)
            changing = erasing(inplace=st.just(True)).map(in_place) | st.just(erased_through_a_crop)
            step = st.one_of(step, erasing(), changing)
        if coloured:
            step = st.booleans().flatmap(
                lambda plain, step=step: step if plain else varied(colour(version))
            )
        some = st.lists(step, min_size=1, max_size=2)
        nested = st.builds(version.RandomApply, some, chances) | st.builds(version.Compose, some)
        return draw(st.lists(step, max_size=most)) + draw(st.lists(nested, max_size=1))

    chain = steps(3)
    ending = draw(one_of(["pil", "bytes", "floats", "both"]))
    if ending == "floats":
        chain += [v1.ToTensor(), *steps(2, True, True)]
    elif ending != "pil":
        chain += [draw(one_of([version.PILToTensor(), v2.ToImage()])), *steps(2, True)]
    if ending == "both":
        dtype = draw(one_of([torch.float32, torch.float64]))
        chain.append(draw(one_of([version.ConvertImageDtype(dtype), v2.ToDtype(dtype, True)])))
    if ending in ("floats", "both") and draw(st.booleans()):
        levels = draw(one_of([([0.5], [0.25]), (np.array([0.5]), np.array([0.25], np.float32))]))
        last = in_place(v1.Normalize(*levels, inplace=True)) if draw(st.booleans()) else None
        return version.Compose([*chain, last or v1.Normalize(*levels)]), 4
    return v1.Compose(chain), None  # v2 refuses an empty one


def by_torchvision(transform, data):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = transform(files.open_rgb(data))
    except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError):
        assume(False)  # such as a blur that is wider than the image
    image = pil_to_tensor(image) if isinstance(image, Image.Image) else image
    assume(image.numel())
    return image


def stacked(samples):
    """Stacking is what takes an image through a plan on the CPU."""
    return [(torch.stack([image])[0], label) for image, label in samples]


def long_strides(image):
    return [stride for stride, side in zip(image.stride(), image.shape, strict=True) if side > 1]


def check(chain, data, seed, tolerance, device=None):
    transform, white = chain
    torch.manual_seed(seed)
    expected = [by_torchvision(transform, file) for file in data]
    state = torch.get_rng_state()
    for backend, collate_fn in zip([*files.BACKENDS, "auto"], [list] * 3 + [stacked], strict=True):
        decoder = ImageDecoder(transform, backend=backend, threads=1)
        # The loader's own draw comes from this generator, which leaves the global one to the steps.
        options = {"generator": torch.Generator(), "collate_fn": collate_fn, "device": device}
        torch.manual_seed(seed)
        (samples,) = DataLoader(files.Files(data), len(data), decode=decoder, **options)
        assert torch.equal(torch.get_rng_state(), state), backend
        for (image, _), theirs in zip(samples, expected, strict=True):
            assert files.distance(image, theirs, white) <= tolerance, backend
            if collate_fn is list and backend != "dali" and device is None:
                assert long_strides(image) == long_strides(theirs)


images = st.lists(encoded(), min_size=1, max_size=3)
seeds = st.integers(0, 999)
devices = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])


@devices
@examples
@given(chains(coloured=False), images, seeds)
def test_geometric_chains(device, chain, data, seed):
    check(chain, data, seed, files.GEOMETRIC, device)


@devices
@examples
@given(chains(coloured=True), images, seeds)
def test_chains_with_colour(device, chain, data, seed):
    check(chain, data, seed, files.COLOUR, device)
