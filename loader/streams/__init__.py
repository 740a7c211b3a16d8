"""Shuffle, mix and pack iterable datasets, with a small state from which they resume exactly."""

from ._mix import mix
from ._pack import pack
from ._shuffle import shuffle
from ._stream import Stream

__all__ = ["Stream", "mix", "pack", "shuffle"]
