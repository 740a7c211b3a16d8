"""The stage's queues drain, and DALI neither outlives a loader nor hangs a fork or an exit."""

import gc
import itertools
import multiprocessing
from contextlib import nullcontext

import image_files as files
import psutil
import pytest
import torch
from image_files import Files, assert_close, epoch, every_backend, recipe
from interrupts import at_each_line
from PIL import Image
from torch.utils import data
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from headrace import DataLoader, ImageDecoder
from headrace._images.record import recording
from support import ROOT, assert_same, needs_cuda, run_python, running, wait_until

pytestmark = files.dali_must_work
JPEGS = [files.encode(files.noise(24, 24, seed)) for seed in range(23)]
PIXELS = ImageDecoder(backend="pillow").run(images=JPEGS)


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("depths", [(2, 2), (3, 2), (2, 3), (1, 6), (7, 1)])
def test_every_batch_arrives_once_and_in_order(depths, device):
    order = []
    builder = DataLoader.builder(Files(JPEGS)).sampler(order).batch_size(2).num_workers(2)
    builder = builder.prefetch_depth(depths[0]).device_prefetch_depth(depths[1])
    with builder.decode(ImageDecoder(backend="dali")).device(device).build() as loader:
        for count, breaks in itertools.product((0, 1, 3, 23), (False, False, True)):
            order[:] = range(count)
            if breaks:
                next(iter(loader), None)
            # All are held until the end, so one that DALI wrote to again would show.
            batches = list(loader)
            assert len(batches) == (count + 1) // 2
            for number, (images, labels) in enumerate(batches):
                assert labels.tolist() == order[2 * number : 2 * number + 2]
                assert files.distance(images, PIXELS[labels.cpu()]) <= (0.5 if device else 0)


@every_backend
@pytest.mark.parametrize("how", ["close", "del", "error"])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}], ids=str
)
def test_no_thread_of_dalis_is_left(backend, how, options):
    def start():
        contents = [files.bad_past_its_header() if how == "error" else JPEGS[0], *JPEGS]
        decoder = ImageDecoder(recipe(), backend=backend, threads=2)
        loader = DataLoader(Files(contents), 2, decode=decoder, **options)
        batches = iter(loader)
        with pytest.raises(OSError) if how == "error" else nullcontext() as kept:
            next(batches)
        return loader, batches, (kept, next(batches))

    start()[0].close()  # libraries start pools of their own, once
    threads, others = thread_ids(), set(running())
    gc.disable()  # a collection would hide a cycle that keeps a pipeline
    try:
        loader, batches, kept = start()
        if how == "del":
            del loader, batches
        else:
            loader.close()
        wait_until(lambda: thread_ids() <= threads, seconds=10)
        del kept
    finally:
        gc.enable()
    assert {each for each in running() if not each.startswith("buffer")} <= others


def test_forking_while_pipelines_exist():
    decoder = ImageDecoder(backend="dali")
    decoder.run(images=JPEGS)
    options = {"num_workers": 1, "worker_type": "thread"}
    with DataLoader(Files(JPEGS), 2, decode=decoder, **options) as busy:
        batches = iter(busy)
        first = next(batches)
        doomed = [ImageDecoder()]
        doomed[0].run(images=JPEGS)

        def child():
            torch.set_num_threads(1)  # OpenMP does not survive a fork
            doomed.clear()
            gc.collect()
            assert_same(decoder.run(images=JPEGS), PIXELS)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        code = process.exitcode
        process.kill()
        assert code == 0
        forked = DataLoader(Files(JPEGS), 23, num_workers=1, decode=ImageDecoder(), timeout=60)
        assert_same([images for images, _ in forked], [PIXELS])
        assert_same(torch.cat([images for images, _ in (first, *batches)]), PIXELS)


def test_spawned_workers(tmp_path):
    files.write_folder(tmp_path, JPEGS)
    folder = ImageFolder(tmp_path, recipe())
    # With one batch from each, a single worker takes both ways: its own DALI, and the stage's.
    staged = ImageFolder(tmp_path, ImageDecoder(recipe(), backend="dali"))
    options = {"batch_size": 23, "num_workers": 1}
    ours = DataLoader(folder + staged, decode=True, multiprocessing_context="spawn", **options)
    assert_close(epoch(ours), epoch(data.DataLoader(folder + folder, **options)))


def test_exit_with_batches_in_flight():
    script = """
        import torch
        import image_files as files
        from headrace import DataLoader, ImageDecoder

        torch.set_num_threads(1)
        dataset = files.Files([files.encode(files.noise(300, 300))] * 2000)
        held = []
        for backend, kind in [("dali", "process"), ("dali", "thread"), ("auto", "thread")]:
            decoder = ImageDecoder(files.recipe(128), backend=backend)
            loader = DataLoader(dataset, 16, num_workers=2, worker_type=kind, decode=decoder)
            held.append(iter(loader))
        print([len(next(batches)[0]) for batches in held])
    """
    done = run_python(script, cwd=ROOT / "tests" / "helpers")
    assert done.stdout == "[16, 16, 16]\n"
    assert "Traceback" not in done.stderr
    assert "terminate" not in done.stderr


def test_an_interrupt_at_any_line_of_a_transform_leaves_no_hook_switched_on():
    decoder = ImageDecoder(v2.Lambda(lambda image: image), backend="pillow", strict=True)
    image = Image.new("RGB", (4, 4))
    for interrupt in at_each_line():
        with interrupt as hit:
            decoder.run(images=[image])
        assert (recording.is_strict.get(), recording.current()) == (False, None), hit
