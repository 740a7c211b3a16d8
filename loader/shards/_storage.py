"""Finds shards and reads ranges of them. No error from here shows a URL's credentials."""

import glob
import io
import os
import random
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import IO, Any, NamedTuple, TypeVar

from braceexpand import braceexpand

T = TypeVar("T")
Urls = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_TRIES, _FIRST_PAUSE_SECONDS = 6, 0.1
_IN_FLIGHT = 64
# A shard is indexed in reads of this size, since a request for each header would take far longer.
_STREAMED_BYTES = 2**23
# What a store tells of a file's version.
_VALIDATORS = "ETag", "etag", "LastModified", "Last-Modified", "mtime", "generation", "Content-MD5"
# By process id, since a fork has none of its parent's threads.
_threads: dict[int, ThreadPoolExecutor] = {}


class Shard(NamedTuple):
    url: str
    size: int
    # It changes whenever the file does, as far as its store tells.
    version: str

    @property
    def name(self) -> str:
        return without_credentials(self.url)

    def __repr__(self) -> str:
        return self.name


class BadReply(OSError):
    """Other bytes came than were asked for."""


class IgnoredRange(OSError):
    """The server has sent the whole file."""


class Storage:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._opened: dict[tuple[int, str], tuple[Any, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self._options,)

    def find(self, urls: Urls) -> list[Shard]:
        given = [urls] if isinstance(urls, str | os.PathLike) else urls
        found = [url for pattern in given for url in self._expand(os.fspath(pattern))]
        if not found:
            raise ValueError("urls names no shard")
        if not any(map(is_remote, found)):
            return [*map(_local, found)]
        with ThreadPoolExecutor(_IN_FLIGHT) as threads:
            return [*threads.map(self._describe, found)]

    def read(
        self, shard: Shard, start: int, end: int, is_right: Callable[[bytes], bool] = bool
    ) -> bytes:
        """Raises `BadReply` unless `is_right` takes the bytes."""

        def once() -> bytes:
            if is_remote(shard.url):
                files, path = self._open(shard.url)
                data: bytes = files.cat_file(path, start=start, end=end)
            else:
                with open(shard.url, "rb") as file:
                    file.seek(start)
                    data = file.read(end - start)
            if len(data) > end - start:
                raise IgnoredRange("its server ignores requests for a range")
            if len(data) < end - start or not is_right(data):
                raise BadReply("it is shorter, or holds other files, than when it was indexed")
            return data

        return _retried(once, shard.url)

    def start_read(self, shard: Shard, *arguments: Any) -> Callable[[], bytes]:
        """Remote reads overlap. The function waits for this one."""
        if not is_remote(shard.url):
            return partial(self.read, shard, *arguments)
        if (pid := os.getpid()) not in _threads:
            _threads.setdefault(pid, ThreadPoolExecutor(_IN_FLIGHT, "shard-reader"))
        return _threads[pid].submit(self.read, shard, *arguments).result

    def stream(self, shard: Shard) -> AbstractContextManager[IO[bytes]]:
        if is_remote(shard.url):
            return io.BufferedReader(_Ranges(self, shard), _STREAMED_BYTES)
        return open(shard.url, "rb")

    def _expand(self, pattern: str) -> list[str]:
        if not is_remote(pattern) and os.path.exists(path := _local_path(pattern)):
            return [path]
        return [url for each in braceexpand(pattern, escape=False) for url in self._glob(each)]

    def _glob(self, url: str) -> list[str]:
        if not is_remote(url):
            is_glob = glob.has_magic(path := _local_path(url)) and not os.path.exists(path)
            found = sorted(glob.glob(path, recursive=True)) if is_glob else [path]
        elif re.search("[*]" if _is_http(url) else r"[*?\[]", without_credentials(url)):
            files, path = _retried(partial(self._open, url), url)
            found = sorted(map(files.unstrip_protocol, _retried(partial(files.glob, path), url)))
        else:
            found = [url]
        if not found:
            raise FileNotFoundError(f"no shard matches {without_credentials(url)}")
        return found

    def _describe(self, url: str) -> Shard:
        def once() -> Any:
            files, path = self._open(url)
            files.invalidate_cache(path)
            try:
                return files.info(path)
            except FileNotFoundError as error:  # Over HTTP, it stands for any failure.
                raise error.__cause__ or error from None

        if not is_remote(url):
            return _local(url)
        info = _retried(once, url)
        if info.get("size") is None:
            raise OSError(f"cannot read {without_credentials(url)}: its server gives no size")
        return Shard(url, info["size"], " ".join(str(info[n]) for n in _VALIDATORS if n in info))

    def _open(self, url: str) -> tuple[Any, str]:
        """A file system and a path in it. A fork needs a client of its own."""
        if (key := (os.getpid(), url)) not in self._opened:
            import fsspec

            self._opened[key] = fsspec.core.url_to_fs(url, **self._options)
        return self._opened[key]


class _Ranges(io.RawIOBase):
    """A remote shard as a file."""

    def __init__(self, storage: Storage, shard: Shard) -> None:
        self._storage, self._shard, self._position = storage, shard, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._shard.size)
        if start >= end:
            return 0
        buffer[: end - start] = self._storage.read(self._shard, start, end)
        self._position = end
        return end - start


def is_remote(url: str) -> bool:
    return "://" in url and not url.startswith("file://")


def without_credentials(url: str) -> str:
    """Without a user, a password and a query. In other stores, a lone "?" is a glob."""
    query = r"\?.*" if _is_http(url) else r"\?[^?]*=.*"
    user = r"(?<=://)([^/]*@|[^/:]*:(?!\d*/).*@)"
    return re.sub(f"{user}|{query}", "", url) if is_remote(url) else url


def _is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _local_path(url: str) -> str:
    return os.path.abspath(os.path.expanduser(url.removeprefix("file://")))


def _local(path: str) -> Shard:
    status = os.stat(path)
    # A second change within the same tick of the file's clock would not show.
    tick = 0.05 if status.st_ctime_ns % 10**9 else 2.0
    if 0 < (wait := status.st_ctime + tick - time.time()) <= tick:
        time.sleep(wait)
        status = os.stat(path)
    return Shard(path, status.st_size, f"{status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}")


def _retried(call: Callable[[], T], url: str) -> T:
    if not is_remote(url):
        try:
            return call()
        except BadReply as error:
            raise BadReply(f"cannot read {url}: {error}") from None
    for number in range(_TRIES):
        try:
            return call()
        except ImportError:
            raise  # fsspec names the package that this kind of URL needs.
        except Exception as error:
            kind, cause, is_lasting = _judged(error)
        if is_lasting or number == _TRIES - 1:
            break
        # The global generators are the dataset's.
        time.sleep(_FIRST_PAUSE_SECONDS * 2**number * random.SystemRandom().uniform(0.5, 1.5))
    raise kind(f"cannot read {without_credentials(url)}: {cause}")


def _judged(error: Exception) -> tuple[type[OSError], str, bool]:
    """A client's own message may hold the URL, so only its type and its status are passed on."""
    if isinstance(error, BadReply | IgnoredRange):
        return type(error), str(error), isinstance(error, IgnoredRange)
    status = getattr(error, "status", None)
    cause = type(error).__name__ + (f", status {status}" if isinstance(status, int) else "")
    if isinstance(error, OSError) and error.errno:
        cause += f", {os.strerror(error.errno)}"
    if known := re.search(r"unexpected keyword argument '\w+'|Protocol not known: \w+", str(error)):
        cause += f", {known[0]}"
    if isinstance(error, FileNotFoundError) or status == 404:
        return FileNotFoundError, "there is no such file", True
    is_refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    return OSError, cause, is_refused or isinstance(error, PermissionError | ValueError | TypeError)
