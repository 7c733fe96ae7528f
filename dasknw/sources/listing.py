"""Finds the data files that paths, folders and globs stand for."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from dasknw.errors import InputError
from dasknw.sources.files import DataFile
from dasknw.sources.storage import (
    StorageOptions,
    is_local,
    local_path,
    map_requests,
    open_filesystem,
    reaching,
    redact,
    retry,
)

_UNFINISHED = (".crc", ".tmp", ".inprogress", "._COPYING_", "_$folder$")
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_ICEBERG_LOG = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
_WILDCARD = re.compile(r"[*?[]")


class Listing(NamedTuple):
    files: list[DataFile]  # in natural order, each once
    root: str  # the deepest folder that holds everything named


def list_files(paths: Sequence[str], storage_options: StorageOptions = None) -> Listing:
    if not paths:
        raise InputError("No input is given. Name a Parquet file, a folder or a glob.")

    def expand(url: str) -> Listing:
        with reaching(url, storage_options):
            return _expand(_Disk(url) if is_local(url) else _Store(url, storage_options))

    listings = map_requests(expand, paths, remote=not all(map(is_local, paths)))
    found = (file for listing in listings for file in listing.files)
    distinct: dict[str, DataFile] = {}
    for file in sorted(found, key=_natural_order):
        distinct.setdefault(os.path.realpath(file.url) if file.local else file.url, file)
    levels = zip(*(listing.root.split("/") for listing in listings), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    return Listing(list(distinct.values()), "/".join(shared))


def _natural_order(file: DataFile) -> tuple:
    pieces = re.split(r"([0-9]+)", file.url.replace("/", "\0"))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], file.url


def _expand(place: "_Disk | _Store") -> Listing:
    root = place.path
    if file := place.file():
        return Listing([file], posixpath.dirname(file.url))
    if place.is_folder(root):
        files = list(place.walk(root))
    elif _WILDCARD.search(root):
        while _WILDCARD.search(root) and not place.is_folder(root):
            root = posixpath.dirname(root)
        files = list(place.glob(root))
    else:
        raise FileNotFoundError
    _refuse_table_above(place, root)
    root = place.url(root)
    files = [file for file in files if _is_data(file.url, root)]
    if not files:
        raise InputError(
            f"There is no data file in {redact(place.url(place.path))}. "
            "Check the path. Names that start with _ or . do not count."
        )
    return Listing(files, root)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_data(url: str, root: str) -> bool:
    if log := _ICEBERG_LOG.search(url):
        raise _table_error(url[: log.start()], "an Iceberg")
    names = url[len(root) :].split("/")
    for log_name in _TABLE_LOGS.keys() & names:
        raise _table_error(url.partition(f"/{log_name}")[0], _TABLE_LOGS[log_name])
    return not url.endswith(_UNFINISHED) and not any(map(_is_hidden, names))


def _refuse_table_above(place: "_Disk | _Store", folder: str) -> None:
    """A partition of a table, or a glob over it, holds dead files just as the table does."""
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    with suppress(PermissionError):  # a reader may be let into one partition alone
        for log_name, kind in _TABLE_LOGS.items():
            if place.is_folder(f"{folder}/{log_name}"):
                raise _table_error(place.url(folder), kind)
        table, name = posixpath.split(folder)
        if (
            name == "data"
            and place.is_folder(log := f"{table}/metadata")
            and any(_ICEBERG_LOG.search(file.url) for file in place.walk(log))
        ):
            raise _table_error(place.url(table), "an Iceberg")


def _table_error(url: str, kind: str) -> InputError:
    return InputError(
        f"{redact(url)} is {kind} table: its folder also holds deleted and replaced rows. "
        "Export the current rows to plain Parquet, and give that folder."
    )


class _Disk:
    """A local path. The standard library lists faster than fsspec, and gives exact times."""

    is_folder = staticmethod(os.path.isdir)

    def __init__(self, url: str) -> None:
        self.path = local_path(url)

    def url(self, path: str) -> str:
        return path

    def file(self) -> DataFile | None:
        return DataFile.on_disk(self.path) if os.path.isfile(self.path) else None

    def walk(self, path: str, above: frozenset[str] = frozenset()) -> Iterator[DataFile]:
        if not os.path.isdir(path):
            with reaching(path):
                yield DataFile.on_disk(path)
        elif (real := os.path.realpath(path)) not in above:  # links can form a loop
            for name in os.listdir(path):
                if name in _TABLE_LOGS:
                    raise _table_error(path, _TABLE_LOGS[name])
                if not _is_hidden(name):
                    yield from self.walk(os.path.join(path, name), above | {real})

    def glob(self, root: str) -> Iterator[DataFile]:
        for path in glob.iglob(glob.escape(root) + self.path[len(root) :], recursive=True):
            yield from self.walk(path)


class _Store:
    """A URL that fsspec serves."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        self._filesystem, path = open_filesystem(url, storage_options)
        self._storage_options = storage_options
        self.path = path.rstrip("/")
        # The filesystem's own paths leave out the protocol, and often a host and a login.
        self._prefix = url.rstrip("/").removesuffix(self.path.lstrip("/"))

    def url(self, path: str) -> str:
        return self._prefix + path.lstrip("/")

    def is_folder(self, path: str) -> bool:
        return (self._info(path) or {}).get("type") == "directory"

    def file(self) -> DataFile | None:
        info = self._info(self.path)
        return self._describe(self.path, info) if info and info["type"] == "file" else None

    def walk(self, path: str) -> Iterator[DataFile]:
        for name, info in retry(self._filesystem.find, path, detail=True).items():
            if info["type"] == "file" and not name.endswith("/"):
                yield self._describe(name, info)

    def glob(self, root: str) -> Iterator[DataFile]:
        from fsspec.utils import glob_translate

        # One listing of the root costs far fewer requests than one for each matching folder.
        pattern = re.compile(glob_translate(self.path[len(root) :].lstrip("/")))
        for file in self.walk(root):
            names = file.url[len(self.url(root)) :].lstrip("/").split("/")
            if any(pattern.match("/".join(names[: at + 1])) for at in range(len(names))):
                yield file

    def _info(self, path: str) -> dict | None:
        try:
            return retry(self._filesystem.info, path)
        except FileNotFoundError:
            return None

    def _describe(self, path: str, info: dict) -> DataFile:
        return DataFile.in_store(self.url(path), info, self._storage_options)
