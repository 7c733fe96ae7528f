"""A store for work that later runs can reuse. Whatever goes wrong with it costs only time."""

import datetime as dt
import functools
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from dasknw.cache import entries
from dasknw.installation import source_digest
from dasknw.storage.filesystems import open_filesystem, write_whole
from dasknw.storage.requests import StorageOptions

log = logging.getLogger("dasknw")

SUFFIX = ".dasknw"
STAMP = "used"  # an empty entry, written again whenever a run uses its namespace
# Entries, stamps, and the drafts that a killed run left.
OWN_FILE = re.compile(rf"([0-9a-f]+)/({STAMP}|\.?[0-9a-f-]+){re.escape(SUFFIX)}")
IDLE_LIMIT = dt.timedelta(days=10)
MOST_IDLE_NAMESPACES = 32
LIBRARIES = ("llvmlite", "numba", "numpy", "pandas", "pyarrow", "scipy", "tzdata")
_SOURCE = source_digest()  # now, before an upgrade can replace what is loaded


@functools.cache
def code_digest() -> str:
    """Identify all the code that reads rows and sums them, so that no entry outlives an upgrade."""
    from importlib.metadata import version

    return " ".join([_SOURCE, *map(version, LIBRARIES)])


class Cache:
    """Values under keys of the form "<namespace hex>/<hex>", in a folder or at an fsspec URL."""

    def __init__(self, url: str, storage_options: StorageOptions = None) -> None:
        self._place = url, storage_options
        self._root = open_filesystem(*self._place)[1].rstrip("/")
        self._warned: set[str] = set()

    @property
    def _filesystem(self) -> AbstractFileSystem:
        return open_filesystem(*self._place)[0]  # threads cannot share every store's client

    def load(self, key: str) -> Any:
        """Return the value, or None if it is absent or damaged."""
        with self._tolerating("read"), suppress(FileNotFoundError):
            with self._filesystem.open(self._path(key), cache_type="none") as file:
                file.seek(0, os.SEEK_END)
                data = np.empty(file.tell(), np.uint8)
                file.seek(0)
                size = file.readinto(data)
            return entries.decode(data[:size], key + code_digest())
        return None

    def store(self, key: str, value: Any) -> None:
        """Write the entry whole or not at all."""
        self.store_bytes(key, entries.encode(value, key + code_digest()))  # code may differ here

    def store_bytes(self, key: str, parts: Sequence[Any]) -> None:
        with self._tolerating("write"):
            write_whole(self._filesystem, self._path(key), parts)

    def load_bytes(self, key: str, spans: Sequence[tuple[int, int]]) -> np.ndarray:
        """Return these ranges joined, or less if they cannot be read. The caller checks them."""
        parts = []
        if spans:
            with self._tolerating("read"), suppress(FileNotFoundError):
                paths, (starts, ends) = [self._path(key)] * len(spans), zip(*spans, strict=True)
                parts = self._filesystem.cat_ranges(paths, [*starts], [*ends], on_error="raise")
        return np.frombuffer(b"".join(part for part in parts if isinstance(part, bytes)), np.uint8)

    def sizes(self, namespace: str) -> dict[str, int]:
        """Return the bytes of each entry of a namespace."""
        with self._tolerating("read"), suppress(FileNotFoundError, NotADirectoryError):
            return {
                f"{namespace}/{file['name'].rpartition('/')[2].removesuffix(SUFFIX)}": file["size"]
                for file in self._filesystem.ls(f"{self._root}/{namespace}", detail=True)
            }
        return {}

    def remove(self, key: str) -> None:
        with self._tolerating("clean"), suppress(FileNotFoundError):  # another run did it first
            self._filesystem.rm_file(self._path(key))

    def sweep(self, keep: set[str]) -> None:
        """Remove all other entries of these keys' namespaces, and namespaces long unused."""
        with self._tolerating("clean"):
            used, present = set(map(_namespace, keep)), set(self._list())
            idle = set(map(_namespace, present)) - used
            # A killed run leaves no stamp: its namespace starts to age now.
            for namespace in used | {n for n in idle if f"{n}/{STAMP}" not in present}:
                write_whole(self._filesystem, self._path(f"{namespace}/{STAMP}"), [])
            expired = self._expired(idle)
            for key in present - keep - {f"{namespace}/{STAMP}" for namespace in used}:
                if _namespace(key) in used or _namespace(key) in expired:
                    self.remove(key)
            if isinstance(self._filesystem, LocalFileSystem):
                for namespace in expired:
                    with suppress(OSError):  # it holds someone else's files
                        os.rmdir(f"{self._root}/{namespace}")

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each store has its own; their text may quote credentials
            code = getattr(error, "errno", None)
            reason = os.strerror(code) if code else type(error).__name__
            if action not in self._warned:  # a broken cache fails for every entry
                self._warned.add(action)
                log.warning("Could not %s the cache (%s). This costs only time.", action, reason)

    def _expired(self, namespaces: set[str]) -> set[str]:
        used = {n: self._filesystem.modified(self._path(f"{n}/{STAMP}")) for n in namespaces}
        recent = sorted(used, key=used.__getitem__)[-MOST_IDLE_NAMESPACES:]
        oldest = dt.datetime.now(dt.UTC) - IDLE_LIMIT
        return namespaces - {namespace for namespace in recent if used[namespace] > oldest}

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}{SUFFIX}"

    def _list(self) -> Iterator[str]:
        """Yield the keys of the files that dasknw wrote, half-written ones included."""
        for path in self._filesystem.find(f"{self._root}/", 2):
            if OWN_FILE.fullmatch(name := path.removeprefix(f"{self._root}/")):
                yield name.removesuffix(SUFFIX)


def _namespace(key: str) -> str:
    return key.partition("/")[0]
