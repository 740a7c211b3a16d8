"""Looks a reader's call up in the cache of the loader that is running it."""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext, suppress
from types import MethodType
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import numpy as np
import torch
from xxhash import xxh3_128_digest

from headrace._cache import identity, values
from headrace._cache.code import GLOBAL_GENERATORS, Fingerprint, state_of
from headrace._cache.store import Store, key_of
from headrace._core import context
from headrace._core.messages import Line
from headrace._core.own_draws import OwnDraws
from headrace._core.scoped import call_with

Arguments = ParamSpec("Arguments")
T = TypeVar("T")
# How a line of `explain()` ends for a hit.
FROM_CACHE = "from the cache"


def hit_rate(lines: Mapping[Line, int]) -> float:
    """The share of the decoded files and frames that came from the cache."""
    decoded = {text: count for (_, text), count in lines.items() if text.startswith("decode:")}
    hits = sum(count for text, count in decoded.items() if text.endswith(FROM_CACHE))
    return hits and hits / sum(decoded.values())


class Visit:
    """One batch's use of the cache. Its lines and notices go to the trainer with the batch."""

    def __init__(self, store: Store, is_threaded: bool) -> None:
        self.store, self.is_threaded = store, is_threaded
        self.lines: Counter[Line] = Counter()
        self.notices: list[str] = []

    def count(self, reader: str, is_hit: bool) -> None:
        self.lines[0, f"decode: worker, {FROM_CACHE if is_hit else f'by {reader}'}"] += 1

    def digest_of(self, descriptor: int) -> bytes:
        return identity.digest_of(descriptor, self.store, self.notices.append)

    def write(self, key: bytes, data: bytes | memoryview) -> None:
        self.store.write(key, data, self.notices.append)

    def call(self, reader: str, key: object, paths: list[str], compute: Callable[[], Any]) -> Any:
        """What `compute` returns, which must depend on `key` and on the files at `paths` alone."""
        before = [identity.status_of(path) for path in paths]
        entry = key_of(key, digests := self._digests(paths))
        data = self.store.read(entry)
        self.count(reader, is_hit=data is not None)
        if data is None:
            # No sample's generator, and no deferred image, must get into a stored result.
            result = call_with(context.current, None, compute)
            try:
                encoded = values.encode(result)
            except TypeError as error:
                raise TypeError(f"the result of {reader} cannot be cached: {error}") from None
            with suppress(OSError):  # The function may have deleted its file.
                is_same = before == [identity.status_of(path) for path in paths]
                if is_same and digests == self._digests(paths):
                    self.write(entry, encoded)
            data = np.frombuffer(encoded, np.uint8).copy()  # A miss gives just what a hit would.
        return values.decode(data)

    def _digests(self, paths: list[str]) -> list[bytes]:
        with ExitStack() as stack:
            files = [stack.enter_context(open(path, "rb", buffering=0)) for path in paths]
            return [self.digest_of(file.fileno()) for file in files]


def current() -> Visit | None:
    """None unless this thread is loading a sample for a loader that has a cache."""
    sample = context.current.get()
    return None if sample is None else sample.batch.visit


def cached(function: Callable[Arguments, T]) -> Cached[Arguments, T]:
    """Keep a reader's results in the cache of whichever loader calls it.

    `function` takes a path or bytes, and then plain arguments. It returns arrays, tensors and
    numbers, or tuples, lists and dicts of them, and draws no random numbers. Outside a loader
    with `cache`, the result is the plain function.
    """
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise TypeError(f"cached takes a function that returns its result, not {function!r}")
    return Cached(function)


class Cached(Generic[Arguments, T]):
    def __init__(self, function: Callable[Arguments, T]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        # The fingerprint that entries go by, and the one that the latest call has left behind.
        self._prints = b"", b""

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> T:
        call = functools.partial(self._function, *arguments, **keywords)
        if (visit := current()) is None:
            return call()
        try:
            paths: list[str] = []
            given = _described((arguments, sorted(keywords.items())), paths)
            fingerprint = Fingerprint(self._function)
        except TypeError as error:
            raise TypeError(f"{self._name} cannot be cached: {error}") from None
        if not self._reads_a_file([*arguments, *keywords.values()], paths):
            visit.count(self._name, is_hit=False)
            return call()
        # What a function notes for itself, such as a table that it fills, changes no result.
        code, left = self._prints
        code = code if fingerprint.digest == left else fingerprint.digest
        key = code, xxh3_128_digest(given)
        compute = functools.partial(self._compute, call, code, fingerprint, visit.is_threaded)
        result: T = visit.call(self._name, key, paths, compute)
        return result

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        binds = instance is not None and inspect.isfunction(self._function)
        return Cached(MethodType(self._function, instance)) if binds else self

    def __reduce__(self) -> Any:
        """As a decorator it has taken its function's name, and is then pickled by that name."""
        with suppress(AttributeError, ImportError, ValueError):
            name: str = vars(self).get("__qualname__", "")
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return Cached, (self._function,)

    def _reads_a_file(self, given: list[Any], paths: list[str]) -> bool:
        """Without a file there is no telling when its result changes, or it is about to raise."""
        source = given[0] if given else None
        if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | np.ndarray):
            raise TypeError(f"{self._name} cannot be cached: it must take a path or bytes first")
        is_path = isinstance(source, str | os.PathLike)
        return not is_path or os.fspath(source) in paths  # type: ignore[arg-type]

    def _compute(
        self, call: Callable[[], T], code: bytes, fingerprint: Fingerprint, is_threaded: bool
    ) -> T:
        # Other threads move the global generators too, so there only the named ones are watched.
        generators = [*fingerprint.generators, *([] if is_threaded else GLOBAL_GENERATORS)]
        before = [*map(state_of, generators)]
        with OwnDraws(self._refuse_draws) if is_threaded else nullcontext():
            result = call()
        if before != [*map(state_of, generators)]:
            self._refuse_draws()
        self._prints = code, Fingerprint(self._function).digest
        return result

    def _refuse_draws(self) -> NoReturn:
        raise RuntimeError(
            f"{self._name} draws random numbers, and the cache would freeze them. Cache only the "
            "reading, and augment its result."
        )


def _described(arguments: Any, paths: list[str]) -> bytes:
    """The arguments as bytes. Each that names a file is added to `paths`."""

    def plain(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(plain, value))
        if type(value) is dict:
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, str | os.PathLike):
            if os.path.isfile(path := os.fsdecode(value)):
                paths.append(path)
            elif isinstance(value, os.PathLike) and os.path.isdir(path):
                raise TypeError(f"{path!r} is a folder: pass a list of its files")
            return type(value).__name__, str(path)
        if isinstance(value, np.dtype | torch.dtype) or _is_numpys_type(value):
            return type(value).__name__, str(value)
        return (
            xxh3_128_digest(value) if isinstance(value, bytes | bytearray | memoryview) else value
        )

    return values.encode(plain(arguments))


def _is_numpys_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic)
