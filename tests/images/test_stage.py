"""The stage: its cost for each image, its waits, and what it does when its graph is wrong."""

import random
import sys

import image_files as files
import pytest
import torch
from image_files import MEAN, STD, Files, assert_close, epoch, recipe
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from headrace import DataLoader, ImageDecoder
from headrace._engine.transfer import Upload
from headrace._images.codecs import dali
from headrace._images.run.stage import ImageStage
from support import needs_cuda, needs_simulated_cuda, run_python

pytestmark = files.dali_must_work
JPEGS = files.jpegs(8)
FINISH = [v1.ToTensor(), v1.Normalize(MEAN, STD)]


def cropped(*steps, mode="bilinear"):
    crop = v1.RandomResizedCrop(16, interpolation=InterpolationMode(mode))
    return v1.Compose([crop, v1.RandomHorizontalFlip(), *steps])


def timms():
    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return pytest.importorskip("timm.data").create_transform(16, is_training=True, **options)


RECIPES = {
    **{
        mode: lambda mode=mode: cropped(*FINISH, mode=mode)
        for mode in ("bilinear", "bicubic", "lanczos")
    },
    "evaluation": lambda: v1.Compose([v1.Resize(20), v1.CenterCrop(16), *FINISH]),
    "ToImage": lambda: v2.Compose(
        [v2.ToImage(), v2.RandomResizedCrop(16), v2.ToDtype(torch.float32, True)]
    ),
    "jitter and erasing": lambda: cropped(
        v1.ColorJitter(0.4, 0.4, 0.4, 0.1), *FINISH, v1.RandomErasing(value="random")
    ),
    "RandAugment": lambda: cropped(v1.RandAugment(), *FINISH),
    "TrivialAugmentWide": lambda: cropped(
        v2.TrivialAugmentWide(31, InterpolationMode.BILINEAR), *FINISH
    ),
    "timm": timms,
}


def calls_for_a_batch(transform, size, sources=JPEGS):
    """Python's and C's calls, on every thread of the trainer's process, for the second batch."""
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    def counted(method):
        def run(*arguments):
            sys.setprofile(count if len(started) > 1 else None)
            try:
                result = method(*arguments)
            finally:
                sys.setprofile(None)
            return counted(result) if callable(result) else result

        return run

    started, start = [], ImageStage.start
    decoder = ImageDecoder(transform, backend="dali")
    loader = DataLoader(Files(sources * (2 * size // len(sources))), size, decode=decoder)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(
            ImageStage, "start", lambda *given: started.append(1) or counted(start)(*given)
        )
        random.seed(0)
        epoch(loader)
    return calls


@pytest.mark.parametrize("name", RECIPES)
def test_a_further_image_costs_the_stage_at_most_ten_calls(name):
    small, large = (calls_for_a_batch(RECIPES[name](), size) for size in (128, 256))
    assert small > 0
    assert (large - small) / 128 <= 10


def test_other_formats_leave_the_jpegs_in_the_graph():
    photo = files.blobs(40, 48)
    sources = [*JPEGS[:6], files.encode(photo, "PNG"), files.encode(photo.convert("CMYK"))]
    small, large = (calls_for_a_batch(recipe(16), size, sources) for size in (32, 96))
    assert (large - small) / 64 <= 10
    loader = DataLoader(Files(sources), 8, decode=ImageDecoder(recipe(16), backend="dali"))
    assert_close(epoch(loader), epoch(data.DataLoader(files.with_pillow(sources, recipe(16)), 8)))
    assert "decode: stage, with DALI (6 images)" in loader.explain()


@needs_simulated_cuda
@pytest.mark.parametrize("name", RECIPES)
def test_a_batch_takes_one_copy_out_and_one_upload_and_no_wait(gpu, monkeypatch, name):
    dataset = [(file,) for file in JPEGS * 12]
    batches = iter(DataLoader(dataset, 32, decode=RECIPES[name](), device="cuda"))
    next(batches)  # The first batch is checked on the CPU.
    gpu.waits.clear()
    calls, flat, keep = [], dali.Output.flat, Upload.keep
    monkeypatch.setattr(dali.Output, "flat", lambda *given: calls.append("out") or flat(*given))
    monkeypatch.setattr(
        Upload, "keep", lambda self, pinned: calls.append("up") or keep(self, pinned)
    )
    next(batches), next(batches)
    assert (gpu.waits, calls) == ([], ["up", "out"] * 2)


@needs_simulated_cuda
def test_dalis_output_is_kept_until_it_has_been_copied(gpu, monkeypatch):
    def load():
        list(DataLoader(Files(JPEGS), 1, decode=recipe(), device="cuda"))

    load()
    assert gpu.races == []
    keep = Upload.keep
    monkeypatch.setattr(Upload, "keep", lambda *given: torch.is_tensor(given[1]) and keep(*given))
    load()
    races, gpu.races = gpu.races, []
    assert races and all(race.startswith("DALI's output is freed") for race in races)


@pytest.mark.parametrize("size", [32, 96, 224])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_hairline_frame_comes_out_as_pillows(size, mode):
    framed = ImageOps.expand(Image.new("RGB", (700, 500)), 1, "white")
    sources = [files.encode(framed, quality=98, subsampling=0)]
    steps = v1.Compose([v1.Resize((size, size), InterpolationMode(mode)), v1.PILToTensor()])
    ours = ImageDecoder(steps, backend="dali").run(images=sources)
    assert (ours[0].int() - steps(files.open_rgb(sources[0]))).abs().max() <= 2


@pytest.fixture(params=["wrong pixels", "no graph"])
def broken_gpu(request, monkeypatch):
    """Returns what the warning should name as the cause."""
    flat, make_pipeline = dali.Output.flat, dali.make_pipeline

    def refuse(define, gpu, *others):
        if gpu:
            raise RuntimeError("the driver is too old")
        return make_pipeline(define, gpu, *others)

    if request.param == "no graph":
        monkeypatch.setattr(dali, "make_pipeline", refuse)
        return "the driver is too old"
    monkeypatch.setattr(dali.Output, "flat", lambda *given: flat(*given).roll(1))
    return "from Pillow's"


@needs_simulated_cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_auto_warns_and_decodes_in_the_workers_when_the_graph_is_wrong(broken_gpu, workers):
    theirs = epoch(data.DataLoader(files.with_pillow(JPEGS * 3, recipe()), 2, num_workers=workers))
    loader = DataLoader(Files(JPEGS * 3), 2, num_workers=workers, decode=recipe(), device="cuda")
    with pytest.warns(UserWarning, match=f"{broken_gpu}.*The workers decode instead") as caught:
        assert_close(epoch(loader), theirs)
    assert [each.category for each in caught].count(UserWarning) == 1
    assert "decode: worker, with DALI" in loader.explain()


@needs_simulated_cuda
def test_the_dali_backend_raises_when_the_graph_is_wrong(broken_gpu):
    decoder = ImageDecoder(recipe(), backend="dali")
    with pytest.raises(RuntimeError, match=broken_gpu):
        next(iter(DataLoader(Files(JPEGS), 2, decode=decoder, device="cuda")))


@needs_cuda
def test_workers_keep_dali_after_the_trainer_has_started_cuda():
    torch.ones(1, device="cuda")
    loader = DataLoader(Files(JPEGS), 4, num_workers=1, decode=recipe())
    assert len(list(loader)) == 2
    assert "decode: worker, with DALI" in loader.explain()


def test_a_worker_loads_no_codec_that_would_call_the_gpus_driver(tmp_path):
    script = """
        import os, pathlib, sys
        from torchvision import datasets, transforms
        import headrace

        def codecs(_):
            maps = pathlib.Path("/proc/self/maps").read_text()
            loaded = [name for name in ("libjpeg_turbo", "libnvjpeg_ext") if name in maps]
            return f"{loaded} {os.environ.get('NVIMGCODEC_EXTENSIONS_PATH')}"

        def last(**options):
            steps = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
            folder = datasets.ImageFolder(sys.argv[1], steps, codecs)
            print(*list(headrace.DataLoader(folder, decode=True, **options))[-1][1])

        last(num_workers=1, multiprocessing_context="fork")
        import nvidia
        extensions = pathlib.Path(nvidia.dali.__file__).parents[1] / "nvimgcodec/extensions"
        os.symlink(extensions, "mine")
        os.environ["NVIMGCODEC_EXTENSIONS_PATH"] = "mine"
        last(num_workers=1, multiprocessing_context="fork")
        del os.environ["NVIMGCODEC_EXTENSIONS_PATH"]
        last()
    """
    done = run_python(script, files.write_folder(tmp_path / "images", JPEGS), cwd=tmp_path)
    assert done.stdout.splitlines() == [
        "['libjpeg_turbo'] None",
        "['libjpeg_turbo'] mine",
        "['libjpeg_turbo', 'libnvjpeg_ext'] None",  # The trainer's process has them all.
    ]
