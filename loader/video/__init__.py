"""Exact frames of video files, by their numbers. It needs PyAV, which is the extra `video`."""

from ._video import Video

__all__ = ["Video"]
