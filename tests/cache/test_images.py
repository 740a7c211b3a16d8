"""The cache of decoded images never changes a batch, and survives whatever happens to its files."""

import errno
import gc
import io
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import image_files as files
import numpy as np
import pytest
import torch
from image_files import MEAN, STD, Files, assert_like, epoch, recipe
from PIL import Image, ImageFile, ImageOps, PngImagePlugin
from released import decode_only
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from headrace import DataLoader, GraphDecoder, ImageDecoder, StatefulDataLoader
from headrace._cache import folder as cache_folder
from headrace._cache import identity, store
from headrace._images.codecs.windows import WindowDecoder
from support import ROOT, assert_same, needs_cuda, run_python, wait_until

pytestmark = [files.dali_must_work, pytest.mark.filterwarnings("ignore:decode found nothing")]
JPEGS = [files.encode(files.noise(40, 48, seed)) for seed in range(8)]
ENTRY_BYTES = 8192 + 128  # 40 x 48 x 3 in whole blocks, and its name
PHOTO = files.blobs(40, 48)
FORMATS = [
    JPEGS[0],
    JPEGS[1] + b"trailing bytes",
    *(files.encode(PHOTO.convert(mode)) for mode in ("L", "CMYK")),
    *(files.encode(PHOTO.convert(mode), "PNG") for mode in ("RGB", "RGBA", "P", "L", "1")),
    *(files.encode(PHOTO, format) for format in ("WEBP", "BMP", "TIFF", "GIF")),
    files.encode(files.blobs(520, 600), "PNG"),
]
FINISH = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
TRANSFORMS = {
    "train": recipe(),
    "evaluate": v1.Compose([v1.Resize(30), v1.CenterCrop(24), *FINISH]),
    "both": v1.Compose(
        [v1.Resize((30, 30)), v1.Pad(2), v1.RandomResizedCrop(24), v1.RandAugment(), *FINISH]
    ),
    "grey": v2.Compose(
        [
            v2.ToImage(),
            v2.Grayscale(),
            v2.Resize((20, 20)),
            v2.RandomCrop(9),
            v2.ColorJitter(0.5, 0.5),
        ]
    ),
}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where temporary caches go."""
    (folder := tmp_path / "temporary").mkdir()
    # Only for the cache, since torch's workers put a socket there, whose path must be short.
    monkeypatch.setattr(cache_folder, "tempfile", SimpleNamespace(gettempdir=lambda: str(folder)))
    return folder


def caches_in(folder):
    return list(folder.glob("headrace-*"))


def entries(folder):
    return sorted(Path(folder).glob("*/?/*"))


def cached(sources=JPEGS, transform=TRANSFORMS["train"], cache=True, **options):
    return DataLoader(files.with_pillow(sources, transform), 4, decode=True, cache=cache, **options)


def hit_rate(*arguments, **options):
    """Of one epoch of a new loader, whose batches must be those of a loader with no cache."""
    loader = cached(*arguments, **options)
    options.pop("cache_bytes", None)
    assert_same(epoch(loader), epoch(cached(*arguments, **options | {"cache": False})))
    return loader.stats().cache_hit_rate


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, pytest.param({"device": "cuda"}, marks=needs_cuda)], ids=str
)
def test_a_hit_a_miss_and_a_full_cache_give_the_same_bits(name, options):
    with cached(FORMATS, TRANSFORMS[name], **options) as loader:
        missed, hit = epoch(loader), epoch(loader)
        assert loader.stats().cache_hit_rate == 0.5
    assert_same(hit, missed)
    assert_same(epoch(cached(FORMATS, TRANSFORMS[name], cache_bytes=0, **options)), missed)
    workers = options.get("num_workers", 0)
    theirs = epoch(
        data.DataLoader(files.with_pillow(FORMATS, TRANSFORMS[name]), 4, num_workers=workers)
    )
    assert_like(hit, theirs, files.COLOUR)
    assert {images.device.type for images, _ in hit} == {options.get("device", "cpu")}


def test_a_hit_decodes_nothing_and_augmentations_still_differ(monkeypatch):
    loader = cached(FORMATS, TRANSFORMS["both"])
    first = list(loader)
    monkeypatch.setattr(WindowDecoder, "_decode_part", None)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    second = list(loader)
    assert not torch.equal(second[0][0], first[0][0])
    assert f"decode: worker, from the cache ({len(FORMATS)} images)" in loader.explain()


def test_a_leading_resize_is_stored_and_what_follows_is_not(tmp_path):
    loader = cached(JPEGS, TRANSFORMS["both"], tmp_path)
    for _ in range(3):
        list(loader)
    assert [path.stat().st_size for path in entries(tmp_path)] == [30 * 30 * 3 + 8] * 8
    assert loader.stats().cache_bytes == 8 * (4096 + 128)
    assert "cache: 67% hits" in str(loader.stats())


def test_a_random_resize_does_not_fill_the_cache(tmp_path):
    steps = v2.Compose([v2.RandomResize(10, 39), v2.CenterCrop(9), v2.ToImage()])
    sources = [files.commented(JPEGS[0], number) for number in range(100)]
    loader = cached(sources, steps, tmp_path)
    for _ in range(4):
        epoch(loader, seed=len(entries(tmp_path)))
    assert len(entries(tmp_path)) <= 130
    assert loader.stats().cache_hit_rate >= 0.7


def test_resuming_is_exact_whatever_the_cache_holds():
    def loader():
        dataset = files.with_pillow(JPEGS, recipe())
        return StatefulDataLoader(dataset, 2, True, seed=1, decode=True, cache=True)

    warm, cold = loader(), loader()
    list(warm)
    next(batches := iter(warm))
    state, rest = warm.state_dict(), list(batches)
    for each in cold, warm:
        each.load_state_dict(state)
        assert_same(list(each), rest)
    assert warm.stats().cache_hit_rate == 14 / 22


def test_a_stream_and_a_dataset_that_looks_at_pixels():
    class Stream(data.IterableDataset):
        def __iter__(self):
            return (np.array(files.open_rgb(file)) for file in FORMATS[:-1])

    loader = DataLoader(Stream(), 4, decode=True, cache=True)
    assert_same([list(loader), list(loader)], [list(data.DataLoader(Stream(), 4))] * 2)
    assert loader.stats().cache_hit_rate == 0.5


def with_a_late_chunk(kind, content):
    file, whole = io.BytesIO(), files.encode(PHOTO, "PNG")
    PngImagePlugin.putchunk(file, kind, content)
    return whole[:-12] + file.getvalue() + whole[-12:]


def test_what_loading_a_file_reveals_is_there_on_a_hit_too():
    exif = Image.Exif()
    exif[0x0112] = 3
    sources = [
        with_a_late_chunk(b"tEXt", b"Author\0someone"),
        with_a_late_chunk(b"eXIf", exif.tobytes()[6:]),
        files.encode(PHOTO, "TIFF", exif=exif),
        files.encode(PHOTO, "GIF", save_all=True, append_images=[PHOTO.rotate(90)]),
        files.encode(PHOTO.convert("P"), "PNG"),
        files.encode(PHOTO, "TIFF"),
    ]

    def load(file):
        with Image.open(io.BytesIO(file)) as image:
            image.load()
            facts = [str(image.info), np.array(ImageOps.exif_transpose(image).convert("RGB"))]
            image.seek(getattr(image, "n_frames", 1) - 1)
            return [
                *facts,
                str(getattr(image, "text", "")),
                np.array(image),
                str(image.getpalette()),
            ]

    loader = DataLoader(Files(sources, load), decode=True, cache=True)
    assert_same([list(loader), list(loader)], [list(data.DataLoader(Files(sources, load)))] * 2)


def test_a_bad_file_fails_in_its_dataset_in_every_epoch(tmp_path, monkeypatch):
    cut = [FORMATS[4][:-200]]
    with monkeypatch.context() as lenient:
        lenient.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        list(cached(cut, cache=tmp_path))
    for _ in range(2):
        with pytest.raises(OSError, match="truncated"):
            list(cached(cut, cache=tmp_path))


def test_an_edited_file_transform_or_library_gets_no_old_pixels(tmp_path, monkeypatch):
    def resized(mode):
        return v1.Compose([v1.Resize((9, 9), v1.InterpolationMode(mode)), v1.ToTensor()])

    assert hit_rate(JPEGS[:4], resized("bilinear"), cache=tmp_path) == 0
    assert hit_rate(JPEGS[:4], resized("bilinear"), cache=str(tmp_path)) == 1
    assert hit_rate(JPEGS[1:5], resized("bilinear"), cache=tmp_path) == 0.75
    assert hit_rate(JPEGS[:4], resized("bicubic"), cache=tmp_path) == 0
    monkeypatch.setattr("headrace._images.run.cached.environment", lambda: "upgraded")
    assert hit_rate(JPEGS[:4], resized("bicubic"), cache=tmp_path) == 0


def test_entries_of_another_format_are_a_miss_and_are_left_alone(tmp_path):
    list(cached(cache=tmp_path))
    (tmp_path / store.FORMAT).rename(tmp_path / "headrace-cache-0")
    assert hit_rate(cache=tmp_path) == 0
    assert len(entries(tmp_path)) == 16


def test_a_full_cache_keeps_what_it_has(tmp_path):
    options = {"cache": tmp_path, "cache_bytes": 4 * ENTRY_BYTES + 99, "shuffle": True}
    assert [hit_rate(**options) for _ in range(3)] == [0, 0.5, 0.5]
    assert len(entries(tmp_path)) == 4


def test_damaged_and_deleted_entries_cost_one_decode(tmp_path):
    options = {"cache": tmp_path, "cache_bytes": 8 * ENTRY_BYTES}
    list(cached(**options))
    cut, emptied, zeroed, deleted = entries(tmp_path)[:4]
    os.utime(tmp_path / store.FORMAT / "ledger", (0, 0))  # It was written in an earlier tick.
    cut.write_bytes(cut.read_bytes()[:-1])
    emptied.write_bytes(b"")
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    deleted.unlink()
    assert [hit_rate(**options), hit_rate(**options)] == [0.5, 1]


def test_a_full_disk_costs_decodes_and_one_warning(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "open", lambda path, mode, **_: Full(path, mode), raising=False)
    with pytest.warns(UserWarning, match="takes no more entries: No space left") as caught:
        assert hit_rate(cache=tmp_path / "cache") == 0
    assert [each.category for each in caught].count(UserWarning) == 1
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["ledger"]


def test_a_writer_that_is_killed_leaves_no_entry(tmp_path, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(store, "_checksums", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(RuntimeError):
            list(cached(cache=tmp_path, num_workers=1))
    (part,) = tmp_path.rglob("*.part")
    os.utime(part, (0, 0))
    assert [hit_rate(cache=tmp_path), hit_rate(cache=tmp_path)] == [0, 1]
    assert not part.exists()


def test_writers_that_fill_it_at_once_stay_within_its_bound(tmp_path):
    sources = [files.encode(files.noise(40, 48, seed)) for seed in range(40)]
    options = {"cache": tmp_path, "cache_bytes": 30 * ENTRY_BYTES, "num_workers": 2}
    ranks = [
        cached(sources, TRANSFORMS["train"], **options, generator=torch.Generator())
        for _ in range(2)
    ]
    for first, second in zip(*ranks, strict=True):
        assert_same(first, second)
    assert 0 < len(entries(tmp_path)) <= 30
    hit_rate(sources, **options)
    assert 25 / 40 <= hit_rate(sources, **options) <= 30 / 40


@pytest.mark.parametrize("how", ["close", "del"])
def test_a_temporary_cache_goes_with_its_loader(temporary, how):
    loader = cached(num_workers=1)
    assert caches_in(temporary) == []
    list(loader)
    assert len(entries(*caches_in(temporary))) == 8
    if how == "close":
        loader.close()
        assert caches_in(temporary) == []
        assert len(list(loader)) == 2
        loader.close()
    else:
        del loader
        gc.collect()
    assert caches_in(temporary) == []


def test_files_that_it_did_not_make_are_kept(temporary):
    loader = cached()
    list(loader)
    (entries(*caches_in(temporary))[0].parent / "notes.txt").write_text("mine")
    loader.close()
    assert [path.read_text() for path in temporary.rglob("*.txt")] == ["mine"]


def test_exit_removes_it_and_the_next_run_removes_that_of_a_killed_trainer(temporary):
    script = """
        import os, signal
        import image_files as files
        from headrace import DataLoader

        def train():
            batches = iter(DataLoader(files.jpegs(4), decode=files.recipe(), cache=True))
            next(batches)
            return batches

        held = train()
        if os.fork() == 0:
            held = train()
            os.kill(os.getpid(), signal.SIGKILL)
        os.wait()
    """
    list(living := cached())
    own = caches_in(temporary)
    run_python(script, cwd=ROOT / "tests" / "helpers", env=os.environ | {"TMPDIR": str(temporary)})
    assert len(caches_in(temporary)) == 2
    with cached() as loader:
        list(loader)
    assert caches_in(temporary) == own
    living.close()


def test_the_builder_has_it_too(tmp_path):
    builder = DataLoader.builder(Files(JPEGS)).decode(ImageDecoder(recipe(), backend="pillow"))
    list(builder.cache(tmp_path).cache_bytes(2 * ENTRY_BYTES).build())
    assert len(entries(tmp_path)) == 2


def test_what_cannot_work_is_refused(tmp_path):
    for options, text in [
        ({"decode": True, "cache_bytes": 9}, "pass cache=True"),
        ({"decode": True, "cache": 9}, "cache must be True or the path"),
        ({"decode": True, "cache": True, "cache_bytes": -1}, "cache_bytes must be"),
        ({"decode": GraphDecoder(decode_only), "cache": True}, "GraphDecoder"),
    ]:
        with pytest.raises(ValueError, match=text):
            DataLoader(JPEGS, **options)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cache cannot use the folder"):
        iter(cached(cache=tmp_path / "file"))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("decode", [True, None])
def test_a_hit_does_not_read_the_original_and_an_edit_is_seen(
    tmp_path, monkeypatch, format, decode
):
    monkeypatch.setattr(identity, "SETTLED_SECONDS", -1)
    path, padding = tmp_path / "photo", 2**22

    def write(seed):
        """The same size, time and first block, whatever the seed."""
        image = files.noise(120, 120)
        image.paste(files.noise(8, 120, seed), (0, 112))
        content = files.encode(image, format, compress_level=0)
        wait_until(lambda: time.time() > (path.stat().st_ctime + 0.02 if path.exists() else 0))
        path.write_bytes(content.ljust(padding, b"\0"))
        os.utime(path, (9, 9))

    dataset = Files([path], lambda path: np.array(Image.open(path).convert("RGB")))
    with DataLoader(dataset, decode=decode, cache=True) as loader:
        for seed in 1, 2:
            write(seed)
            expected = list(data.DataLoader(dataset))
            assert_same(list(loader), expected)
            before = bytes_read()
            assert_same(list(loader), expected)
            assert bytes_read() - before < padding / 10


def test_a_file_that_has_only_just_changed_has_no_stamp(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(2**16))
    os.utime(path, (9, 9))
    with open(path, "rb") as file:
        assert identity.stamp_of(file.fileno()) is None


def test_a_lost_entry_of_a_known_file_costs_a_decode(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "SETTLED_SECONDS", -1)
    folder = ImageFolder(
        files.write_folder(tmp_path / "photos", files.jpegs(4, 200, 200)), recipe()
    )
    loader = DataLoader(folder, 4, decode=True, cache=tmp_path / "cache")
    first = epoch(loader)
    max(entries(tmp_path / "cache"), key=os.path.getsize).unlink()
    assert_same(epoch(loader), first)
    assert loader.stats().cache_hit_rate == 3 / 8


def test_a_folder_of_0_2_0_is_emptied_and_never_read(tmp_path):
    (old := tmp_path / "headrace-cache-1" / "ab").mkdir(parents=True)
    (old / f"{'ab' * 20}-5760").write_bytes(bytes(5780))
    (old.parent / "ledger").write_bytes(bytes(6))
    assert hit_rate(cache=tmp_path) == 0
    wait_until(lambda: not old.parent.exists())
