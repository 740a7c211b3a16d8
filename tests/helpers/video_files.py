"""Short videos in which every frame differs, and their plain decode."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import torch

X264 = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
X265 = f"{X264}:log-level=none:pools=none:frame-threads=1"
ENCODERS = {
    "h264": ("libx264", {"x264-params": X264}),
    "h264, open groups": ("libx264", {"x264-params": f"{X264}:open-gop=1"}),
    "h264, intra refresh": ("libx264", {"x264-params": "keyint=12:intra-refresh=1:bframes=0"}),
    "h265": ("libx265", {"x265-params": f"{X265}:open-gop=0"}),
    "h265, open groups": ("libx265", {"x265-params": f"{X265}:open-gop=1:temporal-layers=3"}),
    "vp9": ("libvpx-vp9", {"g": "12", "auto-alt-ref": "1", "lag-in-frames": "8", "cpu-used": "5"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "11", "svtav1-params": "lp=1"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
}


def picture(number, height, width):
    rows, columns = np.mgrid[:height, :width]
    waves = [
        np.sin((columns + 3 * number) / 7),
        np.cos((rows - 2 * number) / 5),
        np.sin(rows / 9 + number),
    ]
    return (128 + 100 * np.stack(waves, -1)).astype(np.uint8)


@functools.cache
def encode(
    codec="h264",
    format="mp4",
    times=range(40),
    size=(64, 80),
    pixels="yuv420p",
    rotation=0,
    colours=None,
):
    """`times` are in 25ths of a second. `colours` are FFmpeg's numbers for a matrix and a range."""
    file, (name, options) = io.BytesIO(), ENCODERS[codec]
    with av.open(file, "w", format) as container:
        stream = container.add_stream(name, 25, options | ({"qp": "0"} if colours else {}))
        (stream.height, stream.width), stream.pix_fmt = size, pixels
        if rotation:
            stream.set_display_rotation(rotation)
        how = {}
        if colours:
            stream.colorspace, stream.color_range = colours
            how = {
                "dst_colorspace": {1: "itu709", 6: "itu601"}[colours[0]],
                "dst_color_range": colours[1],
            }
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(picture(number, *size), "rgb24")
            frame = frame.reformat(format=pixels, threads=1, **how)
            frame.pts, frame.time_base = time, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def remux(data, format, first=0, shift=0, **options):
    """The packets from keyframe number `first` on, with `shift` seconds added to their times."""
    with (
        av.open(io.BytesIO(data)) as source,
        av.open(file := io.BytesIO(), "w", format, options) as out,
    ):
        stream, keyframes = out.add_stream_from_template(source.streams.video[0]), -1
        for packet in source.demux(video=0):
            keyframes += packet.is_keyframe
            if packet.size and keyframes >= first:
                ticks = round(shift / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts + ticks,
                    packet.dts + ticks,
                    stream,
                )
                out.mux(packet)
    return file.getvalue()


def plain(data):
    """All frames as (T, C, H, W), and their times."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].thread_count = 1
        frames = list(container.decode(video=0))
        pixels = np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), [frame.time for frame in frames]
