"""The saved form of a stream's place. docs/formats.md gives the format."""

from __future__ import annotations

import ast
import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from headrace.samplers._checks import MAX_SIZE, integer, word

# Version 1 stands for the order of release 0.2.0, and a pass in that order goes on writing it.
VERSION = 2
COUNT = range(MAX_SIZE)
FLAG = range(2)
# The draws of a mix that has run out. A window or a worker has seen its end, which must then stay.
ALL_DRAWS = MAX_SIZE

# How far a stream has come, as a tuple of counts and of its sources' places. It holds no samples.
Place: TypeAlias = tuple[Any, ...]
# What a place looks like: a range stands for each count, and None for a source's own state.
Form: TypeAlias = "tuple[Form | range | None, ...]"


class Parts(tuple[Any, ...]):
    """The form of a mix's sources. A place may lack the last ones, which were added since."""


class Saved(NamedTuple):
    epoch: int
    worker: Place  # its number and the number of workers, by which a source splits itself
    place: Place
    is_old: bool
    num_replicas: int = 1
    # How many draws the outermost mix has made. A window above it may hold some of them.
    draws: int = 0
    earlier: tuple[tuple[int, tuple[float, ...]], ...] = ()  # as in `Reading`

    @classmethod
    def read(cls, state: Any, form_of: Callable[[bool], Form]) -> Saved:
        epoch = word("the state's epoch", state.get("epoch"))
        worker = _checked("worker", state.get("worker"), (COUNT, COUNT))
        if state["version"] == 1:
            return cls(epoch, worker, _checked("place", state.get("place"), form_of(True)), True)
        try:
            place, replicas, draws, rows = state["place"]
            earlier = tuple((int(until), (*map(float, weights),)) for until, weights in rows)
            counts = int(replicas), int(draws)
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"the state's place is damaged: {reprlib.repr(state.get('place'))}"
            ) from None
        return cls(epoch, worker, _checked("place", place, form_of(False)), False, *counts, earlier)

    def written(self, description: str) -> dict[str, Any]:
        # `torch.distributed.checkpoint` needs fixed keys, so all that varies is inside a tuple.
        whole = self.place, self.num_replicas, self.draws, self.earlier
        return {
            "version": 1 if self.is_old else VERSION,
            "stream": description,
            "epoch": self.epoch,
            "worker": self.worker,
            "place": self.place if self.is_old else whole,
        }

    def after(self, weights: tuple[float, ...], draws: int) -> Saved:
        """The same place in a mix whose first `draws` draws still go by `weights`."""
        return self._replace(draws=draws, earlier=(*self.earlier, (draws, weights)))


def earlier_weights(state: object, description: str) -> tuple[float, ...]:
    """Nothing for a state of this very stream. It raises for one of any other, unless that differs
    only in the outermost mix, by its weights or by lacking its last sources."""
    if not isinstance(state, Mapping):
        raise ValueError(f"a stream's state is a dict, not {reprlib.repr(state)}")
    if (version := state.get("version")) not in (1, VERSION):
        raise ValueError(f"the state's version is {version!r}, but this stream's is {VERSION}")
    if (saved := state.get("stream")) == description:
        return ()
    with suppress(SyntaxError, TypeError, ValueError, LookupError):
        (theirs, their_mix), (ours, our_mix) = _with_mix(saved), _with_mix(description)
        weights = (*map(float, ast.literal_eval(their_mix.args[1])),)
        del our_mix.args[0].elts[len(weights) :]
        our_mix.args[1] = their_mix.args[1]
        if version == VERSION and ast.dump(theirs) == ast.dump(ours):
            return weights
    raise ValueError(f"the state's stream is {saved!r}, but this stream's is {description!r}")


def start_of(form: Form) -> Place:
    """The place before the first item."""
    return tuple(
        start_of(part) if isinstance(part, tuple) else None if part is None else 0 for part in form
    )


def _with_mix(description: Any) -> tuple[ast.AST, Any]:
    """A description reads as nested calls, once its sources are quoted. It is never run."""
    tree = ast.parse(re.sub(r"<[^<>]*>", r"'\g<0>'", description), mode="eval")
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return tree, [call for call in calls if getattr(call.func, "id", "") == "mix"][0]  # noqa: RUF015


def _checked(name: str, saved: object, form: Form) -> Place:
    """`saved` as a place of this form. Lists, which JSON makes of tuples, are turned back."""
    if isinstance(form, Parts) and isinstance(saved, tuple | list):
        saved = *saved, *start_of(form[len(saved) :])
    if not isinstance(saved, tuple | list) or len(saved) != len(form):
        raise ValueError(
            f"the state's {name} must be {len(form)} values, not {reprlib.repr(saved)}"
        )
    place: list[object] = []
    for index, (value, part) in enumerate(zip(saved, form, strict=True)):
        where = f"{name}[{index}]"
        if isinstance(part, tuple):
            place.append(_checked(where, value, part))
        elif isinstance(part, range):
            place.append(integer(f"the state's {where}", value, 0, part[-1]))
        elif value is None or type(value) is int:
            place.append(value)
        elif isinstance(value, tuple | list) and len(value) == 2:
            place.append(tuple(value))
        else:
            raise ValueError(
                f"the state's {where} must be a pair, a number or None, not {reprlib.repr(value)}"
            )
    return tuple(place)
