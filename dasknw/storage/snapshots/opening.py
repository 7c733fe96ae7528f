"""Recognises a table by its path, and opens it with its format's library."""

import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

from dasknw.errors import DasknwError, InputError
from dasknw.storage.places import Place
from dasknw.storage.requests import StorageOptions, redact
from dasknw.storage.snapshots.base import Snapshot, cause
from dasknw.storage.tables import ICEBERG_METADATA, is_iceberg

CATALOG = "iceberg://"


class TablePath(NamedTuple):
    """A table as a job names it: whole, or one partition, as in sales/day=2024-01-31."""

    format: str
    url: str  # without the partition
    partition: dict[str, str]
    load: Callable[[StorageOptions], Snapshot]

    def open(self, storage_options: StorageOptions) -> Snapshot:
        name = f"the {self.format} table {self.url}"
        with reading(name, storage_options):
            try:
                return self.load(storage_options)
            except ImportError as error:
                raise InputError(
                    f"Reading {redact(name)} needs another package ({error}). Install it with:\n"
                    f"pip install 'dasknw[{self.format.lower()}]'"
                ) from None


@contextmanager
def reading(table: str, storage_options: StorageOptions) -> Iterator[None]:
    """Blame the table by name for whatever its library makes of a damaged log."""
    try:
        yield
    except MemoryError:
        raise
    except DasknwError as error:
        if redact(table).removeprefix("the ") in str(error):
            raise
        raise type(error)(redact(f"Cannot read {table}: {error}", storage_options)) from None
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # Rust's
            raise
        raise InputError(redact(f"Cannot read {table}: {cause(error)}", storage_options)) from None


def table_in_catalog(url: str) -> TablePath:
    *_, (root, partition) = _readings(url.rstrip("/"))
    if not re.fullmatch(r"[^/@]+/[^/]+\.[^/]+", root.removeprefix(CATALOG)):
        raise InputError(f"{redact(url)} is not of the form {CATALOG}catalog/namespace.table.")
    return TablePath("Iceberg", root, partition, partial(_iceberg, root))


def table_in_file(url: str) -> TablePath | None:
    if not ICEBERG_METADATA.fullmatch(posixpath.basename(url)):
        return None
    return TablePath("Iceberg", url, {}, partial(_iceberg, url))


def table_in_folder(place: Place) -> TablePath | None:
    """A partition needs no folder of its own: some tables keep their files in random ones."""
    for root, partition in _readings(place.path):
        # A reader may be let into one partition alone.
        with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            if not (partition or place.is_folder(root)):
                continue
            names = place.names(root or place.path[:1])
            if "_delta_log" in names:
                return TablePath("Delta", place.url(root), partition, partial(_delta, place, root))
            above, last = posixpath.split(root)
            in_data = partition and last == "data"  # as in sales/data/day=2024-01-31
            table = root if "metadata" in names else above if in_data else None
            if table is not None and is_iceberg(place, table):
                load = partial(_iceberg_in_folder, place, table)
                return TablePath("Iceberg", place.url(table), partition, load)
    return None


def _readings(path: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each way to part a path into a folder, and the key=value folders that follow it."""
    partition: dict[str, str] = {}
    yield path, partition
    while parts := re.fullmatch(r"(.*)/([^/=]+)=([^/]*)", path):
        path, partition = parts[1], {unquote(parts[2]): unquote(parts[3]), **partition}
        yield path, partition


def _delta(place: Place, root: str, storage_options: StorageOptions) -> Snapshot:
    from dasknw.storage.snapshots.delta import DeltaSnapshot

    return DeltaSnapshot(place, root, storage_options)


def _iceberg_in_folder(place: Place, root: str, storage_options: StorageOptions) -> Snapshot:
    from dasknw.storage.snapshots.iceberg import IcebergSnapshot
    from dasknw.storage.snapshots.iceberg_metadata import in_folder

    return IcebergSnapshot(
        place.url(root), *in_folder(place, root, storage_options), storage_options
    )


def _iceberg(url: str, storage_options: StorageOptions) -> Snapshot:
    from dasknw.storage.snapshots.iceberg import IcebergSnapshot
    from dasknw.storage.snapshots.iceberg_metadata import in_catalog, in_file

    if url.startswith(CATALOG):
        catalog, table = url.removeprefix(CATALOG).split("/")
        return IcebergSnapshot(url, *in_catalog(catalog, table, storage_options), storage_options)
    return IcebergSnapshot(url, *in_file(url, storage_options), storage_options)
