"""What a file's writer meant by a column, where the type that pyarrow reads does not say."""

import base64
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from dasknw.errors import InputError
from dasknw.model.columns import plain
from dasknw.sources.parquet.points import degrees

SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"
GREGORIAN_DAY = -141_427  # 15 October 1582, before which old Spark counts Julian days

_EXTENSION, _EXTENSION_DETAILS = b"ARROW:extension:name", b"ARROW:extension:metadata"


class Meaning(NamedTuple):
    form: str = ""  # how the values are stored, if they need decoding: see `decode`
    detail: str = ""  # a period's frequency, a point's axis, or the name of an extension type
    categorical: bool = False
    ordered: bool = False
    categories: int = 0  # how many, if the file keeps no order for them

    def type_of(self, stored: pa.DataType) -> pa.DataType:
        """Return the type of the decoded values."""
        if self.form == "period":
            return pa.timestamp("ns" if self.detail.endswith(("ns", "N")) else "us")
        if self.form in ("interval", "duration"):
            return pa.duration("ms" if self.form == "interval" else getattr(stored, "unit", "us"))
        return pa.string() if self.form == "enum" else stored

    def decode(self, values: pa.Array, what: str) -> pa.Array:
        if not self.form:
            return values
        values = getattr(values, "storage", values)
        kind = self.type_of(values.type)
        if self.form == "point":
            return degrees(values, self.detail, what)
        if self.form == "interval":
            return _from_intervals(values, what)
        if self.form == "period":
            return _from_periods(values, self.detail, kind, what)
        return _from_julian(values) if self.form == "julian" else values.view(kind)


def read_meanings(parquet: pq.ParquetFile) -> tuple[list[pa.Field], dict[str, Meaning]]:
    """Return the stored fields, and the meanings of those and of any partition keys."""
    notes = parquet.metadata.metadata or {}
    # Arrow's own schema is always current, but tools that rewrite a file copy pandas' notes.
    arrow_types, entries = _arrow_types(notes), _pandas_entries(notes)
    spark = json.loads(notes.get(SPARK_SCHEMA, b"{}")).get("fields", ())
    spark_types = {field["name"]: str(field["type"]) for field in spark}
    leaves = {path[0]: at for at, path in enumerate(parquet.reader.column_paths) if len(path) == 1}

    fields, meanings = [], {name: _categories(entry) for name, entry in entries.items()}
    for field in map(_without_extension, parquet.schema_arrow):
        name, entry = field.name, entries.get(field.name, {})
        meaning, kind = meanings.get(name, Meaning()), arrow_types.get(name)
        if kind is None:  # fastparquet's dictionaries are in order, whatever they hold
            meaning = meaning._replace(categories=0)
        else:
            ordered, count = getattr(kind, "ordered", False), meaning.categories or -1
            lost = ordered and not types.is_dictionary(field.type)
            meaning = Meaning("", "", types.is_dictionary(kind), ordered, count * lost)
        zone = (entry.get("metadata") or {}).get("timezone") if kind is None else None
        if types.is_timestamp(field.type) and (zone := getattr(kind and plain(kind), "tz", zone)):
            field = field.with_type(pa.timestamp(field.type.unit, zone))
        if name in leaves:
            column = parquet.schema.column(leaves[name])
            dtype = (entry.get("numpy_type") or "") + spark_types.get(name, "")
            form, detail = _form(field, column, dtype, notes)
            meaning = meaning._replace(form=form, detail=detail)
        fields.append(field)
        meanings[name] = meaning
    return fields, {name: meaning for name, meaning in meanings.items() if any(meaning)}


def int96_unit(metadata: pq.FileMetaData) -> str:
    """Return nanoseconds only if the writer used them: they turn the year 9999 into 1816."""
    names = [column.path for column in metadata.schema if column.physical_type == "INT96"]
    notes = (names and metadata.metadata) or {}
    declared = {name: str(kind) for name, kind in _arrow_types(notes).items()}
    if "fastparquet" in (metadata.created_by or ""):
        declared = {name: entry["numpy_type"] for name, entry in _pandas_entries(notes).items()}
    return "ns" if names and all("[ns" in declared.get(name, "") for name in names) else "us"


def period_length(frequency: str) -> float:
    import pandas as pd

    period = pd.Period("2001-01-01", frequency)
    return ((period + 1).start_time - period.start_time).value


def _arrow_types(notes: Mapping[bytes, bytes]) -> dict[str, pa.DataType]:
    encoded = notes.get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))) if encoded else ()
    return {field.name: field.type for field in schema}


def _pandas_entries(notes: Mapping[bytes, bytes]) -> dict[str, dict]:
    pandas = json.loads(notes.get(b"pandas", b"{}"))
    entries = *pandas.get("columns", ()), *pandas.get("partition_columns", ())
    return {entry.get("field_name", entry.get("name")): entry for entry in entries}


def _categories(entry: dict) -> Meaning:
    if entry.get("pandas_type") != "categorical":
        return Meaning()
    details = entry.get("metadata") or {}
    ordered = bool(details.get("ordered"))
    return Meaning("", "", True, ordered, details.get("num_categories", 0) * ordered)


def _form(
    field: pa.Field, column: pq.ColumnSchema, dtype: str, notes: Mapping[bytes, bytes]
) -> tuple[str, str]:
    """Say how a column is stored. `dtype` is what pandas or Spark called it."""
    extension, logical = (field.metadata or {}).get(_EXTENSION, b""), column.converted_type
    if extension == b"pandas.period":
        return "period", json.loads(field.metadata[_EXTENSION_DETAILS])["freq"]
    if extension and not extension.startswith(b"arrow."):
        return "extension", extension.decode()
    if logical in ("INTERVAL", "ENUM"):
        return logical.lower(), ""
    # fastparquet stores a duration as a time of day, and Spark as microseconds.
    if dtype.startswith("timedelta64") and types.is_time64(field.type):
        return "duration", ""
    if dtype.startswith("interval ") and types.is_int64(field.type):
        return "duration", ""
    int96 = column.physical_type == "INT96"
    if int96 or types.is_date(field.type) or getattr(field.type, "tz", None):
        flag = b"legacyINT96" if int96 else b"legacyDateTime"
        old = notes.get(b"org.apache.spark.version", b"").startswith(b"2.")
        if old or b"org.apache.spark." + flag in notes:
            return "julian", ""
    return "", ""


def _without_extension(field: pa.Field) -> pa.Field:
    """Describe an extension type by its metadata, as a process that has not imported it does."""
    if not isinstance(kind := field.type, pa.ExtensionType):
        return field
    metadata = {_EXTENSION: kind.extension_name, _EXTENSION_DETAILS: kind.__arrow_ext_serialize__()}
    return field.with_type(kind.storage_type).with_metadata((field.metadata or {}) | metadata)


def _like(numbers: np.ndarray, values: pa.Array, kind: pa.DataType) -> pa.Array:
    return pa.array(numbers, mask=values.is_null().to_numpy(False)).view(kind)


def _from_intervals(values: pa.Array, what: str) -> pa.Array:
    filled = values.fill_null(bytes(12))
    parts = np.frombuffer(filled.buffers()[1], "<u4", 3 * len(values), 12 * filled.offset)
    months, days, milliseconds = parts.reshape(-1, 3).T.astype(np.int64)
    if months.any():
        raise InputError(
            f"{what} holds an interval with months or years, whose length varies. "
            "Store it in days, or as a number of months."
        )
    return _like(days * 86_400_000 + milliseconds, values, pa.duration("ms"))


def _from_periods(values: pa.Array, frequency: str, kind: pa.DataType, what: str) -> pa.Array:
    import pandas as pd

    ordinals = values.fill_null(pd.NaT.value).to_numpy()
    try:
        return pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).start_time, kind)
    except ValueError as error:
        raise InputError(f"{what} holds periods: {error}. Store their starts.") from None


def _from_julian(values: pa.Array) -> pa.Array:
    """Move each old date to the Gregorian day of the same name, as Spark does."""
    date = types.is_date(values.type)
    day = 1 if date else 86_400 * {"ms": 10**3, "us": 10**6, "ns": 10**9}[values.type.unit]
    ticks = values.view(pa.int32() if date else pa.int64()).fill_null(0).to_numpy()
    days = ticks.astype(np.int64) // day
    year = (4 * (days + 719_470) + 3) // 1461  # counted from 1 March, so that leap days come last
    shift = np.where(days < GREGORIAN_DAY, year // 100 - year // 400 - 2, 0)
    return _like((ticks - shift * day).astype(ticks.dtype), values, values.type)
