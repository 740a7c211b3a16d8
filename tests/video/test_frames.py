"""Frame `n` is the `n`th of a plain decode, and a bad file is an error with its name."""

import io
import os
import pickle
import random
import struct

import av
import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from video_files import ENCODERS, encode, picture, plain, remux

from headrace import DataLoader
from headrace.video import Video, _frames
from support import assert_same

UNEVEN = tuple(np.cumsum([1, 1, 3, 1, 7] * 8).tolist())
FILES = {
    **{f"{codec}, {form}": (codec, form) for codec in ENCODERS for form in ("mp4", "matroska")},
    "vp9, webm": ("vp9", "webm"),
    "av1, webm": ("av1", "webm"),
    "avi": ("mpeg4", "avi"),
    "h264 in avi": ("h264", "avi"),
    "transport stream": ("h264", "mpegts"),
    **{f"uneven {codec}": (codec, "mp4", UNEVEN) for codec in ("h264", "h265", "vp9", "av1")},
    "a late start": ("h264", "matroska", range(100, 140)),
    "a late start in mp4": ("h264", "mp4", range(100, 140)),
    "one frame": ("h264", "mp4", range(1)),
    "odd sizes": ("vp9", "webm", range(30), (37, 51)),
    "odd sizes in h264": ("h264", "mp4", range(30), (37, 51), "yuv444p"),
    "ten bits": ("h265", "mp4", range(30), (64, 80), "yuv420p10le"),
}


def check_exact(data):
    (frames, times), video, draw = plain(data), Video(data), random.Random(0)
    assert len(video) == len(frames)
    assert_same(video[:], frames)
    assert_same(torch.stack(list(video)), frames)
    for number in range(len(frames)):
        assert_same(video[number], frames[number])
    for count in 2, 3, 5, 9:
        numbers = draw.choices(range(-len(frames), len(frames)), k=count)
        assert_same(video[numbers], frames[numbers])
    assert_same(video[3:35:4], frames[3:35:4])
    assert None in times or video.timestamps.tolist() == pytest.approx(sorted(times))


@pytest.mark.parametrize("name", FILES)
def test_any_frames_are_those_of_a_plain_decode(name):
    check_exact(encode(*FILES[name]))


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize("codec", ["h264, open groups", "h265, open groups"])
def test_a_file_that_was_cut_from_a_longer_one(codec, format):
    check_exact(remux(encode(codec), format, first=1))


def test_an_edit_list_and_fragments():
    check_exact(trimmed := remux(encode(), "mp4", shift=-0.2))
    assert len(Video(trimmed)) == 35
    check_exact(remux(encode(), "mp4", movflags="frag_keyframe+empty_moov"))


def test_a_wrong_count_in_the_header_is_not_believed():
    avi = bytearray(encode("mpeg4", "avi"))
    for place in avi.index(b"avih") + 24, avi.index(b"strh") + 40:
        avi[place : place + 4] = (77).to_bytes(4, "little")
    with av.open(io.BytesIO(avi)) as container:
        assert container.streams.video[0].frames == 77
    check_exact(bytes(avi))
    assert len(Video(avi)) == 40


@pytest.fixture
def decoded(monkeypatch):
    """The frames that the decoder has made."""
    made, real = [], _frames._decoded
    monkeypatch.setattr(
        _frames, "_decoded", lambda *given: made.extend(found := real(*given)) or found
    )
    return made


@pytest.mark.parametrize("format", ["mp4", "matroska"])
@pytest.mark.parametrize(
    "codec", ["h264", "h264, open groups", "h265", "h265, open groups", "vp9", "av1"]
)
def test_it_seeks_and_skips(codec, format, decoded):
    video = Video(encode(codec, format, range(120)))
    decoded.clear()
    video[[20, 105]]
    assert len(decoded) <= (16 if codec.startswith("h264") else 28)


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_a_phones_rotation(rotation):
    upright = torch.rot90(plain(encode(rotation=rotation))[0], rotation // 90, (2, 3))
    assert_same(Video(encode(rotation=rotation))[:], upright)


@pytest.mark.parametrize(
    ("matrix", "upright"),
    [
        ((-1, 0, 0, 1), lambda frames: frames.flip(3)),
        ((1, 0, 0, -1), lambda frames: frames.flip(2)),
        ((0, 1, 1, 0), lambda frames: frames.transpose(2, 3)),
    ],
)
def test_a_mirrored_video(matrix, upright):
    def stored(a, b, c, d):
        return struct.pack(">9i", *(2**16 * each for each in (a, b, 0, c, d, 0, 0, 0)), 2**30)

    before, _, after = encode().rpartition(stored(1, 0, 0, 1))  # The last is the track's.
    assert_same(Video(before + stored(*matrix) + after)[:], upright(plain(encode())[0]))


@pytest.mark.parametrize("form", ["mp4", "matroska"])
def test_times_that_are_in_the_order_of_decoding_are_not_believed(form):
    video, (frames, _) = Video(data := remux(encode("h264", "avi"), form)), plain(data)
    assert_same(torch.stack([video[number] for number in range(40)]), frames)


@pytest.mark.parametrize("colours", [(1, 1), (1, 2), (6, 1), (6, 2)])
def test_the_colour_matrix_and_range(colours):
    frame = Video(encode(times=range(1), pixels="yuv444p", colours=colours))[0].permute(1, 2, 0)
    assert np.abs(frame.numpy() - picture(0, 64, 80).astype(int)).mean() < 1


@pytest.mark.parametrize("size", [32, (20, 50), [100]])
def test_size_is_torchvisions_resize(size):
    assert_same(Video(encode(), size)[:5], v2.Resize(size)(plain(encode())[0][:5]))


def test_the_rate_and_the_kinds_of_index():
    video = Video(encode())
    assert (video.fps, Video(encode("h264", "matroska")).fps) == (25, 25)
    assert Video(encode("h264", "mp4", UNEVEN)).fps == pytest.approx(39 * 25 / 103)
    assert_same(video[torch.tensor([3, 1])], video[np.array([3, 1])])
    assert_same(video[np.int64(3)], video[range(3, 4)][0])
    assert video[5:5].shape == (0, 3, 64, 80)


def test_any_source_pickles_and_crosses_a_fork(tmp_path):
    (path := tmp_path / "http:a b.m3u8").write_bytes(encode())
    with open(path, "rb") as file:
        videos = [
            Video(source) for source in (path, str(path), encode(), io.BytesIO(encode()), file)
        ]
    for video in videos:
        expected = video[:]
        assert_same(pickle.loads(pickle.dumps(video))[:], expected)
    for kind in DataLoader, torch.utils.data.DataLoader:
        assert_same(torch.cat(list(kind(videos[0], 8, num_workers=2))), expected)


def sound():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4000), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


BAD = {
    "it is empty": lambda: b"",
    "no video": lambda: b"some text" * 100,
    "no video stream": sound,
    "truncated, to": lambda: encode()[:-200],
    "is truncated, to": lambda: encode("vp9", "webm")[:2000],
    "it is truncated": lambda: encode("mpeg4", "avi")[:9000],
    "or no video": lambda: b"ffconcat version 1.0\nfile good.mp4\n",
    "damaged, or no video": lambda: (
        b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\ngood.mp4\n#EXT-X-ENDLIST\n"
    ),
}


@pytest.mark.parametrize("text", BAD)
def test_a_bad_file_is_named_and_on_error_covers_it(tmp_path, text):
    (good := tmp_path / "good.mp4").write_bytes(encode())
    (path := tmp_path / "bad.mp4").write_bytes(BAD[text]())
    with pytest.raises(OSError, match=f"bad.mp4: .*{text}"):
        Video(path)
    options = {"transform": lambda _, path: Video(path)[0], "on_error": "skip"}
    assert len(list(DataLoader([path, good], **options))) == 1


def test_damage_gives_an_error_and_no_made_up_frame():
    data = bytearray(encode())
    with av.open(io.BytesIO(data)) as container:
        packet = [each for each in container.demux(video=0) if each.is_keyframe][1]
    data[packet.pos + 20 : packet.pos + packet.size] = bytes(packet.size - 20)
    video, (frames, _) = Video(data), plain(encode())
    assert_same(video[[3, 30]], frames[[3, 30]])
    for number in range(12, 24):
        with pytest.raises(OSError, match="damaged"):
            video[number]


def test_what_else_is_refused(tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(encode())
    with pytest.raises(IndexError, match=r"clip.mp4 has 40 frames, and no frame 40"):
        Video(path)[[0, 40]]
    with pytest.raises(OSError, match="80x64, which is past max_pixels=5000"):
        Video(path, max_pixels=5000)
    with pytest.raises(FileNotFoundError):
        Video(f"file://{path}")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        Video(tmp_path / "pipe")
    with pytest.raises(ValueError, match="size must"):
        Video(path, (1, 2, 3))
    with pytest.raises(OSError, match="truncated"):
        Video(encode("h265", "mpegts")[:-1000])
    whole = encode("h264", "matroska")
    with pytest.raises(OSError, match="damaged, at byte"):  # FFmpeg would skip a cluster.
        Video(whole[:2500] + bytes(400) + whole[2900:])
    video = Video(path)
    with pytest.raises(TypeError, match="one axis"):
        video[0, 1]
    os.link(path, tmp_path / "link")
    assert_same(video[0], plain(encode())[0][0])
    path.write_bytes(encode("vp9"))
    with pytest.raises(OSError, match=r"clip.mp4: it has changed"):
        video[0]


@pytest.mark.parametrize(
    "name", ["h264, mp4", "h265, open groups, matroska", "vp9, webm", "av1, mp4"]
)
def test_torchcodec_agrees(name):
    try:
        from torchcodec.decoders import VideoDecoder

        theirs = VideoDecoder(encode(*FILES[name]), num_ffmpeg_threads=1)
    except (ImportError, OSError, RuntimeError):
        pytest.skip("needs torchcodec, with the system's FFmpeg")
    assert_same(Video(encode(*FILES[name]))[:], theirs[:])
