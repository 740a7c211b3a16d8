"""Where a loader's cache lies, and how long it stays there."""

import fcntl
import glob
import os
import shutil
import tempfile
import uuid
from contextlib import suppress
from typing import BinaryIO

from headrace._core import lifetime
from headrace._images.cache.store import FORMAT, Store

_PREFIX = "headrace-temporary-"
# The trainer keeps this file locked. The system unlocks it when the trainer ends, however it ends.
_OWNER = "owner"


class Cache:
    """The `cache` option of one loader. Nothing is on disk before `open`."""

    def __init__(self, path: str | os.PathLike[str] | None, limit: int | None) -> None:
        """Without a path it is temporary. Without a limit it takes half of the free space."""
        self._root = os.path.abspath(os.path.expanduser(path or _temporary_name()))
        self._limit = limit
        self._temporary = None if path else _Temporary(self._root)
        self._is_open = False
        self.store = Store(os.path.join(self._root, FORMAT), is_temporary=not path)

    def open(self) -> None:
        if self._is_open:
            return
        if self._temporary:
            _remove_abandoned()
            lifetime.watch(self.store, self._temporary)  # A running iterator holds the store.
            self._temporary.make()
        try:
            os.makedirs(self.store.folder, exist_ok=True)
        except OSError as error:
            raise type(error)(f"cache cannot use the folder {self._root!r}: {error}") from None
        self.store.tidy()
        # What is held counts as free, or each run would take half of what the last one left.
        free = shutil.disk_usage(self._root).free + self.store.held()
        self.store.limit = free // 2 if self._limit is None else self._limit
        self._is_open = True

    def close(self) -> None:
        self._is_open = False
        if self._temporary:
            lifetime.shut_down(self._temporary)


class _Temporary:
    """Implements `Service`, so that the folder is removed on collection and at exit too."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._owner: BinaryIO | None = None

    def make(self) -> None:
        os.makedirs(self._root, mode=0o700, exist_ok=True)
        # The file gets its name only once it is locked, or another run could take it for abandoned.
        self._owner = open(f"{self._root}/{_OWNER}.new", "wb")  # noqa: SIM115
        fcntl.flock(self._owner, fcntl.LOCK_EX)
        os.replace(self._owner.name, f"{self._root}/{_OWNER}")

    def stop(self) -> None:
        pass

    def join(self, deadline: float) -> None:
        _remove(self._root)
        if self._owner:
            self._owner.close()


def _temporary_name() -> str:
    return os.path.join(tempfile.gettempdir(), f"{_PREFIX}{uuid.uuid4().hex}")


def _remove(root: str) -> None:
    with suppress(OSError):
        # Under a new name, no worker that is still running can add to it.
        os.rename(root, doomed := _temporary_name())
        Store(os.path.join(doomed, FORMAT), is_temporary=True).clear()
        os.unlink(f"{doomed}/{_OWNER}")
        os.rmdir(doomed)


def _remove_abandoned() -> None:
    for root in glob.glob(f"{glob.escape(tempfile.gettempdir())}/{_PREFIX}{'[0-9a-f]' * 32}"):
        with suppress(OSError), open(f"{root}/{_OWNER}", "rb") as owner:
            if os.lstat(root).st_uid == os.getuid() and not os.path.islink(root):
                fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(root)
