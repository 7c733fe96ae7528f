"""Finds an Iceberg table's current metadata: in a file, in its folder, or through a catalog."""

import gzip
import io
import posixpath
import re
from collections import Counter
from typing import Any

from pyiceberg.exceptions import ServerError, ServiceUnavailableError
from pyiceberg.io import PY_IO_IMPL, FileIO, InputFile
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil

from dasknw.errors import DasknwError, InputError
from dasknw.storage.places import Place, plain_url, read_bytes
from dasknw.storage.requests import StorageOptions, reaching, redact
from dasknw.storage.snapshots.base import cause
from dasknw.storage.tables import ICEBERG_METADATA

Located = tuple[str, TableMetadata]  # a metadata file, and what it holds

_GZIP = b"\x1f\x8b"
_HINT = "version-hint.text"
_VERSION = re.compile(r"v?(\d+)(\.|-(?![0-9a-f]{4}-))")  # a UUID may start with digits too
_OPTIONS = "dasknw.storage-options"


class StoredFile(InputFile):
    """Lets pyiceberg read through fsspec, so that metadata comes from where the data will."""

    def __init__(self, location: str, storage_options: StorageOptions) -> None:
        super().__init__(location)
        self._bytes = read_bytes(plain_url(location), storage_options)

    def __len__(self) -> int:
        return len(self._bytes)

    def exists(self) -> bool:
        return True

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._bytes)


class ReadOnlyIO(FileIO):
    def new_input(self, location: str) -> StoredFile:
        return StoredFile(location, self.properties[_OPTIONS])

    def new_output(self, location: Any) -> Any:
        raise PermissionError("dasknw does not write to tables")

    delete = new_output


def in_file(url: str, storage_options: StorageOptions) -> Located:
    data = read_bytes(url, storage_options)
    text = gzip.decompress(data) if data.startswith(_GZIP) else data
    return url, TableMetadataUtil.parse_raw(text.decode())


def in_catalog(catalog: str, table: str, storage_options: StorageOptions) -> Located:
    from pyiceberg.catalog import load_catalog
    from pyiceberg.utils.config import Config

    # PyIceberg reads an underscore in a variable's name as a hyphen.
    spellings = catalog.lower(), catalog.lower().replace("_", "-")
    if not (settings := next(filter(None, map(Config().get_catalog_config, spellings)), None)):
        raise InputError(
            f"No Iceberg catalog is called {catalog!r}. Describe it in .pyiceberg.yaml, or in "
            f"variables such as PYICEBERG_CATALOG__{catalog.upper().replace('-', '_')}__URI."
        )
    own: dict[str, Any] = {
        PY_IO_IMPL: f"{__name__}.{ReadOnlyIO.__name__}",
        _OPTIONS: dict(storage_options or {}),
        "init_catalog_tables": "false",  # a reader creates nothing in a SQL catalog
    }
    try:
        found = load_catalog(catalog, **{**settings, **own}).load_table(table)
    except Exception as error:  # each kind of catalog has its own, and they may quote its settings
        message = f"The catalog {catalog!r} did not give the table {table!r}. {cause(error)}"
        down = isinstance(error, OSError | ServerError | ServiceUnavailableError)
        # A credential is an id and a secret with a colon between, and is sent in two parts.
        halves = {"secret": str(settings.get("credential", "")).split(":", 1)[-1]}
        hidden = redact(message, {"catalog": settings, **halves, **own})
        raise (DasknwError if down else InputError)(hidden) from None
    return plain_url(found.metadata_location), found.metadata


def in_folder(place: Place, root: str, storage_options: StorageOptions) -> Located:
    """Take the file that the hint names, or else that of the highest version, unless in doubt.

    Writers that race leave files of the same version, and so does a table that is dropped and
    made again, whose newest file need not even be the highest. A hint settles both, but not
    every writer keeps it up to date.
    """
    folder = f"{root}/metadata"
    with reaching(place.url(folder), storage_options):
        names = list(filter(ICEBERG_METADATA.fullmatch, listed := place.names(folder)))
        hint = place.read(f"{folder}/{_HINT}").decode().strip() if _HINT in listed else ""
    # A hint that is a number is written after its commit, and so may lag behind the files.
    hinted = {hint, f"{hint}.metadata.json"}.intersection(names)
    versions = {name: int(found[1]) if (found := _VERSION.match(name)) else -1 for name in names}
    latest, counts = max(hinted or names, key=versions.__getitem__), Counter(versions.values())
    url, metadata = in_file(place.file_url(f"{folder}/{latest}"), storage_options)
    known = {latest, *(posixpath.basename(each.metadata_file) for each in metadata.metadata_log)}

    def is_rival(name: str) -> bool:
        _, other = in_file(place.file_url(f"{folder}/{name}"), storage_options)
        if hinted:
            return versions[name] > versions[latest] and other.table_uuid == metadata.table_uuid
        newer = other.last_updated_ms > metadata.last_updated_ms
        return newer or versions[name] == versions[latest]

    for name, version in versions.items():
        may_end_a_line = counts[version] > 1 or version + 1 not in counts  # others are not opened
        if name not in known and may_end_a_line and is_rival(name):
            raise InputError(
                f"The Iceberg table {redact(place.url(root))} may be at {latest} or at {name}. "
                "Give the path of its current metadata file, or name it through its catalog, as "
                "in iceberg://catalog/namespace.table."
            )
    return url, metadata
