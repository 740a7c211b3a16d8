"""Recognises a state of torchdata's `StatefulDataLoader`, whose place ours takes."""

from collections.abc import Mapping

# It saves the first key without workers, and the second with them.
_KEYS = {"_num_yielded", "_snapshot"}


def refuse_its_state(state: object) -> None:
    if isinstance(state, Mapping) and _KEYS & state.keys():
        raise ValueError(
            "this state was saved by torchdata's StatefulDataLoader, which shuffles and seeds in "
            "another way, so headrace cannot go on from it. Finish the epoch with torchdata, then "
            "leave the state out and call set_epoch with the next epoch."
        )
