"""Finds frames by their numbers, and decodes no more than they need.

Frame `n` is the `n`th that a plain decode from the start gives. Where each packet is one frame
with a time of its own, sorting those times numbers the frames without decoding them. Any other
file is decoded from its start.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from ._container import BadVideo

_SEEKABLE_CODECS = "h264", "hevc", "vp9", "av1"
_SEEKABLE_FORMATS = "mov", "matroska"
_MOST_REORDERED = 17  # places that a frame may lie from its packet
_PROGRESSIVE = 0, 1  # FFmpeg's field orders: unknown, and progressive


class Index(NamedTuple):
    """What must be known of a video before its frames can be read."""

    times: NDArray[np.int64]  # of each frame, in ticks
    # The times of the keyframes. With none, the video is decoded from its start.
    keyframes: NDArray[np.int64]
    tick: tuple[int, int]  # in seconds, as a fraction
    fps: float
    size: tuple[int, int]  # height and width, as stored
    # What makes it upright: whether to transpose it, and then the steps along rows and columns.
    upright: tuple[bool, int, int]


class Lost(BadVideo):
    """Decoding has not led to the frames that the index promised."""

    def __str__(self) -> str:
        return "it is damaged: a frame is missing, or incomplete"


def read_index(stream: Any) -> Index:
    times, keyframes, first = [], [], None
    for packet in _packets(stream):
        if not packet.is_discard:  # An edit list leaves these out.
            times.append(packet.pts)
        if packet.is_keyframe:
            keyframes.append(packet.pts)
        if first is None:
            first = next(iter(_decoded(stream, packet)), None)
    first = first or next(iter(_decoded(stream, None)), None)
    if first is None:
        raise BadVideo("it has no frame")
    codec = stream.codec_context
    if (
        codec.codec.canonical_name in _SEEKABLE_CODECS
        and stream.container.format.name.startswith(_SEEKABLE_FORMATS)
        and codec.field_order in _PROGRESSIVE
        and len({*times} - {None}) == len(times)
        and _are_times_of_showing(times, codec.has_b_frames)
        and first.pts in times
        and None not in keyframes
        and keyframes == sorted(keyframes)
    ):
        # A file that was cut from a longer one starts with frames that cannot be decoded.
        times = sorted(time for time in times if time >= first.pts)
    else:
        times, keyframes = [], []
    tick = stream.time_base.numerator, stream.time_base.denominator
    fps, size = float(stream.guessed_rate or stream.average_rate or 0), (first.height, first.width)
    return Index(
        np.array(times, np.int64),
        np.array(keyframes, np.int64),
        tick,
        fps,
        size,
        _upright(first),
    )


def _are_times_of_showing(times: list[int], reorders: bool) -> bool:
    """Some files have the times of decoding in their place, and damage can move one anywhere."""
    moved = np.abs(np.argsort(times) - np.arange(len(times))).max(initial=0)
    return bool(0 < moved <= _MOST_REORDERED if reorders else not moved)


def _upright(frame: Any) -> tuple[bool, int, int]:
    """A display matrix may mirror too, which its angle does not tell."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, 1, 1
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
    down, across = (b, c) if abs(b) > abs(a) else (d, a)
    return abs(b) > abs(a), -1 if down < 0 else 1, -1 if across < 0 else 1


def counted(stream: Any, index: Index) -> Index:
    """The index of a video whose frames only decoding can count."""
    times = [frame.pts for frame in _all(stream)]
    evenly = np.arange(len(times)) * index.tick[1] / index.tick[0] / (index.fps or 1)
    return index._replace(times=np.sort(np.array(evenly if None in times else times, np.int64)))


def from_start(stream: Any, index: Index, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """These frames, whose numbers must be sorted and distinct, with no seeking or skipping."""
    if len(index.keyframes):
        times = index.times[numbers].tolist()
        yield from zip(
            numbers, _verified(stream, _packets(stream), times, index.times[0]), strict=True
        )
        return
    frames, last = _all(stream), -1
    for number in numbers:
        if (frame := next(itertools.islice(frames, number - last - 1, None), None)) is None:
            raise Lost
        yield (last := number), frame


def by_seeking(stream: Any, index: Index, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """The same. A frame that is shown before a keyframe needs the keyframe before that one."""
    if index.times[numbers[0]] < index.keyframes[0]:
        raise Lost
    starts = index.keyframes[np.searchsorted(index.keyframes, index.times[numbers], "right") - 1]
    for start, group in itertools.groupby(
        zip(starts.tolist(), numbers, strict=True), itemgetter(0)
    ):
        own = [number for _, number in group]
        times = index.times[own].tolist()
        stream.container.seek(start, stream=stream)
        packets = _needed(stream, start, {*times})
        yield from zip(own, _verified(stream, packets, times, start), strict=True)


def _needed(stream: Any, keyframe: int, wanted: set[int]) -> Iterator[Any]:
    """A container may go by the times of decoding, and so stop at an earlier keyframe."""
    codec = stream.codec_context
    # In H.265 a higher layer may refer to a "non-reference" frame, and in VP9 and AV1 each frame
    # leaves state for the next. So skipping is exact only in H.264.
    header = codec.extradata if codec.codec.canonical_name == "h264" else None
    width = header[4] % 4 + 1 if header and len(header) > 4 and header[0] == 1 else 0
    for packet in itertools.dropwhile(lambda packet: packet.pts != keyframe, _packets(stream)):
        if not width or packet.pts in wanted or _is_referred_to(memoryview(packet), width):
            yield packet


def _is_referred_to(data: memoryview, width: int) -> bool:
    """Each unit of an H.264 packet is its length, and a byte with two bits of `nal_ref_idc`."""
    start = 0
    while start + width < len(data) and not data[start + width] & 0x60:
        start += width + int.from_bytes(data[start : start + width], "big")
    return start != len(data)


def _verified(stream: Any, packets: Iterator[Any], times: list[int], first: int) -> Iterator[Any]:
    """The frames of these times. A decoder fills a damaged frame in from others, and goes on.

    So a frame is given only once all that were decoded before it have come out whole.
    """
    unsent, due = set(times), deque(times)
    pending: dict[int, Any] = {}  # in the order of decoding
    whole: dict[int, Any] = {}
    while due:
        packet = next(packets, None) if unsent else None
        if packet is not None and packet.pts >= first and not packet.is_discard:
            pending[packet.pts] = None
            unsent.discard(packet.pts)
        for frame in _decoded(stream, packet):
            if frame.pts in pending:
                is_late = any(each is None and time < frame.pts for time, each in pending.items())
                if is_late or frame.is_corrupt:
                    raise Lost
                pending[frame.pts] = frame
        for time in list(itertools.takewhile(pending.get, pending)):
            whole[time] = pending.pop(time)
        while due and due[0] in whole:
            yield whole[due.popleft()]
        whole = {time: frame for time, frame in whole.items() if due and time >= due[0]}
        if packet is None and due:
            raise Lost


def as_pixels(frame: Any, index: Index, converter: VideoReformatter) -> NDArray[np.uint8]:
    """Upright RGB of shape (H, W, 3), by the frame's own colour matrix and range."""
    if (frame.height, frame.width) != index.size:
        raise BadVideo(f"its frames change their size, to {frame.width}x{frame.height}")
    pixels: Any = converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    transposes, down, across = index.upright
    return np.ascontiguousarray((pixels.swapaxes(0, 1) if transposes else pixels)[::down, ::across])


def _packets(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        if packet.is_corrupt:
            raise BadVideo("it is truncated or damaged")
        if packet.size:
            yield packet


def _decoded(stream: Any, packet: Any) -> list[Any]:
    """With no packet, the frames that the decoder still holds."""
    frames: list[Any] = stream.codec_context.decode(packet)
    return frames


def _all(stream: Any) -> Iterator[Any]:
    for packet in itertools.chain(_packets(stream), [None]):
        for frame in _decoded(stream, packet):
            if frame.is_corrupt:
                raise BadVideo("it is damaged")
            yield frame
