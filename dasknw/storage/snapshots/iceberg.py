"""Apache Iceberg tables, whose metadata and manifests `pyiceberg` decodes."""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
from pyarrow import types
from pyiceberg import types as iceberg
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent
from pyiceberg.schema import index_name_by_id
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

_JOINED_ROWS = 1 << 20


class IcebergSnapshot(Snapshot):
    """The current snapshot in the metadata file at `url`. The job calls the table `name`."""

    def __init__(
        self, name: str, url: str, metadata: TableMetadata, storage_options: StorageOptions
    ) -> None:
        self._metadata, self._specs = metadata, metadata.specs()
        snapshot = metadata.current_snapshot()
        number, self._aliases = snapshot and snapshot.snapshot_id, _aliases(metadata)
        super().__init__(
            f"the Iceberg table {redact(name)}",
            storage_options,
            plain_url(metadata.location).rstrip("/"),
            str(metadata.table_uuid),
            {"format": "iceberg", "table": name, "snapshot_id": number, "metadata": url},
            {field.name: self._column(field) for field in metadata.schema().fields},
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
            for (_, transform), values in self._partitions(column).items():
                for at, value in values.items() if transform == IdentityTransform() else ():
                    self.constants[at][column.name] = _for_arrow(value)

    def _column(self, field: Any) -> Column:
        return Column.of(
            field.name,
            schema_to_pyarrow(field.field_type, include_field_ids=False),
            list(map(self._column, _children(field.field_type))),
            id=field.field_id,
            aliases=self._aliases.get(field.field_id, ()),
            default=_for_arrow(field.initial_default),
        )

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

    def _partitions(self, column: Column) -> dict[tuple[str, Any], dict[int, Any]]:
        """Return each named transform of the column, with its value in the files that have one."""
        found: dict[tuple[str, Any], dict[int, Any]] = defaultdict(dict)
        for number, spec in self._specs.items():
            for place, field in enumerate(spec.fields):
                if field.source_id == column.id:
                    files = (each for each in enumerate(self._data) if each[1].spec == number)
                    values = {at: entry.partition[place] for at, entry in files}
                    found[field.name, field.transform] |= values
        return found

    def transforms(self, column: Column) -> Iterator[Transform]:
        source = self._metadata.schema().find_type(column.id or 0)
        for (name, transform), values in self._partitions(column).items():
            if not isinstance(transform, IdentityTransform | UnknownTransform | VoidTransform):
                apply = partial(_transformed, transform.transform(source))
                spell = partial(transform.to_human_string, source)
                yield Transform(name, apply, spell, transform.preserves_order, values)

    def bounds(self, column: Column) -> tuple[pa.Array, pa.Array] | None:
        def side(bounds: Iterator[Any]) -> pa.Array:
            stored = ((each or {}).get(column.id) for each in bounds)
            return pa.array([_bound(data, column.type) for data in stored], column.type)

        return side(e.lower_bounds for e in self._data), side(e.upper_bounds for e in self._data)

    def deleted(self, chosen: Sequence[int]) -> Callable[[int], np.ndarray | None]:
        scopes: dict[tuple | None, list[int]] = {None: list(chosen)}
        for at in chosen if self._deletes else ():
            if scope := self._scope(self._data[at]):
                scopes.setdefault(scope, []).append(at)
        numbers = {self._data[at].file_path: at for at in chosen}

        def applies(entry: Entry) -> bool:
            named = entry.referenced_data_file
            return named in numbers if named else self._scope(entry) in scopes

        vectors, by_position, by_keys = {}, [], defaultdict(list)
        for entry in filter(applies, self._deletes):
            if entry.content == DataFileContent.EQUALITY_DELETES:
                by_keys[self._scope(entry), tuple(sorted(entry.equality_ids))].append(entry)
            elif entry.content_offset is None:
                by_position.append(entry)
            else:
                vectors[entry.referenced_data_file] = entry

        found: dict[int, list[np.ndarray]] = defaultdict(list)
        read = partial(read_positions, wanted=numbers)
        listed = map_requests(read, list(map(self._file, by_position)), self._concurrent)
        for entry, paths in zip(by_position, listed, strict=True):
            for path, rows in paths.items():
                if entry.sequence >= self._data[numbers[path]].sequence:
                    found[numbers[path]].append(rows)
        key_column = cache(self._key_column)
        for (scope, ids), deletes in by_keys.items():
            for at, rows in self._equal(scopes[scope], [*map(key_column, ids)], deletes):
                found[at].append(rows)

        def deleted_rows(at: int) -> np.ndarray | None:
            parts, vector = found.get(at, []), vectors.get(self._data[at].file_path)
            if vector and vector.sequence >= self._data[at].sequence:
                parts = [*parts, self._vector(vector)]
            return np.concatenate(parts) if parts else None

        return deleted_rows

    def _equal(
        self, chosen: Sequence[int], columns: Sequence[Column], deletes: Sequence[Entry]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield data files' numbers, each with its rows that these equality deletes remove."""

        def keys(entry: Entry) -> pa.Table:
            return read_keys(self._file(entry), columns, entry.sequence)

        def rows(at: int) -> pa.Table:
            return read_keys(self.files[at], columns, self._data[at].sequence, self.constants[at])

        deleted = pa.concat_tables(map_requests(keys, deletes, self._concurrent))
        last = max(entry.sequence for entry in deletes)
        older = [at for at in chosen if self._data[at].sequence < last]
        # Each join costs a pass over the keys, so small files share one.
        ends = np.cumsum([self._data[at].record_count for at in older])
        for _, run in groupby(
            zip(ends // max(_JOINED_ROWS, len(deleted)), older, strict=True), itemgetter(0)
        ):
            files = [at for _, at in run]
            found = matching_rows(map_requests(rows, files, self._concurrent), deleted)
            yield from zip(files, found, strict=True)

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
            for column in filter(None, map(narrowed, map(self._column, schema.fields))):
                return column
        raise self.refusal(f"rows are deleted by field {field_id}, which no schema has.")


def _aliases(metadata: TableMetadata) -> dict[int | None, tuple[str, ...] | None]:
    """Return each field's names in files that have no field ids, such as imported ones."""
    aliases: dict[int | None, tuple[str, ...] | None] = {}
    if mapped := list(metadata.name_mapping() or ()):
        for field in mapped:  # which grows by the fields within each
            aliases[field.field_id] = tuple(field.names)
            mapped += field.fields
        return aliases
    # Without a name mapping, a name is sure only if it and the field have always gone together.
    pairs = {pair: each for each in metadata.schemas for pair in index_name_by_id(each).items()}
    counts = Counter(side for pair in pairs for side in pair)
    for (number, path), schema in pairs.items():
        sure = counts[number] == counts[path] == 1
        aliases[number] = (schema.find_field(number).name,) if sure else None
    return aliases


def _transformed(function: Callable[[Any], Any], value: pa.Scalar) -> Any:
    """Times go as their ticks, since Python's have no nanoseconds and end in the year 9999."""
    return function(value.value if types.is_temporal(value.type) else value.as_py())


def _children(kind: Any) -> Sequence[Any]:
    if isinstance(kind, iceberg.MapType):
        return kind.key_field, kind.value_field
    if isinstance(kind, iceberg.ListType):
        return (kind.element_field,)
    return kind.fields if isinstance(kind, iceberg.StructType) else ()


def _for_arrow(value: Any) -> Any:
    return value.bytes if isinstance(value, UUID) else value


def _bound(data: bytes | None, kind: pa.DataType) -> Any:
    """Decode a bound, which has the width that the column had when its file was written."""
    if data is not None and (types.is_large_string(kind) or types.is_string(kind)):
        with suppress(UnicodeDecodeError):  # it was cut within a letter
            return data.decode()
    if data is None or len(data) not in (4, 8):
        return None
    if types.is_floating(kind):
        return struct.unpack("<f" if len(data) == 4 else "<d", data)[0]
    if types.is_integer(kind) or (types.is_temporal(kind) and 8 * len(data) == kind.bit_width):
        return int.from_bytes(data, "little", signed=True)
    return None
