"""Where a loader's cache lies, and how long it stays there."""

import fcntl
import glob
import os
import re
import tempfile
import threading
import uuid
from contextlib import suppress
from typing import BinaryIO

import platformdirs

from headrace._cache.store import FORMAT, Store, key_of
from headrace._core import lifetime

_PREFIX = "headrace-temporary-"
# The trainer keeps this file locked. The system unlocks it when the trainer ends, however it ends.
_OWNER = "owner"
_OLD_FORMAT = "headrace-cache-1"
# What a store of either format makes.
_OWN_FOLDER = re.compile(r"[0-9a-f]{1,2}|parts")
_OWN_FILE = re.compile(r"[0-9a-f]{32}(\.part)?|[0-9a-f]{40}-\d+")


class Cache:
    """The `cache` option of one loader. Nothing is on disk before `open`."""

    def __init__(self, path: str | os.PathLike[str] | None, limit: int | None) -> None:
        """Without a path it is temporary. Without a limit it shares half of the free space."""
        self._root = os.path.abspath(os.path.expanduser(path or _temporary_name()))
        self._temporary = None if path else _Temporary(self._root)
        self._is_open = False
        self.store = Store(os.path.join(self._root, FORMAT), is_temporary=not path)
        self.store.limit = limit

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
        if not self._temporary:
            _register(self._root)
        if os.path.isdir(old := f"{self._root}/{_OLD_FORMAT}"):  # This may take minutes.
            threading.Thread(target=_clear, args=(old,), name="headrace-clear", daemon=True).start()
        self.store.tidy()
        self.store.floor = _free_without_caches(self._root) // 2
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


def _temporary_roots() -> list[str]:
    return glob.glob(f"{glob.escape(tempfile.gettempdir())}/{_PREFIX}{'[0-9a-f]' * 32}")


def _registry() -> str:
    """It has a link to each of the user's lasting caches."""
    return os.path.join(platformdirs.user_cache_dir("headrace"), "caches")


def _register(root: str) -> None:
    with suppress(OSError):
        os.makedirs(_registry(), exist_ok=True)
        os.symlink(root, os.path.join(_registry(), key_of(root).hex()))


def _free_without_caches(root: str) -> int:
    """What caches hold counts as free, or each would take half of what the last one left."""
    held, device = {}, os.stat(root).st_dev
    for other in root, *_temporary_roots(), *glob.glob(f"{glob.escape(_registry())}/*"):
        with suppress(OSError):
            if (status := os.stat(other)).st_dev == device:
                held[status.st_ino] = Store(f"{other}/{FORMAT}", is_temporary=False).held()
    disk = os.statvfs(root)
    return disk.f_bavail * disk.f_frsize + sum(held.values())


def _clear(store: str) -> None:
    """Delete what a store has made, and nothing else."""
    with suppress(OSError):
        for folder in [
            f"{store}/{name}" for name in filter(_OWN_FOLDER.fullmatch, os.listdir(store))
        ]:
            with suppress(OSError):
                for name in filter(_OWN_FILE.fullmatch, os.listdir(folder)):
                    with suppress(FileNotFoundError):  # Another rank is clearing it too.
                        os.unlink(f"{folder}/{name}")
                os.rmdir(folder)
        with suppress(FileNotFoundError):
            os.unlink(f"{store}/ledger")
        os.rmdir(store)


def _remove(root: str) -> None:
    with suppress(OSError):
        # Under a new name, no worker that is still running can add to it.
        os.rename(root, doomed := _temporary_name())
        for name in FORMAT, _OLD_FORMAT:
            _clear(f"{doomed}/{name}")
        os.unlink(f"{doomed}/{_OWNER}")
        os.rmdir(doomed)


def _remove_abandoned() -> None:
    for root in _temporary_roots():
        with suppress(OSError), open(f"{root}/{_OWNER}", "rb") as owner:
            if os.lstat(root).st_uid == os.getuid() and not os.path.islink(root):
                fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(root)
