"""Apache Iceberg tables, whose metadata and manifests `pyiceberg` decodes."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types
from pyiceberg import types as iceberg
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import IdentityTransform, UnknownTransform, VoidTransform

from dasknw.storage.files import DataFile
from dasknw.storage.filesystems import is_concurrent
from dasknw.storage.places import file_at, plain_url, read_bytes
from dasknw.storage.requests import StorageOptions, map_requests, redact
from dasknw.storage.snapshots.base import Snapshot, Transform
from dasknw.storage.snapshots.columns import Column
from dasknw.storage.snapshots.delete_files import matching_rows, read_keys, read_positions
from dasknw.storage.snapshots.manifests import Entry, live_entries
from dasknw.storage.snapshots.vectors import positions, unframed


class IcebergSnapshot(Snapshot):
    """The current snapshot in the metadata file at `url`. The job calls the table `name`."""

    def __init__(
        self, name: str, url: str, metadata: TableMetadata, storage_options: StorageOptions
    ) -> None:
        self._metadata, self._specs = metadata, metadata.specs()
        snapshot = metadata.current_snapshot()
        number = snapshot and snapshot.snapshot_id
        super().__init__(
            f"the Iceberg table {redact(name)}",
            storage_options,
            plain_url(metadata.location).rstrip("/"),
            str(metadata.table_uuid),
            {"format": "iceberg", "table": name, "snapshot_id": number, "metadata": url},
            {column.name: column for column in self._columns(metadata.schema())},
        )
        if not snapshot:
            return
        self._concurrent = is_concurrent(self.location, storage_options)
        entries = live_entries(snapshot.manifest_list, storage_options, self._concurrent)
        for entry in entries:
            if entry.key_metadata or entry.file_format.upper() not in ("PARQUET", "PUFFIN"):
                kind = "encrypted" if entry.key_metadata else f"in {entry.file_format} format"
                raise self.refusal(f"{entry.file_path} is {kind}. Rewrite it as plain Parquet.")
        self._data = [entry for entry in entries if not entry.content]
        self._deletes = [entry for entry in entries if entry.content]
        times = self._commit_times()
        self.files = [self._file(entry, times[entry.snapshot]) for entry in self._data]
        self.order = [(entry.partition, entry.sequence) for entry in self._data]
        self.constants = [{} for _ in self._data]
        for column in self.columns.values():
            for transform, values in self._partitions(column).items():
                for at, value in values.items() if transform == IdentityTransform() else ():
                    self.constants[at][column.name] = value

    def _columns(self, schema: Any) -> list[Column]:
        """Files without field ids, which were imported, go by the table's name mapping."""
        aliases: dict[int | None, list[str]] = {}
        mapped = list(self._metadata.name_mapping() or ())
        while mapped:
            aliases[mapped[0].field_id], mapped = mapped[0].names, mapped[1:] + mapped[0].fields

        def column(field: Any) -> Column:
            children = list(map(column, _children(field.field_type)))
            kind = schema_to_pyarrow(field.field_type, include_field_ids=False)
            names = tuple(aliases.get(field.field_id, () if aliases else [field.name]))
            identity = {"id": field.field_id, "aliases": names, "default": field.initial_default}
            return Column.of(field.name, kind, children, **identity)

        return list(map(column, schema.fields))

    def _commit_times(self) -> dict[int, float]:
        """Return each snapshot's time. Expired ones get that of the newest file among them."""
        times = {each.snapshot_id: each.timestamp_ms / 1000 for each in self._metadata.snapshots}
        if expired := [entry for entry in self._data if entry.snapshot not in times]:
            url = plain_url(max(expired, key=lambda entry: entry.sequence).file_path)
            modified = file_at(url, self.storage_options).modified
            times |= dict.fromkeys((entry.snapshot for entry in expired), modified)
        return times

    def _file(self, entry: Entry, modified: float = 0) -> DataFile:
        return self.data_file(plain_url(entry.file_path), entry.file_size_in_bytes, modified)

    def _partitions(self, column: Column) -> dict[Any, dict[int, Any]]:
        """Return each transform of the column, with its value in the files partitioned by it."""
        found: dict[Any, dict[int, Any]] = defaultdict(dict)
        for number, spec in self._specs.items():
            for place, field in enumerate(spec.fields):
                if field.source_id == column.id:
                    files = (each for each in enumerate(self._data) if each[1].spec == number)
                    found[field.transform] |= {at: entry.partition[place] for at, entry in files}
        return found

    def transforms(self, column: Column) -> Iterator[Transform]:
        source = self._metadata.schema().find_type(column.id or 0)
        for transform, values in self._partitions(column).items():
            if not isinstance(transform, IdentityTransform | UnknownTransform | VoidTransform):
                known = [values.get(at) for at in range(len(self.files))]
                yield Transform(transform.transform(source), transform.preserves_order, known)

    def bounds(self, column: Column) -> tuple[pa.Array, pa.Array] | None:
        def side(bounds: Iterator[Any]) -> pa.Array:
            stored = ((each or {}).get(column.id) for each in bounds)
            return pa.array([_bound(data, column.type) for data in stored], column.type)

        return side(e.lower_bounds for e in self._data), side(e.upper_bounds for e in self._data)

    def deleted(self, chosen: Sequence[int]) -> Callable[[int], np.ndarray | None]:
        scopes = {None, *(self._scope(self._data[at]) for at in chosen)}
        paths = {self._data[at].file_path for at in chosen}
        deletes = [each for each in self._deletes if self._scope(each) in scopes]
        vectors = {e.referenced_data_file: e for e in deletes if e.content_offset is not None}

        def read(entry: Entry) -> Any:
            if entry.content == DataFileContent.POSITION_DELETES:
                return read_positions(self._file(entry), paths)
            return read_keys(self._file(entry), key_columns(entry), entry.sequence)

        def key_columns(entry: Entry) -> tuple[Column, ...]:
            return tuple(map(key_column, sorted(entry.equality_ids)))

        key_column = cache(self._key_column)
        files = [entry for entry in deletes if entry.content_offset is None]
        listed, equal = defaultdict(list), defaultdict(list)
        for entry, rows in zip(files, map_requests(read, files, self._concurrent), strict=True):
            if entry.content == DataFileContent.EQUALITY_DELETES:
                equal[self._scope(entry), key_columns(entry)].append(rows)
            else:
                for path, some in rows.items():
                    listed[path].append((entry.sequence, some))
        keys: dict[Any, dict] = defaultdict(dict)  # by scope, and by the columns compared
        for (scope, columns), tables in equal.items():
            keys[scope][columns] = pa.concat_tables(tables).combine_chunks()

        def deleted_rows(at: int) -> np.ndarray | None:
            data = self._data[at]
            found = [rows for when, rows in listed.get(data.file_path, ()) if when >= data.sequence]
            if (vector := vectors.get(data.file_path)) and vector.sequence >= data.sequence:
                found = [self._vector(vector)]  # it includes those of any position delete files
            for scope in {None, self._scope(data)}:
                for columns, table in keys.get(scope, {}).items():
                    file, constants = self.files[at], self.constants[at]
                    found += matching_rows(file, constants, columns, table, data.sequence)
            return np.concatenate(found) if found else None

        return deleted_rows

    def _scope(self, entry: Entry) -> tuple | None:
        """A delete file applies within its partition, or everywhere if it has none."""
        fields = self._specs[entry.spec].fields
        partitioned = any(not isinstance(field.transform, VoidTransform) for field in fields)
        return (entry.spec, repr(entry.partition)) if partitioned else None  # NaN must equal NaN

    def _vector(self, entry: Entry) -> np.ndarray:
        start = entry.content_offset or 0
        span = start, start + entry.content_size_in_bytes
        blob = read_bytes(plain_url(entry.file_path), self.storage_options, *span)
        return positions(unframed(blob), entry.record_count)

    def _key_column(self, field_id: int) -> Column:
        """Return the column with only this field in it, even if it has been dropped since."""

        def narrowed(column: Column) -> Column | None:
            if column.id == field_id:
                return column
            inner = [*filter(None, map(narrowed, column.children))]
            kind = pa.struct([(each.name, each.type) for each in inner])
            return replace(column, type=kind, children=tuple(inner)) if inner else None

        for schema in (self._metadata.schema(), *reversed(self._metadata.schemas)):
            for column in filter(None, map(narrowed, self._columns(schema))):
                return column
        raise self.refusal(f"rows are deleted by field {field_id}, which no schema has.")


def _children(kind: Any) -> Sequence[Any]:
    if isinstance(kind, iceberg.MapType):
        return kind.key_field, kind.value_field
    if isinstance(kind, iceberg.ListType):
        return (kind.element_field,)
    return kind.fields if isinstance(kind, iceberg.StructType) else ()


def _bound(data: bytes | None, kind: pa.DataType) -> Any:
    """Decode a bound, which has the width that the column had when its file was written."""
    if data is None:
        return None
    if types.is_large_string(kind) or types.is_string(kind):
        return data.decode()
    if types.is_floating(kind):
        return struct.unpack("<f" if len(data) == 4 else "<d", data)[0]
    if types.is_integer(kind) or (types.is_temporal(kind) and 8 * len(data) == kind.bit_width):
        return int.from_bytes(data, "little", signed=True)
    return None
