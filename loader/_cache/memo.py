"""Looks a reader's call up in the cache of the loader that is running it."""

from __future__ import annotations

import functools
import inspect
import os
import pkgutil
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from types import MethodType
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import numpy as np
import torch
from xxhash import xxh3_128_digest

from headrace._cache import identity, opened, values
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
# A process makes each function's first few results twice, to see whether they repeat.
_REPEATED_MISSES = 3
_repeated: Counter[object] = Counter()
# A table that fills changes a function now and then. This many changes in a row are no such table.
_MOST_CHANGES = 20
_changes: Counter[object] = Counter()
_LONGEST_PATH = 4096
_SOURCES = str, os.PathLike, bytes, bytearray, memoryview, np.ndarray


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

    def call(
        self,
        reader: str,
        key: object,
        paths: list[str],
        compute: Callable[[], Any],
        may_store: Callable[[bytes], bool] = bool,
    ) -> Any:
        """What `compute` returns, which must depend on `key` and on the files that it reads alone.

        Those are `paths`, and any others that it is seen to open. An entry lists the others.
        """
        files = {os.path.abspath(path): identity.status_if_file(path) for path in paths}
        given, entry = len(files), key_of(key, self._digests(paths))
        data, others = self.store.read(entry), key_of(entry, "other files")
        if data is None and (names := self.store.read(others)) is not None:
            data = self.store.read(self._key_with(entry, values.decode(names)))
        self.count(reader, is_hit=data is not None)
        if data is not None:
            return values.decode(data)

        encoded = _encoded(reader, functools.partial(opened.call_noting, files, compute))
        more = list(files)[given:]
        whole = self._key_with(entry, more) if more else entry
        is_same = all(identity.status_if_file(path) == status for path, status in files.items())
        if is_same and entry == key_of(key, self._digests(paths)) and may_store(encoded):
            if more:
                self.write(others, values.encode(more))
            self.write(whole, encoded)
        # A miss gives just what a hit would.
        return values.decode(np.frombuffer(encoded, np.uint8).copy())

    def _key_with(self, entry: bytes, others: list[str]) -> bytes:
        return key_of(entry, others, self._digests(others))

    def _digests(self, paths: list[str]) -> list[bytes | None]:
        return [self._digest_at(path) for path in paths]

    def _digest_at(self, path: str) -> bytes | None:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return None
        with open(path, "rb", buffering=0) as file:
            return self.digest_of(file.fileno())


def _encoded(reader: str, compute: Callable[[], Any]) -> bytes:
    # No sample's generator, and no deferred image, must get into a stored result.
    result = call_with(context.current, None, compute)
    try:
        return values.encode(result)
    except TypeError as error:
        raise TypeError(f"the result of {reader} cannot be cached: {error}") from None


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
        if not self._reads_a_file(arguments[:1] or keywords.values(), paths):
            visit.count(self._name, is_hit=False)
            return call()
        key = fingerprint.digest, xxh3_128_digest(given)
        compute = functools.partial(self._compute, call, fingerprint, visit.is_threaded)
        may_store = functools.partial(self._may_store, call, fingerprint, visit)
        result: T = visit.call(self._name, key, paths, compute, may_store)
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

    def _reads_a_file(self, given: Iterable[Any], paths: list[str]) -> bool:
        """Without a file there is no telling when its result changes, or it is about to raise."""
        if not (sources := [each for each in given if isinstance(each, _SOURCES)]):
            raise TypeError(f"{self._name} cannot be cached: it must take a path or bytes first")
        return any(
            not isinstance(each, str | os.PathLike) or os.fspath(each) in paths for each in sources
        )

    def _compute(self, call: Callable[[], T], fingerprint: Fingerprint, is_threaded: bool) -> T:
        # Other threads move the global generators too, so there only the named ones are watched.
        generators = [*fingerprint.generators, *([] if is_threaded else GLOBAL_GENERATORS)]
        before = [*map(state_of, generators)]
        with OwnDraws(self._refuse_draws) if is_threaded else nullcontext():
            result = call()
        if before != [*map(state_of, generators)]:
            self._refuse_draws()
        return result

    def _may_store(
        self, call: Callable[[], T], before: Fingerprint, visit: Visit, result: bytes
    ) -> bool:
        """Only a second call shows the draws of a generator that the function makes itself."""
        name, code = self._name, getattr(self._function, "__code__", self._name)
        if Fingerprint(self._function).digest != before.digest:
            _changes[code] += 1
            if _changes[code] == _MOST_CHANGES:
                text = f"{name} changes something that it uses at every call, so it is not cached."
                visit.notices.append(text)
            return False
        _changes[code] = 0
        if _repeated[code] >= _REPEATED_MISSES:
            return True
        again = _encoded(name, call)
        if Fingerprint(self._function).digest != before.digest:
            return False
        if again != result:
            self._refuse_draws()
        _repeated[code] += 1
        return True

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
        # Paths are often kept as bytes.
        if isinstance(value, bytes) and len(value) < _LONGEST_PATH and os.path.isfile(value):
            paths.append(os.fsdecode(value))
        if isinstance(value, np.dtype | torch.dtype) or _is_numpys_type(value):
            return type(value).__name__, str(value)
        return (
            xxh3_128_digest(value) if isinstance(value, bytes | bytearray | memoryview) else value
        )

    return values.encode(plain(arguments))


def _is_numpys_type(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, np.generic)
