"""Reads a result by its record."""

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from dasknw.batch.record import RECORD, Record, load_record
from dasknw.errors import DasknwError, InputError, suggestion
from dasknw.sources.parquet.meanings import read_meanings
from dasknw.storage.filesystems import is_local, open_filesystem
from dasknw.storage.requests import StorageOptions, map_requests, reaching, redact, retry

if TYPE_CHECKING:
    import pandas as pd

Built = TypeVar("Built")
PartReader = Callable[[str, Sequence[str] | None], pa.Table]  # from a part's name, and its columns

_CONVERSION_ERRORS = (ValueError, TypeError, KeyError, OverflowError, NotImplementedError)


def read(
    output: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> "pd.DataFrame":
    """Return one whole result, even while a run is replacing it.

    The frame's `attrs["run"]` is the result's record.
    """

    def whole(record: Record, read_part: PartReader) -> "pd.DataFrame":
        remote = not is_local(os.fspath(output))
        parts = map_requests(lambda name: read_part(name, columns), record["files"], remote)
        return to_frame(pa.concat_tables(parts), record)

    return from_one_result(os.fspath(output), storage_options, whole)


def from_one_result(
    url: str, storage_options: StorageOptions, build: Callable[[Record, PartReader], Built]
) -> Built:
    """Build something from a result's parts, and start again if a newer result takes its place."""
    tried = None
    while True:
        with reaching(url, storage_options):
            if not (record := load_record(url, storage_options)):
                break
            try:
                return build(record, partial(retry, _read_part, url, storage_options))
            except FileNotFoundError:
                if record == tried:
                    raise DasknwError(
                        f"{redact(url)} lacks files that its {RECORD} lists. Run the job again."
                    ) from None
                tried = record
    raise InputError(
        f"{redact(url)} holds no result of dasknw: it has no {RECORD}. Check the path."
    )


def _read_part(
    url: str, storage_options: StorageOptions, name: str, columns: Sequence[str] | None
) -> pa.Table:
    filesystem, folder = open_filesystem(url, storage_options)
    with filesystem.open(f"{folder.rstrip('/')}/{name}") as file:
        part = pq.ParquetFile(file, page_checksum_verification=True)
        known = part.schema_arrow.names
        for column in set(columns or ()).difference(known):
            raise InputError(f"The result has no column {column!r}. {suggestion(column, known)}")
        return _with_times(part.read(columns, use_pandas_metadata=True), part)


def _with_times(table: pa.Table, part: pq.ParquetFile) -> pa.Table:
    """Decode the durations of Spark and fastparquet, and the dates of Spark's old calendar."""
    for name, meaning in read_meanings(part)[1].items():
        at = table.schema.get_field_index(name)
        if at >= 0 and meaning.form in ("duration", "julian"):
            table = table.set_column(at, name, meaning.decode(table[at].combine_chunks(), name))
    return table


def to_frame(table: pa.Table, record: Record) -> "pd.DataFrame":
    import pandas as pd

    try:
        frame = table.to_pandas()
    except _CONVERSION_ERRORS:
        for name in table.column_names:
            _check_convertible(table, name)
        raise
    for name, column in zip(table.column_names, table.columns, strict=True):
        # pandas turns integers with nulls into floats, which rounds large ids.
        if pa.types.is_integer(column.type) and name in frame and frame[name].dtype.kind == "f":
            frame[name] = pd.arrays.ArrowExtensionArray(column)
    attrs = (table.schema.metadata or {}).get(b"PANDAS_ATTRS", b"{}")
    frame.attrs = json.loads(attrs) | {"run": record}
    return frame


def _check_convertible(table: pa.Table, name: str) -> None:
    try:
        table.select([name]).to_pandas()
    except _CONVERSION_ERRORS as error:
        raise InputError(
            f"pandas cannot hold the column {name!r}, which is {table[name].type}: {error}. "
            "Leave it out with `columns`, or read the files with the tool that wrote the queries."
        ) from None
