"""Iceberg's manifests: Avro files that list a snapshot's data files and delete files."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pyiceberg.avro.file import AvroFile
from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    ManifestEntryStatus,
    ManifestFile,
    read_manifest_list,
)

from dasknw.storage.requests import StorageOptions, map_requests
from dasknw.storage.snapshots.iceberg_metadata import StoredFile

_STATUS, _SNAPSHOT, _FILE, _SEQUENCE = range(4)  # the field ids of a manifest's entry


class Entry(NamedTuple):
    """A file, in the words of Iceberg's specification. pyiceberg's record lacks the last three."""

    spec: int
    snapshot: int  # the one that added it
    sequence: int
    partition: tuple
    content: int | None  # a `DataFileContent`, or None for data in the first format
    file_path: str
    file_format: str
    record_count: int
    file_size_in_bytes: int
    lower_bounds: Mapping[int, bytes] | None
    upper_bounds: Mapping[int, bytes] | None
    key_metadata: bytes | None
    equality_ids: list[int]
    referenced_data_file: str | None
    content_offset: int | None  # of a deletion vector, in its file
    content_size_in_bytes: int


_ID_OF = {field.name: field.field_id for field in DATA_FILE_TYPE[3].fields}
_IDS = [_ID_OF[name] for name in Entry._fields[3:]]


def live_entries(url: str, storage_options: StorageOptions, concurrent: bool) -> list[Entry]:
    """Return the files of the snapshot whose list of manifests is at `url`."""

    def entries(manifest: ManifestFile) -> list[Entry]:
        found = []
        with AvroFile[Any](StoredFile(manifest.manifest_path, storage_options)) as records:
            outer = [field.field_id for field in records.schema.fields]
            described: Any = records.schema.find_type(_FILE)
            inner = [field.field_id for field in described.fields]
            for record in records:
                entry = dict(zip(outer, record, strict=True))
                if entry[_STATUS] != ManifestEntryStatus.DELETED:
                    stored: dict[int, Any] = dict(zip(inner, entry[_FILE], strict=True))
                    partition, *file = map(stored.get, _IDS)
                    snapshot = _inherited(entry.get(_SNAPSHOT), manifest.added_snapshot_id)
                    sequence = _inherited(entry.get(_SEQUENCE), manifest.sequence_number)
                    spec = manifest.partition_spec_id
                    found.append(
                        Entry._make([spec, snapshot, sequence, (*(partition or ()),), *file])
                    )
        return found

    manifests = list(read_manifest_list(StoredFile(url, storage_options)))
    return [entry for some in map_requests(entries, manifests, concurrent) for entry in some]


def _inherited(own: int | None, of_manifest: int | None) -> int | None:
    return of_manifest if own is None else own
