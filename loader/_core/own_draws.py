"""Gives a sample on a thread a generator of its own, since threads share torch's global one."""

import random
import sys
from collections.abc import Awaitable, Callable, Generator
from functools import cache, wraps
from types import FrameType, coroutine
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_FUNCTIONS = "rand randn randint randperm normal bernoulli multinomial poisson binomial"
_METHODS = "uniform_ normal_ random_ bernoulli_ exponential_ bernoulli multinomial"
_DRAWS = {getattr(torch, name) for name in _FUNCTIONS.split()}
_DRAWS |= {getattr(torch.Tensor, name) for name in _METHODS.split()}
_SETTERS = {"manual_seed", "seed", "set_state", "setstate"}
_SHARED = torch.default_generator, random.random.__self__  # type: ignore[attr-defined]


class OwnDraws(TorchFunctionMode):
    """Inside this, the thread draws from another generator in place of torch's global one."""

    def __init__(self, generator: Callable[[], torch.Generator]) -> None:
        self._generator = generator

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _DRAWS and kwargs.get("generator") is None:
            first = args[0] if args else None
            device = first.device if isinstance(first, torch.Tensor) else kwargs.get("device")
            if torch.device(device or "cpu").type == "cpu":
                kwargs = {**kwargs, "generator": self._generator()}
        return function(*args, **kwargs)


def call_with_own_draws(
    generator: Callable[[], torch.Generator],
    from_start: bool,
    function: Callable[..., T],
    *arguments: Any,
) -> T:
    """Raises if `function` seeds a global generator, as is done to crop a mask like its image.

    Only a profiler sees that however it is spelled. It slows Python down, so without `from_start`
    it begins at the first draw, when the sample has usually been read.
    """
    seeded: list[str] = []
    _show_numpys_setters()

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and called.__name__ in _SETTERS:
            if any(called.__self__ is each for each in _SHARED):
                seeded.append(called.__name__)
        elif event == "call" and frame.f_code is _NUMPYS_SETTER:
            seeded.append(frame.f_locals["original"].__name__)

    def watched_generator() -> torch.Generator:
        if sys.getprofile() is None:
            sys.setprofile(watch)
        return generator()

    try:
        if from_start and sys.getprofile() is None:
            sys.setprofile(watch)
        with OwnDraws(watched_generator):
            return function(*arguments)
    finally:
        if sys.getprofile() is watch:
            sys.setprofile(None)
        if seeded:
            raise RuntimeError(
                f"the dataset calls {seeded[0]}() on a global generator, as is done to crop an "
                "image and its mask alike. Threads share those, so the crops would differ. Use "
                "process workers without item_concurrency, or give the image and its mask to one "
                "v2 transform."
            )


@cache
def _show_numpys_setters() -> None:
    """They are compiled in a way that hides their calls from a profiler."""
    for name in "seed", "set_state":
        original = getattr(np.random, name)
        setattr(np.random, name, _visible(original))


def _visible(original: Callable[..., T]) -> Callable[..., T]:
    @wraps(original)
    def numpys_setter(*arguments: Any, **keywords: Any) -> T:
        return original(*arguments, **keywords)

    numpys_setter.__module__, numpys_setter.__qualname__ = "numpy.random", original.__name__
    return numpys_setter


_NUMPYS_SETTER = _visible(print).__code__


@coroutine
def awaited_by(run: Callable[..., Any], awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
    """Await with each step inside `run`, since tasks take turns on one thread."""
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            signal = run(resume, value)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            resume, value = steps.send, (yield signal)
        except BaseException as error:
            resume, value = steps.throw, error
