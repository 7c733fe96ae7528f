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
from dasknw.storage.snapshots.base import Snapshot
from dasknw.storage.tables import ICEBERG_METADATA

CATALOG = "iceberg://"

_EXTRAS = {"Delta": "delta", "Iceberg": "iceberg"}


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
                    f"pip install 'dasknw[{_EXTRAS[self.format]}]'"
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
    except Exception as error:
        message = f"Cannot read {table}: {type(error).__name__}: {error}"
        raise InputError(redact(message, storage_options)) from None


def table_in_catalog(url: str) -> TablePath:
    root, partition = _split(url.rstrip("/"))
    if not (parts := re.fullmatch(r"([^/@]+)/([^/]+\.[^/]+)", root.removeprefix(CATALOG))):
        raise InputError(f"{redact(url)} is not of the form {CATALOG}catalog/namespace.table.")
    return TablePath(
        "Iceberg", root, partition, partial(_iceberg, root, "in_catalog", parts.groups())
    )


def table_in_file(url: str) -> TablePath | None:
    if not ICEBERG_METADATA.fullmatch(posixpath.basename(url)):
        return None
    return TablePath("Iceberg", url, {}, partial(_iceberg, url, "in_file", (url,)))


def table_in_folder(place: Place) -> TablePath | None:
    """A partition needs no folder of its own: some tables keep their files in random ones."""
    root, partition = _split(place.path)
    with suppress(PermissionError):  # a reader may be let into one partition alone
        if place.is_folder(f"{root}/_delta_log"):
            return TablePath("Delta", place.url(root), partition, partial(_delta, place, root))
        for table in dict.fromkeys([root, root.removesuffix("/data") if partition else root]):
            log, url = f"{table}/metadata", place.url(table)
            if place.is_folder(log) and any(map(ICEBERG_METADATA.fullmatch, place.names(log))):
                load = partial(_iceberg, url, "in_folder", (place, table))
                return TablePath("Iceberg", url, partition, load)
    return None


def _split(path: str) -> tuple[str, dict[str, str]]:
    """Part a path from the key=value folders at its end."""
    root, pairs = re.findall(r"(?s)^(.*?)((?:/[^/=]+=[^/*?[]*)*)$", path)[0]
    folders = (folder.partition("=") for folder in pairs.split("/")[1:])
    return root, {unquote(key): unquote(value) for key, _, value in folders}


def _delta(place: Place, root: str, storage_options: StorageOptions) -> Snapshot:
    from dasknw.storage.snapshots.delta import DeltaSnapshot

    return DeltaSnapshot(place, root, storage_options)


def _iceberg(name: str, way: str, where: tuple, storage_options: StorageOptions) -> Snapshot:
    from dasknw.storage.snapshots import iceberg_metadata
    from dasknw.storage.snapshots.iceberg import IcebergSnapshot

    url, metadata = getattr(iceberg_metadata, way)(*where, storage_options)
    return IcebergSnapshot(name, url, metadata, storage_options)
