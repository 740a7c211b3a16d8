"""A drop-in replacement for PyTorch's DataLoader: the same batches, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace import collate, samplers, streams
from headrace._cache.memo import cached
from headrace._core.context import sample_rng
from headrace._loader import DataLoader, StatefulDataLoader, enable_accelerate

__all__ = [
    "DataLoader",
    "GraphDecoder",
    "ImageDecoder",
    "StatefulDataLoader",
    "cached",
    "collate",
    "enable_accelerate",
    "sample_rng",
    "samplers",
    "shards",
    "streams",
]

__version__ = "0.3.0.dev0"

if TYPE_CHECKING:
    from headrace import shards
    from headrace import video as video  # It needs an extra, so `import *` leaves it out.
    from headrace._images.decoder import ImageDecoder
    from headrace._images.graph_decoder import GraphDecoder
else:
    # These need torchvision, whose import would double the start-up time of every spawned worker.
    _LAZY = {"GraphDecoder": "_images.graph_decoder", "ImageDecoder": "_images.decoder"}

    def __getattr__(name):
        if name in ("shards", "video"):
            return import_module(f"headrace.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        return getattr(import_module(f"headrace.{_LAZY[name]}"), name)
