"""Finds the current data files that paths, folders and globs stand for."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from dasknw.errors import InputError
from dasknw.storage.files import DataFile, outwait_clock
from dasknw.storage.filesystems import is_concurrent
from dasknw.storage.places import Place, is_hidden, place_of
from dasknw.storage.requests import StorageOptions, map_requests, reaching, redact
from dasknw.storage.snapshots.base import Snapshot
from dasknw.storage.snapshots.opening import (
    CATALOG,
    TablePath,
    table_in_catalog,
    table_in_file,
    table_in_folder,
)
from dasknw.storage.tables import uncommitted

_UNFINISHED = (".crc", ".tmp", ".inprogress", "._COPYING_", "_$folder$")
_WILDCARD = re.compile(r"[*?[]")


class Table(NamedTuple):
    """A Delta or Iceberg table, and the partitions of it that are asked for."""

    snapshot: Snapshot
    partitions: list[dict[str, str]]  # an empty one stands for the whole table


class Listing(NamedTuple):
    files: list[DataFile]  # the plain ones in natural order, each once
    root: str  # the deepest folder that holds all of those
    tables: Mapping[str, Table] = {}  # by URL


def list_files(
    paths: Sequence[str], storage_options: StorageOptions = None, other: Listing | None = None
) -> Listing:
    """A table that the `other` listing has too is read at the same snapshot."""
    if not paths:
        raise InputError("No input is given. Name a Parquet file, a folder, a glob or a table.")

    def expand(url: str) -> Listing | TablePath:
        if url.startswith(CATALOG):
            return table_in_catalog(url)
        with reaching(url, storage_options):
            return _expand(place_of(url, storage_options))

    concurrent = not paths[0].startswith(CATALOG) and is_concurrent(paths[0], storage_options)
    expanded = map_requests(expand, paths, concurrent)
    tables: dict[str, Table] = {}
    for path in (each for each in expanded if isinstance(each, TablePath)):
        if path.url not in tables:
            known = other.tables.get(path.url) if other else None
            tables[path.url] = Table(known.snapshot if known else path.open(storage_options), [])
        tables[path.url].partitions.append(path.partition)

    listings = [each for each in expanded if isinstance(each, Listing)]
    found = (file for listing in listings for file in listing.files)
    distinct: dict[str, DataFile] = {}
    for file in sorted(found, key=lambda file: natural_order(file.url)):
        distinct.setdefault(os.path.realpath(file.url) if file.local else file.url, file)
    outwait_clock(distinct.values())
    levels = zip(*(listing.root.split("/") for listing in listings), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    return Listing(list(distinct.values()), "/".join(shared), tables)


def natural_order(url: str) -> tuple:
    pieces = re.split(r"([0-9]+)", url.replace("/", "\0"))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], url


def _expand(place: Place) -> Listing | TablePath:
    root = place.path
    if file := place.file():
        return table_in_file(file.url) or Listing([file], posixpath.dirname(file.path))
    is_folder = place.is_folder(root)
    if (is_folder or not _WILDCARD.search(root)) and (table := table_in_folder(place)):
        return table
    if is_folder:
        found = place.walk(root)
    elif _WILDCARD.search(root):
        while _WILDCARD.search(root) and not place.is_folder(root):
            root = posixpath.dirname(root)
        found = place.glob(root)
    else:
        raise FileNotFoundError
    files = {path: file for path, file in found if _is_data(path[len(root) :])}
    for path in list(uncommitted(place, root, files)):
        files.pop(path, None)
    if not files:
        raise InputError(
            f"There is no data file in {redact(place.url(place.path))}. Check the path. "
            "Names that start with _ or . do not count, nor do files that were not committed."
        )
    return Listing(list(files.values()), place.url(root))


def _is_data(path: str) -> bool:
    return not path.endswith(_UNFINISHED) and not any(map(is_hidden, path.split("/")))
