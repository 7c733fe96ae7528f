"""Iceberg's delete files, which name deleted rows by position or by the values of some columns."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dasknw.storage.files import DataFile
from dasknw.storage.snapshots.columns import Column

BATCH_ROWS = 1 << 20


def read_positions(file: DataFile, wanted: Container[str]) -> dict[str, np.ndarray]:
    """Return the deleted positions in each of the `wanted` data files that this file names."""
    parquet = pq.ParquetFile(file.open(), read_dictionary=["file_path"])
    table = parquet.read(["file_path", "pos"]).unify_dictionaries()
    grouped = table.group_by("file_path").aggregate([("pos", "list")])
    pairs = zip(grouped["file_path"].to_pylist(), grouped["pos_list"], strict=True)
    return {path: rows.values.to_numpy() for path, rows in pairs if path in wanted}


def read_keys(file: DataFile, columns: Sequence[Column], sequence: int) -> pa.Table:
    """Return the deleted values of these columns, and last the file's sequence number."""
    batches = list(_batches(file, {}, columns, required=True))
    keys = [
        pa.chunked_array([b[at] for b in batches], _leaf(c).type) for at, c in enumerate(columns)
    ]
    names = [*map(str, range(len(keys))), "sequence"]
    return pa.table([*keys, np.full(len(keys[0]), sequence)], names)


def matching_rows(
    file: DataFile,
    constants: Mapping[str, Any],
    columns: Sequence[Column],
    keys: pa.Table,
    sequence: int,
) -> Iterator[np.ndarray]:
    """Yield the positions of a data file's rows that equal any key which was deleted later."""
    later, start = keys.filter(pc.greater(keys["sequence"], sequence)), 0
    names = keys.column_names[:-1]
    for batch in _batches(file, constants, columns) if len(later) else ():
        # A join never matches nulls, so values give way to the position of their first row.
        pairs = list(zip(later.columns, batch, strict=False))
        gone = pa.table([pc.index_in(key, values) for key, values in pairs], names).drop_null()
        if len(gone):
            rows = [pc.index_in(values, values) for values in batch]
            numbered = pa.table([*rows, np.arange(len(batch[0])) + start], [*names, "position"])
            yield numbered.join(gone, names, join_type="left semi")["position"].to_numpy()
        start += len(batch[0])


def _batches(
    file: DataFile, constants: Mapping[str, Any], columns: Sequence[Column], required: bool = False
) -> Iterator[list[pa.Array]]:
    parquet = pq.ParquetFile(file.open(), coerce_int96_timestamp_unit="us")
    fields = list(parquet.schema_arrow)
    names = [None if (at := each.find(fields)) is None else fields[at].name for each in columns]
    if required and None in names:
        raise ValueError(f"{file.origin} lacks a column by which it deletes rows")
    for batch in parquet.iter_batches(BATCH_ROWS, columns=[*{*names} - {None}]):
        yield [
            _innermost(
                column.projected(batch[name])
                if name
                else column.repeated(constants.get(column.name, column.default), len(batch))
            )
            for column, name in zip(columns, names, strict=True)
        ]


def _leaf(column: Column) -> pa.Array:
    return _innermost(column.repeated(None, 0))


def _innermost(values: pa.Array) -> pa.Array:
    """Return the one field that a key column has been narrowed to, in a type that can be hashed."""
    while pa.types.is_struct(values.type):
        (values,) = values.flatten()
    return getattr(values, "storage", values)
