"""Functions for a loader's `collate_fn`."""

from torch.utils.data import default_collate

from ._as_list import as_list
from ._pack import pack
from ._pad import pad

__all__ = ["as_list", "default_collate", "pack", "pad"]
