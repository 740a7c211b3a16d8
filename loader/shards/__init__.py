"""WebDataset's tar files as a map-style dataset, from a disk or from any fsspec URL."""

from ._dataset import TarShards

__all__ = ["TarShards"]
