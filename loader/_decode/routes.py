"""Where each step ran for an image, in the words of `explain()`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from headrace._core.messages import Route

FROM_CACHE = "from the cache"
BY_DATASET = "by the dataset's own code"
LOOKED = "worker, by its own code, which needs the pixels"
_MOST_ROUTES = 4


class Mark(NamedTuple):
    """One step of a transform, as an image passed it."""

    name: str
    # How many operations the image had before it. Below 0 once the step's pixels have been made.
    start: int
    # Where it ran, if that does not follow from `start`.
    place: str = ""


def settled(marks: tuple[Mark, ...], done: int, place: str) -> tuple[Mark, ...]:
    """`marks`, with `place` for the steps that made the first `done` operations."""
    return tuple(mark._replace(place=place) if mark.start < done else mark for mark in marks)


@lru_cache(maxsize=1024)
def route(decode: str, marks: tuple[Mark, ...], done: int = 0, rest: str = "worker") -> Route:
    """The worker runs the first `done` operations, and the others run in the place `rest`."""
    lines = [f"decode: {decode}"]
    for name, start, place in marks:
        lines.append(f"{name}: {place or (rest if start >= done else 'worker')}")
    return tuple(lines)


def hit_rate(routes: Mapping[Route, int]) -> float:
    """The share of the images that came from the cache."""
    hits = sum(
        n for steps, n in routes.items() if steps[0].startswith(f"decode: worker, {FROM_CACHE}")
    )
    return hits and hits / sum(routes.values())


def describe(routes: Mapping[Route, int]) -> list[str]:
    if len(routes) == 1:
        return list(*routes)
    total = sum(routes.values())
    ranked = sorted(routes.items(), key=lambda item: -item[1])
    lines = []
    for steps, images in ranked[:_MOST_ROUTES]:
        lines += [f"{images} of {total} images:", *(f"  {step}" for step in steps)]
    if others := sum(images for _, images in ranked[_MOST_ROUTES:]):
        lines.append(f"{others} of {total} images took other routes")
    return lines
