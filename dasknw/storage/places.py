"""A path on a disk or in a store, and the few questions that listing asks of either."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dasknw.storage.files import DataFile
from dasknw.storage.filesystems import implements, is_local, local_path, open_filesystem
from dasknw.storage.requests import StorageOptions, reaching, retry

Found = Iterator[tuple[str, DataFile]]  # each with its path in the place

_CHAIN = re.compile(r"^((?:\w*cached?(?:://)?::)*)(.*?)(::.*)?$")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def glob_reader(pattern: str) -> Callable[[list[str]], bool]:
    """Return a test of a path's parts. A glob reads each file it matches, and each such folder."""
    from fsspec.utils import glob_translate

    match = re.compile(glob_translate(pattern)).match
    return lambda names: any(match("/".join(names[: at + 1])) for at in range(len(names)))


class Disk:
    """A local path. The standard library lists faster than fsspec, and gives exact times."""

    is_folder = staticmethod(os.path.isdir)

    def __init__(self, url: str) -> None:
        self.path = local_path(url)
        self.names = cache(os.listdir)

    def url(self, path: str) -> str:
        return path

    file_url = url

    def file(self) -> DataFile | None:
        return DataFile.on_disk(self.path) if os.path.isfile(self.path) else None

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def walk(self, path: str, above: frozenset[str] = frozenset()) -> Found:
        if not os.path.isdir(path):
            with reaching(path):
                yield path, DataFile.on_disk(path)
        elif (real := os.path.realpath(path)) not in above:  # links can form a loop
            for name in self.names(path):
                if not is_hidden(name):
                    yield from self.walk(os.path.join(path, name), above | {real})

    def glob(self, root: str) -> Found:
        for path in glob.iglob(glob.escape(root) + self.path[len(root) :], recursive=True):
            yield from self.walk(path)


class Store:
    """A URL that fsspec serves."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        self._filesystem, path = open_filesystem(url, storage_options)
        self._url, self._storage_options = url, storage_options
        self.path = path.rstrip("/")
        self._walked: dict[str, set[str]] = defaultdict(set)
        self._info, self._listed = cache(self._ask_info), cache(self._ask_names)
        # A URL and its path end alike, but may begin in any way: abfs://lake@account/a is lake/a.
        # In a chain such as zip://a::s3://b.zip, the path is in the first link that is no cache.
        caches, head, self._tail = _CHAIN.findall(url)[0]
        head = re.sub(r"^(\w+):?$", r"\1://", head.rstrip("/"))
        self._head, inner = (caches + head).split("/"), self.path.split("/")
        while inner and self._head[-1:] == inner[-1:]:
            del self._head[-1], inner[-1]
        self._implied = len(inner)

    def url(self, path: str) -> str:
        return "/".join(self._head + path.split("/")[self._implied :])

    def file_url(self, path: str) -> str:
        """Return the URL with any archive that holds it."""
        return self.url(path) + self._tail

    def is_folder(self, path: str) -> bool:
        return not path or self._info(path).get("type") == "directory"

    def file(self) -> DataFile | None:
        info = self._info(self.path) if self.path else {}
        if info.get("type") == "file":
            return DataFile.in_store(self._url, info, self._storage_options)
        return None

    def names(self, folder: str) -> Collection[str]:
        return self._walked[folder] if folder in self._walked else self._listed(folder)

    def read(self, path: str) -> bytes:
        return retry(self._filesystem.cat_file, path)

    def walk(self, path: str) -> Found:
        # fsspec's default `find` passes over a folder that it fails to list.
        if at_once := implements(self._filesystem, "find"):
            found = retry(self._filesystem.find, path, detail=True)
        else:
            found = {info["name"]: info for info in retry(self._filesystem.ls, path, detail=True)}
        for name, info in found.items():
            inner = stripped = name.rstrip("/")
            while len(inner) > len(path):
                inner, _, last = inner.rpartition("/")
                self._walked[inner].add(last)
            if info["type"] == "link" or info["size"] is None:
                info = self._info(name)
            if info.get("type") == "file" and name == stripped:
                yield name, DataFile.in_store(self.file_url(name), info, self._storage_options)
            elif info.get("type") == "directory" and not at_once:
                last = stripped[len(path) :].lstrip("/")
                if last and not is_hidden(last) and "?" not in last:  # index pages link to sorts
                    yield from self.walk(stripped)

    def glob(self, root: str) -> Found:
        # One listing of the root costs far fewer requests than one for each matching folder.
        reads = glob_reader(self.path[len(root) :].lstrip("/"))
        return (f for f in self.walk(root) if reads(f[0][len(root) :].lstrip("/").split("/")))

    def _ask_names(self, folder: str) -> list[str]:
        paths = retry(self._filesystem.ls, folder, detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def _ask_info(self, path: str) -> dict:
        try:
            info = retry(self._filesystem.info, path)
        except FileNotFoundError:
            return {}
        # Over HTTP, a folder is a page of links.
        return info | {"type": "directory"} if info.get("mimetype") == "text/html" else info


Place = Disk | Store


def place_of(url: str, storage_options: StorageOptions) -> Place:
    return Disk(url) if is_local(url) else Store(url, storage_options)


def plain_url(url: str) -> str:
    """Respell a URL from a table's log, where Hadoop writes file:/a for /a, and s3a for s3."""
    url = re.sub("^s3[an]://", "s3://", re.sub("^file:/+", "/", url))
    return local_path(url) if is_local(url) else url


def file_at(url: str, storage_options: StorageOptions) -> DataFile:
    with reaching(url, storage_options):
        if file := place_of(url, storage_options).file():
            return file
        raise FileNotFoundError


def read_bytes(
    url: str, storage_options: StorageOptions, start: int | None = None, stop: int | None = None
) -> bytes:
    with reaching(url, storage_options):
        filesystem, path = open_filesystem(url, storage_options)
        return retry(filesystem.cat_file, path, start=start, end=stop)


class Folder(NamedTuple):
    """A folder that may be a table."""

    place: Place
    path: str
    names: Collection[str]  # directly in it, hidden ones included
    files: Collection[str]  # the data files asked for below it, by their paths within it

    def read(self, name: str) -> bytes:
        return self.place.read(os.path.join(self.path, name))
