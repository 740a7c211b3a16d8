"""Lets Lightning Fabric count epochs on from where a `StatefulDataLoader` stands."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from headrace._integrations.hooks import wrap
from headrace._resume.tracker import tracker_of


def install() -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        if wrappers := sys.modules.get(f"{package}.wrappers"):
            wrap(wrappers._FabricDataLoader, "__iter__", _iterate)


def _iterate(original: Callable[[Any], Iterator[object]], wrapper: Any) -> Iterator[object]:
    """Fabric names each epoch by its own count of passes, which is 0 again after a restart."""
    tracker = tracker_of(wrapper._dataloader)
    if tracker and tracker.is_chosen:
        wrapper._num_iter_calls = tracker.upcoming().epoch
    yield from original(wrapper)
