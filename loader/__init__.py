"""A drop-in replacement for PyTorch's DataLoader: the same batches, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace._accelerate import enable_accelerate
from headrace._dataloader import DataLoader
from headrace._resume.loader import StatefulDataLoader
from headrace._scope import sample_rng

__all__ = [
    "DataLoader",
    "GraphDecoder",
    "ImageDecoder",
    "StatefulDataLoader",
    "enable_accelerate",
    "sample_rng",
]

if TYPE_CHECKING:
    from headrace._decode.graph_decoder import GraphDecoder
    from headrace._decode.image_decoder import ImageDecoder
else:
    # These need torchvision, whose import would double the start-up time of every spawned worker.
    _LAZY = {"GraphDecoder": "graph_decoder", "ImageDecoder": "image_decoder"}

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        return getattr(import_module(f"headrace._decode.{_LAZY[name]}"), name)
