"""Random chains of torchvision's steps, on images of any shape, against torchvision itself."""

import os
import warnings

import image_files as files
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
        step = geometric(version, floats)
        if tensors:
            values = one_of([0, "random", (0.1, 0.5, 0.9)] if floats else [0, 90])
            step = st.one_of(step, st.builds(version.RandomErasing, chances, value=values))
        if coloured:
            step = st.booleans().flatmap(
                lambda plain, step=step: step if plain else colour(version)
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
        return version.Compose([*chain, version.Normalize([0.5], [0.25])]), 4
    return v1.Compose(chain), None  # v2 refuses an empty one


class WhereTorchIsRight(torch.overrides.TorchFunctionMode):
    """Its antialiased resize of floats to a width of one repeats the first row."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.nn.functional.interpolate and kwargs["antialias"]:
            assume(not (result.is_floating_point() and result.shape[-1] == 1 < result.shape[-2]))
        return result


@pytest.mark.parametrize("version", [v1, v2])
def test_a_tensor_resized_to_one_column_keeps_its_rows(version):
    data = files.encode(files.noise(40, 40, 0))
    ours = ImageDecoder(version.Compose([v1.ToTensor(), version.Resize((20, 1))]))
    by_pillow = v1.ToTensor()(v1.Resize((20, 1))(files.open_rgb(data)))
    assert (ours.run(images=[data])[0] - by_pillow).abs().mean() <= files.GEOMETRIC / 255


def by_torchvision(transform, data):
    try:
        with warnings.catch_warnings(), WhereTorchIsRight():
            warnings.simplefilter("ignore")
            image = transform(files.open_rgb(data))
    except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError):
        assume(False)  # such as a blur that is wider than the image
    image = pil_to_tensor(image) if isinstance(image, Image.Image) else image
    assume(image.numel())
    return image


def check(chain, data, seed, tolerance, device=None):
    transform, white = chain
    torch.manual_seed(seed)
    expected = [by_torchvision(transform, file) for file in data]
    state = torch.get_rng_state()
    for backend in files.BACKENDS:
        decoder = ImageDecoder(transform, backend=backend, threads=1)
        # The loader's own draw comes from this generator, which leaves the global one to the steps.
        options = {"generator": torch.Generator(), "collate_fn": list, "device": device}
        torch.manual_seed(seed)
        (samples,) = DataLoader(files.Files(data), len(data), decode=decoder, **options)
        assert torch.equal(torch.get_rng_state(), state), backend
        for (image, _), theirs in zip(samples, expected, strict=True):
            assert files.distance(image, theirs, white) <= tolerance, backend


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
