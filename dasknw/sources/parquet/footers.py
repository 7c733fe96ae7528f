"""Reads a Parquet footer, and keeps the little of it that planning needs."""

import hashlib
import json
import posixpath
from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dasknw.errors import InputError
from dasknw.options.points import AXES, axis_column
from dasknw.sources.parquet.file_metadata import Metadata, lasting
from dasknw.sources.parquet.logical_types import LogicalTypes, read_logical_types
from dasknw.sources.parquet.meanings import Meaning, int96_unit, read_meanings
from dasknw.sources.parquet.pandas_metadata import PandasLayout, RangeIndex, read_pandas_metadata
from dasknw.sources.parquet.partitions import Partition, folder_values
from dasknw.sources.parquet.points import check_points
from dasknw.sources.parquet.statistics import all_null, contradict, value_ranges
from dasknw.storage.files import DataFile
from dasknw.storage.snapshots.base import Snapshot
from dasknw.storage.snapshots.columns import Column

RowGroups = list[pq.RowGroupMetaData]

TAIL_BYTES = 1 << 16  # most footers fit, and so cost one request

_MAGIC = b"PAR1"
_OTHER_FORMATS = {
    "a CSV file": {"csv", "tsv", "txt"},
    "a JSON file": {"json", "jsonl", "ndjson"},
    "a spreadsheet": {"xls", "xlsx"},
    "an Arrow file": {"arrow", "feather", "ipc"},
    "an Avro file": {"avro"},
    "an ORC file": {"orc"},
}


@dataclass(frozen=True)
class FileSchema:
    """The columns of a file. Most files of a table share one."""

    fields: tuple[pa.Field, ...]
    void: frozenset[str]  # columns of nothing but nulls, whose declared type means little
    meanings: dict[str, Meaning]
    pandas: PandasLayout | None
    logical_types: dict[str, LogicalTypes]
    # Where the file keeps the fields that it does not store as they are: all those of a Delta or
    # Iceberg table, and the latitudes and longitudes of points.
    projection: dict[str, "Projected"]


class Projected(NamedTuple):
    column: Column | None  # none for an axis of points, which is no column of the result
    name: str | None  # in the file, unless it lacks the column
    meaning: Meaning


@dataclass(frozen=True, slots=True)
class Footer:
    digest: str
    shape: FileSchema
    group_rows: list[int]
    row_bytes: float  # the widest row group's bytes for each row, as encoded
    ranges: dict[str, np.ndarray]  # of the columns asked for: see `value_ranges`
    index: RangeIndex | None
    metadata: Metadata  # that may reach the result
    misfiled: tuple[str, ...]  # the columns asked for whose values are not their folder's


class FooterReader:
    """Summarises footers, with statistics for the columns whose folded names are `wanted`."""

    def __init__(self, wanted: Collection[str], keep_all: bool) -> None:
        self._wanted = wanted
        parted = ((name, *name.rpartition(".")) for name in sorted(wanted))
        self._axes = {name: (of, axis) for name, of, _, axis in parted if of and axis in AXES}
        self._keep_all = keep_all
        self._shapes: dict[tuple, FileSchema] = {}
        self._metadata: dict[tuple, Metadata] = {}  # most files share theirs

    def __call__(self, file: DataFile, table: Snapshot | None = None) -> Footer:
        with decoding(file):
            footer = read_footer(file)
            metadata = pq.read_metadata(source := pa.BufferReader(footer))
            parquet = pq.ParquetFile(
                source, metadata=metadata, coerce_int96_timestamp_unit=int96_unit(metadata)
            )
            groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
            if table:
                found = self._of_table(footer, parquet, groups, table)
            else:
                found = self._plain(footer, parquet, groups, folder_values(file.url))
            return self._with_axes(found, parquet, file.origin) if self._axes else found

    def sources(self, footer: Footer) -> list[tuple]:
        """Say where each wanted column comes from, in a file of a Delta or Iceberg table."""
        found = footer.shape.projection.items()
        wanted = ((name, each) for name, each in found if name.casefold() in self._wanted)
        return [(name, each.name, each.column and each.column.default) for name, each in wanted]

    def _with_axes(self, footer: Footer, parquet: pq.ParquetFile, origin: str) -> Footer:
        """Add the wanted latitudes and longitudes of the file's points, as fields."""
        shape, added = footer.shape, {}
        names = {field.name.casefold(): field.name for field in shape.fields}
        for wanted, (geometry, axis) in self._axes.items():
            if wanted not in names and (name := names.get(geometry)):
                stored = shape.projection[name].name if shape.projection else name
                if stored:
                    check_points(parquet, stored, origin)
                added[axis_column(name, axis)] = Projected(None, stored, Meaning("point", axis))
        if (key := (id(shape), "axes")) not in self._shapes:
            fields = (*shape.fields, *(pa.field(name, pa.float64()) for name in added))
            wider = replace(shape, fields=fields, projection=shape.projection | added)
            self._shapes.setdefault(key, wider)
        return replace(footer, shape=self._shapes[key])

    def _of_table(
        self, footer: bytes, parquet: pq.ParquetFile, groups: RowGroups, table: Snapshot
    ) -> Footer:
        """The table's schema decides, and the file's own notes may be of an older one."""
        fields, meanings = read_meanings(parquet)
        old = frozenset(name for name, meaning in meanings.items() if meaning.form == "julian")
        if (key := (table, pa.schema(fields).serialize().to_pybytes(), old)) not in self._shapes:
            self._shapes.setdefault(key, _projected(table, fields, old, footer))
        shape, ranges, kept = self._shapes[key], {}, {}
        paths = parquet.reader.column_paths
        for column, (_, name, meaning) in shape.projection.items():
            if name and column.casefold() in self._wanted and [name] in paths:
                kind = next(field.type for field in fields if field.name == name)
                ranges[name] = value_ranges(groups, paths.index([name]), kind, meaning)
        if self._keep_all and (geo := (parquet.metadata.metadata or {}).get(b"geo")):
            same = {column for column, each in shape.projection.items() if each.name == column}
            kept = {b"geo": geo} if same.issuperset(json.loads(geo)["columns"]) else {}
        return Footer(digest(footer), shape, *_sizes(groups), ranges, None, kept, ())

    def _plain(
        self, footer: bytes, parquet: pq.ParquetFile, groups: RowGroups, folders: Partition
    ) -> Footer:
        fields, meanings = read_meanings(parquet)
        schema, metadata = pa.schema(fields), parquet.metadata
        group_rows, row_bytes = _sizes(groups)
        filled = [group for group in groups if group.num_rows]
        spelt = {key.casefold(): text for key, text in folders.items()}
        misfiled: tuple[str, ...] = ()
        void, ranges = set(schema.names if not filled else ()), {}
        for leaf, (name, *nested) in enumerate(parquet.reader.column_paths):
            wanted = name.casefold() in self._wanted
            if nested or not (wanted or self._keep_all):
                continue
            if all_null(filled, leaf):
                void.add(name)
            if wanted and (at := schema.get_field_index(name)) >= 0:
                kind, text = fields[at].type, spelt.get(name.casefold())
                ranges[name] = value_ranges(groups, leaf, kind, meanings.get(name, Meaning()))
                if text and contradict(filled, leaf, kind, text):
                    misfiled += (name,)
        pandas, index, parquet_types = None, None, ""
        kept: Metadata = lasting(metadata.metadata or {}) if self._keep_all else {}
        if self._keep_all:
            pandas, index = read_pandas_metadata(parquet.schema_arrow, sum(group_rows))
            parquet_types = str(parquet.schema).partition("\n")[2]  # the first line is an address
        columns = schema.serialize().to_pybytes(), parquet_types, tuple(meanings.items())
        if (key := (columns, frozenset(void), pandas)) not in self._shapes:
            logical_types = read_logical_types(footer) if self._keep_all else {}
            shape = FileSchema(tuple(fields), frozenset(void), meanings, pandas, logical_types, {})
            self._shapes.setdefault(key, shape)
        shape, kept = self._shapes[key], self._metadata.setdefault(tuple(kept.items()), kept)
        return Footer(digest(footer), shape, group_rows, row_bytes, ranges, index, kept, misfiled)


def _sizes(groups: RowGroups) -> tuple[list[int], float]:
    """Count rows by row group, since the file's own count can be wrong."""
    widths = (group.total_byte_size / group.num_rows for group in groups if group.num_rows)
    return [group.num_rows for group in groups], max(widths, default=0)


def _projected(
    table: Snapshot, stored: list[pa.Field], julian: Container[str | None], footer: bytes
) -> FileSchema:
    projection, logical_types, own_types = {}, {}, read_logical_types(footer)
    for column in table.columns.values():
        name = None if (at := column.find(stored)) is None else stored[at].name
        projection[column.name] = Projected(column, name, Meaning("julian" * (name in julian)))
        if name in own_types and pa.types.is_large_binary(column.type):  # such as a geometry
            logical_types[column.name] = own_types[name]
    fields = tuple(pa.field(column.name, column.type) for column in table.columns.values())
    return FileSchema(fields, frozenset(), {}, None, logical_types, projection)


def read_footer(file: DataFile) -> bytes:
    """Return the footer as a Parquet file of its own, which has no pages."""
    tail = file.read(max(0, file.size - TAIL_BYTES), file.size)
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or length > file.size:
        raise _not_parquet(file)
    whole = tail[-length:] if length <= len(tail) else file.read(file.size - length, file.size)
    return _MAGIC + whole


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


@contextmanager
def decoding(file: DataFile) -> Iterator[None]:
    """Blame the file by name for whatever goes wrong with its bytes."""
    try:
        yield
    except InputError:
        file.check_unchanged()
        raise
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError, json.JSONDecodeError) as error:
        file.check_unchanged()
        raise InputError(
            f"Cannot read {file.origin}: {str(error).strip().rstrip('.')}. "
            "If it is damaged, write it again or move it out of the input."
        ) from None


def _not_parquet(file: DataFile) -> InputError:
    head = file.read(0, min(file.size, len(_MAGIC)))
    if head == b"PARE":
        return InputError(f"{file.origin} is encrypted. Give a decrypted copy.")
    if _MAGIC.startswith(head):
        return InputError(
            f"{file.origin} is truncated: its {file.size:,} bytes end without a Parquet footer. "
            "Wait for its writer, write it again or move it out of the input."
        )
    suffixes = posixpath.basename(file.origin).lower().split(".")[1:]
    formats = [name for name, known in _OTHER_FORMATS.items() if known.intersection(suffixes)]
    what = f"{formats[0]}, not Parquet" if formats else "not a Parquet file"
    return InputError(
        f"{file.origin} is {what}. Convert it, for example with pandas' `to_parquet`, "
        "or leave it out with a glob such as 'folder/**/*.parquet'."
    )
