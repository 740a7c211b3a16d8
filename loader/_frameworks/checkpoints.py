"""Keeps every rank's part of a state in a checkpoint that all ranks write together."""

import sys
from typing import Any

import torch.distributed as dist

from headrace._frameworks.hooks import Original, wrap
from headrace._resume.state import is_rank_part
from headrace.samplers._ranks import has_process_group


def gathered(state: dict[str, Any]) -> dict[str, Any]:
    """With the parts of all ranks. After an error, the others may never come to this collective."""
    if not has_process_group() or dist.get_world_size() == 1 or sys.exc_info()[1]:
        return state
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, {key: part for key, part in state.items() if is_rank_part(part)})
    return state | {key: part for each in parts for key, part in each.items()}


def install() -> None:
    if planners := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        takes = "self state_dict metadata"
        wrap(planners.DefaultLoadPlanner, "set_up_planner", _allow_missing_parts, takes)


def _allow_missing_parts(
    original: Original, planner: Any, state_dict: Any, metadata: Any = None, *rest: Any, **more: Any
) -> None:
    """The planner demands every key of a fresh state. A smaller or older job saved fewer parts."""
    original(planner, state_dict, metadata, *rest, **more)
    for key, (*path, last) in list(planner.mappings.items()) if metadata else ():
        if is_rank_part(planner.state_dict[key]) and key not in metadata.state_dict_metadata:
            del planner.state_dict[key], planner.mappings[key]
            state = state_dict
            for step in path:
                state = state[step]
            del state[last]
