"""DALI itself: our graph, a user's graph, `run`, and life without it."""

import sys
import warnings

import image_files as files
import numpy as np
import pytest
import torch
from image_files import Files, every_backend, recipe
from torchvision import transforms as v1

from headrace import DataLoader, GraphDecoder, ImageDecoder
from headrace._images.codecs import dali
from headrace._images.run.graph import Layout
from support import assert_same, needs_cuda

pytestmark = files.dali_must_work
devices = pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
JPEGS = [files.encode(files.blobs(32, 32, seed)) for seed in range(9)]
PIXELS = torch.stack([v1.PILToTensor()(files.open_rgb(file)) for file in JPEGS])


def mirror(gpu):
    fn = dali.library().fn
    device = "mixed" if gpu else "cpu"
    jpeg, flag = fn.external_source(name="jpeg"), fn.external_source(name="flip")
    images = fn.decoders.image(jpeg, device=device, jpeg_fancy_upsampling=True)
    return {"image": fn.transpose(fn.flip(images, horizontal=flag), perm=[2, 0, 1]), "was": flag}


def mirrored(numbers):
    return torch.stack([PIXELS[n].flip(-1) if n % 2 else PIXELS[n] for n in numbers])


def rows():
    return [{"jpeg": file, "flip": n % 2, "label": n} for n, file in enumerate(JPEGS)]


@pytest.mark.parametrize("passes", [0, 1, 2])
def test_the_mixed_graph_serialises_and_its_operators_have_their_backends(passes):
    pipeline, outputs = dali.make_pipeline(Layout(passes, True, 0.65).define, gpu=True)
    assert pipeline.serialize()
    ops = dali.library().ops
    offered = {"cpu": ops.cpu_ops(), "gpu": ops.gpu_ops(), "mixed": ops.mixed_ops()}
    asked = [(str(op.spec).split()[2].rstrip(":"), op._op.device) for op in dali.operators(outputs)]
    assert [(name, device) for name, device in asked if name not in offered[device]] == []
    lean = [("Resize", "gpu"), ("MultiPaste", "gpu"), ("decoders__Image", "mixed")]
    if passes == 1:
        assert sorted(each for each in asked if each[0] != "ExternalSource") == sorted(lean)


@every_backend
@devices
def test_run_takes_batches_of_any_size(backend, device):
    decoder, transform = ImageDecoder(recipe(), backend=backend, device=device), recipe()
    for count in (2, 9, 1, 5):
        torch.manual_seed(count)
        expected = torch.stack([transform(files.open_rgb(file)) for file in JPEGS[:count]])
        torch.manual_seed(count)
        images = decoder.run(images=JPEGS[:count])
        assert images.device.type == (device or "cpu")
        assert files.distance(images, expected, 1 / max(files.STD)) <= files.GEOMETRIC


@every_backend
def test_run_names_a_bad_image_and_goes_on_working(backend):
    decoder = ImageDecoder(backend=backend)
    with pytest.raises(OSError, match="cannot decode image 1"):
        decoder.run(images=[JPEGS[0], files.bad_past_its_header()])
    assert_same(decoder.run(images=JPEGS), PIXELS)


@devices
def test_a_graph_runs_batches_of_any_size(device):
    decoder = GraphDecoder(mirror, device=device)
    for count in (2, 9, 1):
        flips = [n % 2 for n in range(count)]
        outputs = decoder.run(jpeg=JPEGS[:count], flip=flips)
        assert outputs["was"].tolist() == flips
        assert files.distance(outputs["image"], mirrored(range(count))) <= (0.5 if device else 0)
    with pytest.raises(RuntimeError):
        decoder.run(jpeg=[b"text"], flip=[0])
    assert decoder.run(jpeg=JPEGS, flip=np.zeros(9, np.int32))["image"].shape == PIXELS.shape


@pytest.mark.parametrize(
    ("inputs", "error", "text"),
    [
        ({"jpeg": JPEGS}, TypeError, "missing input 'flip'"),
        ({"jpeg": JPEGS, "flip": [0] * 9, "angle": [0] * 9}, TypeError, "unknown input 'angle'"),
        ({"jpeg": JPEGS, "flip": [0]}, ValueError, "equal lengths"),
        ({"jpeg": JPEGS[0], "flip": [0]}, TypeError, "must be a list"),
        ({"jpeg": [], "flip": []}, ValueError, "empty"),
    ],
)
def test_wrong_inputs_are_told_the_right_names(inputs, error, text):
    with pytest.raises(error, match=f"{text}.*The inputs are flip, jpeg"):
        GraphDecoder(mirror).run(**inputs)


def test_an_image_decoders_input_is_named_too():
    with pytest.raises(TypeError, match=r"unknown input 'jpeg'.*The inputs are images"):
        ImageDecoder().run(jpeg=JPEGS)


@devices
@pytest.mark.parametrize("workers", [0, 2])
def test_a_graph_as_a_loaders_decode(device, workers):
    loader = DataLoader(rows(), 4, num_workers=workers, decode=GraphDecoder(mirror), device=device)
    batches = list(loader)
    assert [list(batch) for batch in batches] == [["label", "image", "was"]] * 3
    assert torch.cat([batch["label"] for batch in batches]).tolist() == list(range(9))
    images = torch.cat([batch["image"] for batch in batches])
    assert files.distance(images, mirrored(range(9))) <= (0.5 if device else 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_graph_finds_the_sample_that_it_cannot_read(workers):
    samples = rows()
    samples[3]["jpeg"] = b"text"
    options = {"num_workers": workers, "decode": GraphDecoder(mirror), "on_error": "skip"}
    batches = list(DataLoader(samples, 2, **options))
    assert [batch["label"].tolist() for batch in batches] == [[0, 1], [2], [4, 5], [6, 7], [8]]
    assert_same(torch.cat([b["image"] for b in batches]), mirrored([0, 1, 2, 4, 5, 6, 7, 8]))


def test_a_graph_needs_its_keys_in_the_sample():
    with pytest.raises(TypeError, match=r"keys \['flip', 'jpeg'\]"):
        list(DataLoader(Files(JPEGS), 2, decode=GraphDecoder(mirror)))


def test_outputs_stay_intact_with_batches_in_flight_and_after_the_pipeline():
    graph = dali.Graph(mirror, None, 2)
    held = []
    for _ in range(3):
        feeds = [{"jpeg": [np.frombuffer(f, np.uint8)], "flip": [np.int32(0)[...]]} for f in JPEGS]
        started = [graph.start(feed) for feed in feeds]
        held += [collect()["image"] for collect in started]
    del graph, started
    assert_same([output.tensors(None)[0] for output in held], list(PIXELS) * 3)


def test_a_failure_of_dalis_own_is_reported(monkeypatch):
    def fail(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(dali.Graph, "_collect", fail)
    with pytest.warns(UserWarning, match="DALI failed.*out of memory"):
        assert_same(ImageDecoder().run(images=JPEGS), PIXELS)


@pytest.fixture
def without_dali(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    for function in (dali.library, dali.is_installed_or_warn):
        function.cache_clear()
    yield
    dali.is_installed_or_warn.cache_clear()


def test_without_dali_auto_uses_pillow_and_says_so_once(without_dali):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            loader = DataLoader(Files(JPEGS), 9, decode=v1.PILToTensor())
            assert_same([images for images, _ in loader], [PIXELS])
    assert ["pip install nvidia-dali-cuda120" in str(each.message) for each in caught] == [True]
    assert "with Pillow" in loader.explain()


def test_without_dali_asking_for_it_raises(without_dali):
    for make in (lambda: ImageDecoder(backend="dali"), lambda: GraphDecoder(mirror)):
        with pytest.raises(ImportError, match="pip install nvidia-dali-cuda120"):
            make()
