"""Iceberg's delete files, which name deleted rows by position or by the values of some columns."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dasknw.storage.files import DataFile
from dasknw.storage.snapshots.columns import Column

Constants = Mapping[str, Any]


def read_positions(file: DataFile, wanted: Container[str]) -> dict[str, np.ndarray]:
    """Return the deleted positions in each of the `wanted` data files that this file names."""
    parquet = pq.ParquetFile(file.open(), read_dictionary=["file_path"])
    table = parquet.read(["file_path", "pos"]).unify_dictionaries()
    grouped = table.group_by("file_path").aggregate([("pos", "list")])
    pairs = zip(grouped["file_path"].to_pylist(), grouped["pos_list"], strict=True)
    return {path: rows.values.to_numpy() for path, rows in pairs if path in wanted}


def read_keys(
    file: DataFile, columns: Sequence[Column], sequence: int, constants: Constants | None = None
) -> pa.Table:
    """Return these columns, and the file's sequence number. A data file has `constants`."""
    parquet = pq.ParquetFile(file.open(), coerce_int96_timestamp_unit="us")
    fields = list(parquet.schema_arrow)
    names = [None if (at := each.find(fields)) is None else fields[at].name for each in columns]
    if constants is None and None in names:
        raise ValueError(f"{file.origin} lacks a column by which it deletes rows")
    stored = parquet.read([*{*names} - {None}])
    rows, keys = parquet.metadata.num_rows, dict[str, pa.ChunkedArray]()
    for column, name in zip(columns, names, strict=True):
        if name:
            parts = [column.projected(part) for part in stored[name].chunks]
        else:
            parts = [column.repeated((constants or {}).get(column.name, column.default), rows)]
        keys[str(len(keys))] = pa.chunked_array(map(_innermost, [column.repeated(None, 0), *parts]))
    return pa.table({**keys, "sequence": np.full(rows, sequence)})


def matching_rows(files: Sequence[pa.Table], deleted: pa.Table) -> list[np.ndarray]:
    """Return the positions in each data file whose keys were deleted at a later sequence number."""
    rows, names = pa.concat_tables(files), deleted.column_names[:-1]
    # A join never matches nulls, so each value gives way to the position of its first row.
    gone = {name: pc.index_in(deleted[name], rows[name]) for name in names}
    latest = pa.table({**gone, "at": deleted["sequence"]}).drop_null()
    latest = latest.group_by(names).aggregate([("at", "max")])
    dead = np.zeros(len(rows), bool)
    if len(latest):
        numbered = {name: pc.index_in(rows[name], rows[name]) for name in names}
        numbered |= {"row": np.arange(len(rows)), "sequence": rows["sequence"]}
        found = pa.table(numbered).join(latest, names, join_type="inner")
        dead[found["row"].filter(pc.greater(found["at_max"], found["sequence"])).to_numpy()] = True
    return list(map(np.flatnonzero, np.split(dead, np.cumsum([*map(len, files)])[:-1])))


def _innermost(values: pa.Array) -> pa.Array:
    """Return the one field that a key column has been narrowed to, in a type that can be hashed."""
    while pa.types.is_struct(values.type):
        (values,) = values.flatten()
    return getattr(values, "storage", values)
