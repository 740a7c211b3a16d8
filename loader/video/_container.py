"""Opens a video file with FFmpeg, as that one file and nothing else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import av

# A playlist, or a list of files to join, would make FFmpeg open whatever it names.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf"
_EBML, _SEGMENT, _CLUSTER = b"\x1a\x45\xdf\xa3", 0x08538067, 0x0F43B675
_TS_PACKET = 188
_BOXES = b"ftyp moov mdat moof free wide sidx uuid".split()


class BadVideo(OSError):
    """Its message does not name the file yet."""


@contextmanager
def video_stream(file: IO[bytes], max_pixels: int) -> Iterator[Any]:
    """The first video stream, which decodes on the calling thread."""
    file.seek(0)
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    # Probing would decode frames, at any size. The decoder finds out all that it needs.
    probing = {"skip_frame": "all", "max_pixels": str(max_pixels), "threads": "1"}
    try:
        with av.open(
            file, "r", options=probing, container_options=options, metadata_errors="ignore"
        ) as container:
            covers = av.stream.Disposition.attached_pic
            streams = [each for each in container.streams.video if not each.disposition & covers]
            if not streams or (codec := streams[0].codec_context) is None:
                raise BadVideo("it has no video stream that FFmpeg can decode")
            check_size(codec.height, codec.width, max_pixels)
            # By default a decoder hides damage. That of H.264 marks the frame, and if it is told to
            # raise, it also does so after a seek into an open group of pictures.
            strict = {} if codec.codec.canonical_name == "h264" else {"err_detect": "explode"}
            codec.options = {**strict, "max_pixels": str(4 * max_pixels)}
            codec.thread_count = 1
            yield streams[0]
    except av.FFmpegError as error:
        raise BadVideo(f"it is damaged, or no video in {_FORMATS} ({error.strerror})") from None


def check_size(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise BadVideo(f"its frames are {width}x{height}, which is past max_pixels={max_pixels}")


def check_whole(file: IO[bytes]) -> None:
    """FFmpeg takes the end of a truncated file for the end of the video."""
    if not (size := file.seek(0, os.SEEK_END)):
        raise BadVideo("it is empty")
    if (expected := _stated_size(file, size)) > size:
        raise BadVideo(f"it is truncated, to {size} of at least {expected} bytes")


def _stated_size(file: IO[bytes], size: int) -> int:
    """By its outermost parts, in MP4, Matroska, AVI and MPEG-TS. 0 where it does not say."""
    file.seek(0)
    start, end = file.read(12), 0
    if start.startswith(b"RIFF"):
        return 8 + int.from_bytes(start[4:8], "little") % 0xFFFFFFFF
    file.seek(0)
    if file.read(3 * _TS_PACKET)[::_TS_PACKET] == b"GGG":  # Each packet starts with that byte.
        return size + -size % _TS_PACKET
    if start.startswith(_EBML):
        return _matroska_size(file, size)
    while start[4:8] in (b"ftyp", b"moov", b"mdat", b"wide") and end < size:
        file.seek(end)
        box = file.read(16)
        length = int.from_bytes(box[:4], "big")
        length = int.from_bytes(box[8:], "big") if length == 1 else length
        # Cameras append data of their own, which is no box.
        if length < 8 or box[4:8] not in _BOXES:
            break
        end += length
    return end


def _matroska_size(file: IO[bytes], size: int) -> int:
    """It goes through every block, because FFmpeg passes over a damaged one in silence."""
    end = segment_end = 0
    while end < min(size, segment_end or size):
        file.seek(end)
        kind, length = _ebml_number(file), _ebml_number(file)
        end = file.tell() + (0 if kind in (_SEGMENT, _CLUSTER) else length)
        if kind == _SEGMENT and length:
            segment_end = end + length
    return max(end, segment_end)


def _ebml_number(file: IO[bytes]) -> int:
    """0 for the one that means "unknown", which a live recording has."""
    if not (first := (file.read(1) or b"\0")[0]):
        raise BadVideo(f"it is truncated or damaged, at byte {file.tell()}")
    length = 9 - first.bit_length()
    ones = 2 ** (7 * length) - 1
    number = int.from_bytes(bytes([first]) + file.read(length - 1), "big") & ones
    return 0 if number == ones else number
