"""Tells a sound, ordinary JPEG from one that only Pillow may judge, without decoding it.

DALI stops at the end of its window, and makes a half-grey image of a file that Pillow refuses. But
libjpeg refuses a file only for its marker segments, never for the compressed data between them. So
a file is sound if its segments, with that data left out, decode as a tiny image.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_START, _END = b"\xff\xd8", b"\xff\xd9"
_FRAMES = 0xC0, 0xC1, 0xC2  # baseline, extended and progressive
_TABLES = 0xC4, 0xDB
_SCAN, _RESTART_INTERVAL, _COMMENT = 0xDA, 0xDD, 0xFE
_APPLICATION = range(0xE0, 0xF0)
_LONGEST_SIDE = 65500  # libjpeg's limit


def is_plain(image: Image.Image, data: bytes) -> bool:
    """False for a file that Pillow might refuse, or that DALI might decode differently."""
    if not isinstance(image, JpegImageFile) or image.format != "JPEG":
        return False
    stored_as_rgb = image.info.get("adobe_transform") == 0 or image.layer[0][0] == ord("R")
    if image.mode not in ("RGB", "L") or stored_as_rgb or max(image.size) > _LONGEST_SIDE:
        return False
    segments = _segments(data)
    return segments is not None and _decodes(segments, image.mode)


def _segments(data: bytes) -> bytes | None:
    """The file as one of 8x8 pixels with empty scans. None if a marker is out of place."""
    kept, position, restarts = [_START], 2, False
    markers = None
    while position < len(data) - 4 and data[position] == 0xFF:
        kind, start = data[position + 1], position
        position += 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        if kind in _FRAMES:
            kept.append(data[start : start + 5] + b"\0\x08\0\x08" + data[start + 9 : position])
        elif kind in _TABLES or kind in (_SCAN, _RESTART_INTERVAL):
            kept.append(data[start:position])
            restarts |= kind == _RESTART_INTERVAL
        elif markers is not None or not (kind in _APPLICATION or kind == _COMMENT):
            return None
        if kind == _SCAN:
            markers = markers or _markers(data, position, restarts)
            position = next((marker for marker in markers if marker >= position), len(data))
    return b"".join([*kept, _END]) if markers and data[position:] == _END else None


def _markers(data: bytes, start: int, restarts: bool) -> Iterator[int]:
    """Where the markers from `start` on lie. In compressed data, a zero follows each 0xFF."""
    content = np.frombuffer(data, np.uint8)[start:]
    after = (content[:-1] == 0xFF).view(np.uint8)
    is_marker = np.minimum(after, content[1:], out=after).view(bool)
    if not is_marker[:-1].any():  # Most files have only the one at their end.
        return iter([len(data) - 2] if is_marker[-1:].any() else [])
    places = is_marker.nonzero()[0]
    if restarts:
        places = places[content[places + 1] & 0xF8 != 0xD0]
    found: list[int] = (places + start).tolist()
    return iter(found)


@lru_cache(maxsize=64)  # Many encoders write the same tables into every file.
def _decodes(segments: bytes, mode: str) -> bool:
    try:
        Image.frombytes(mode, (8, 8), segments, "jpeg", mode, "")
    except (OSError, ValueError):
        return False
    return True
