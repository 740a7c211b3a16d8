"""Split, shuffle, mix and pack datasets, with a small state from which they resume exactly."""

from ._mix import mix
from ._pack import pack
from ._shuffle import shuffle
from ._source import split
from ._stream import Stream

__all__ = ["Stream", "mix", "pack", "shuffle", "split"]
