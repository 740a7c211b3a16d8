"""Clips under `decode` and `cache`."""

import image_files as files
import pytest
import torch
from image_files import MEAN, STD, Files, epoch
from tar_files import write_tar
from torch.utils import data
from torchvision import tv_tensors
from torchvision.transforms import v2
from video_files import encode

from headrace import DataLoader
from headrace._cache.store import Store
from headrace._images.run.stage import ImageStage
from headrace.shards import TarShards
from headrace.video import Video, _frames
from support import assert_same, needs_cuda

pytestmark = pytest.mark.filterwarnings("ignore:decode found nothing")
FINISH = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
TRAIN = v2.Compose([v2.RandomCrop(24), v2.RandomHorizontalFlip(), *FINISH])


def edits_a_crop(clip):
    clip[..., 2:9, 3:9][..., 1:3, 1:3] = torch.tensor(7)
    clip.flip(0)
    clip[..., :4, :4][1].zero_()
    return clip


STEPS = {
    "train": TRAIN,
    "as a Video": lambda clip: TRAIN(tv_tensors.Video(clip)),
    "resized": v2.Compose([v2.RandomResizedCrop(20), v2.Pad(2), *FINISH, v2.RandomErasing(0.7)]),
    "colour": v2.Compose([v2.CenterCrop(20), v2.ColorJitter(0.3, 0.3), v2.RandomGrayscale(0.5)]),
    "over time": lambda clip: TRAIN(clip).flip(0)[1:, :, ::2].permute(1, 0, 2, 3).flip(1),
    "edits a crop": edits_a_crop,
    "one frame": lambda clip: TRAIN(clip[0]),
}


def clips(step=TRAIN, size=None):
    def load(source):
        start = int(torch.randint(20, ()))
        return step(Video(source, size)[start : start + 16 : 4])

    return Files([encode(), encode("vp9", "webm")] * 2, load)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, pytest.param({"device": "cuda"}, marks=needs_cuda)], ids=str
)
def test_decode_gives_torchs_clips(name, options):
    theirs = epoch(
        data.DataLoader(clips(STEPS[name]), 2, num_workers=options.get("num_workers", 0))
    )
    ours = epoch(DataLoader(clips(STEPS[name]), 2, decode=True, **options))
    for (mine, _), (other, _) in zip(ours, theirs, strict=True):
        assert (type(mine), mine.device.type) == (type(other), options.get("device", "cpu"))
        torch.testing.assert_close(mine.cpu(), other, rtol=0, atol=2 if name == "colour" else 1e-5)


@needs_cuda
@pytest.mark.parametrize("name", ["train", "as a Video"])
def test_a_clip_travels_as_bytes_and_the_gpu_does_the_rest(name, monkeypatch):
    sent, start = [], ImageStage.start
    monkeypatch.setattr(
        ImageStage, "start", lambda stage, result: sent.append(result.batch) or start(stage, result)
    )
    loader = DataLoader(clips(STEPS[name]), 4, decode=True, device="cuda")
    ((batch, _),) = loader
    assert sent[0].parameters.nbytes < 1.2 * batch.numel()
    assert "normalize: stage, on the GPU (16 images)" in loader.explain()


@pytest.mark.parametrize("decode", [None, True])
def test_the_cache_keeps_frames_at_size_and_a_hit_reads_only_its_own(decode, monkeypatch):
    expected = [epoch(DataLoader(clips(size=32), 2, decode=decode), seed) for seed in range(2)]
    with DataLoader(clips(size=32), 2, decode=decode, cache=True) as loader:
        assert_same(epoch(loader), expected[0])
        assert loader.stats().cache_bytes == 2 * 41 * (4096 + 128)
        reads, read = [], Store.read
        monkeypatch.setattr(Store, "read", lambda *given: reads.append(0) or read(*given))
        monkeypatch.setattr(_frames, "_packets", None)
        assert_same(epoch(loader, 1), expected[1])
        assert len(reads) == 4 * (1 + 4)


def test_a_full_cache_decodes_only_what_is_wanted():
    loader = DataLoader(clips(), 2, cache=True, cache_bytes=0)
    assert_same(epoch(loader), epoch(data.DataLoader(clips(), 2)))
    assert loader.stats().cache_hit_rate == 0


@files.dali_must_work
def test_from_tar_shards(tmp_path):
    path = write_tar(tmp_path / "videos.tar", [("a.mp4", encode()), ("b.mp4", encode("h265"))])
    dataset = TarShards(path, lambda sample: TRAIN(Video(sample["mp4"])[[0, 0, 9]]))
    assert next(iter(DataLoader(dataset, 2, decode=True))).shape == (2, 3, 3, 24, 24)
