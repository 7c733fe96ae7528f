"""Folders whose writer keeps a log, because not all their files hold current rows.

A format is a function in `FORMATS`. It is shown each folder above the files that a job names.
If the folder is one of its tables, it returns the files that are not current, or refuses it.
A Delta or Iceberg table that a job names by itself is read by `snapshots`, and never comes here.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

from dasknw.errors import InputError
from dasknw.storage.places import Folder, Place
from dasknw.storage.requests import redact

ICEBERG_METADATA = re.compile(r".*\.metadata\.json(\.gz)?")

_EXPORT = "Export the current rows to plain Parquet, and give that folder."
_NAME_IT = "Give the table's own path, and choose its rows with `filters`."
_TRANSACTION = re.compile(r"-tid-(\d+)-")
_OWN_PART = re.compile(r"part-\d+\.dasknw-\w+\.parquet")


def uncommitted(place: Place, root: str, paths: Iterable[str]) -> Iterator[str]:
    """Yield those paths that a log in any folder above them disowns."""
    # A partition of a table, or a glob over it, holds dead files just as the table does.
    top = root
    while "=" in posixpath.basename(top):
        top = posixpath.dirname(top)
    held: dict[str, dict[str, str]] = defaultdict(dict)  # by folder, and by path within it
    for path in paths:
        above = path
        while len(above) > len(top.rstrip("/")):
            above = above.rpartition("/")[0]
            held[above][path[len(above) :].lstrip("/")] = path

    for path, files in held.items():
        try:
            folder = Folder(place, path, place.names(path or root[:1]), files)
        except (PermissionError, FileNotFoundError):  # a reader may be let into one partition alone
            continue
        try:
            yield from (files[name] for outdated in FORMATS for name in outdated(folder))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The log of the files in {redact(place.url(path))} is damaged ({error}). "
                "Wait for its writer, or export the current rows to plain Parquet."
            ) from None


def _spark_stream(folder: Folder) -> list[str]:
    """Each batch lists its files, and a compacted one those of all earlier batches too."""
    if "_spark_metadata" not in folder.names:
        return []
    names = folder.place.names(posixpath.join(folder.path, "_spark_metadata"))
    batches = {int(n.partition(".")[0]): n for n in names if re.fullmatch(r"\d+(\.compact)?", n)}
    first = max((number for number, name in batches.items() if "." in name), default=0)
    listed: dict[str, bool] = {}
    for number in range(first, max(batches, default=-1) + 1):
        if number not in batches:
            raise ValueError(f"_spark_metadata lacks batch {number}")
        _, *lines = folder.read(f"_spark_metadata/{batches[number]}").splitlines()
        for entry in map(json.loads, filter(None, lines)):
            listed[unquote(entry["path"])] = entry.get("action") != "delete"
    # The log's paths are absolute, and the folder may have moved since.
    depths = {name.count("/") + 1 for name in folder.files}
    kept = {"/".join(path.split("/")[-n:]) for path in listed if listed[path] for n in depths}
    return [name for name in folder.files if name not in kept]


def _databricks(folder: Folder) -> list[str]:
    """A write leaves _started_<id>, and then _committed_<id> with what it added and removed."""
    markers = [name for name in folder.names if name.startswith(("_started_", "_committed_"))]
    if not markers:
        return []
    finished = (name for name in markers if re.fullmatch(r"_committed_(vacuum)?\d+", name))
    commits = [json.loads(folder.read(name)) for name in finished]
    added, removed = ({n for each in commits for n in each[key]} for key in ("added", "removed"))
    known, files = {name.rpartition("_")[2] for name in markers}, folder.files
    written = {n for n in files if "/" not in n and known.intersection(_TRANSACTION.findall(n))}
    return [*(written - added), *removed.intersection(files)]


def _own_result(folder: Folder) -> Iterable[str]:
    """While a run publishes to a store, its parts lie beside those of the last run."""
    parts = set(filter(_OWN_PART.fullmatch, folder.files if "_run.json" in folder.names else ()))
    return parts and parts.difference(json.loads(folder.read("_run.json"))["files"])


def is_iceberg(place: Place, path: str) -> bool:
    log = posixpath.join(path, "metadata")
    return place.is_folder(log) and any(map(ICEBERG_METADATA.fullmatch, place.names(log)))


def _refusal(kind: str, place: Place, path: str, remedy: str) -> InputError:
    return InputError(
        f"{redact(place.url(path))} is {kind} table: its folder also holds deleted and replaced "
        f"rows. {remedy}"
    )


def _refuse(kind: str, marker: str, remedy: str, folder: Folder) -> list[str]:
    """Refuse a folder that holds a name which matches `marker`: its rows cannot be told apart."""
    if any(map(re.compile(marker).fullmatch, folder.names)):
        raise _refusal(kind, folder.place, folder.path, remedy)
    return []


def _refuse_iceberg(folder: Folder) -> list[str]:
    """Iceberg keeps its log in metadata/ and its files in data/, which a job may name."""
    above, last = posixpath.split(folder.path)
    if "metadata" in folder.names and is_iceberg(folder.place, folder.path):
        raise _refusal("an Iceberg", folder.place, folder.path, _NAME_IT)
    with suppress(PermissionError, FileNotFoundError):  # a reader may be let into data/ alone
        if last == "data" and is_iceberg(folder.place, above):
            raise _refusal("an Iceberg", folder.place, above, _NAME_IT)
    return []


FORMATS: list[Callable[[Folder], Iterable[str]]] = [
    _refuse_iceberg,
    partial(_refuse, "a Delta", "_delta_log", _NAME_IT),
    partial(_refuse, "a Hudi", r"\.hoodie(_partition_metadata.*)?", _EXPORT),
    partial(_refuse, "a Hive ACID", r"(base|(delete_)?delta)_0\d{6}(_v?\d+)*", _EXPORT),
    partial(_refuse, "a DuckLake", r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet", _EXPORT),
    _spark_stream,
    _databricks,
    _own_result,
]
