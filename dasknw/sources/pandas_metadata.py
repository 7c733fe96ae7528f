"""Carries the index and dtypes that pandas noted in the queries' footers over to the result."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import pyarrow as pa

UNNAMED_INDEX = "__index_level_0__"


class RangeIndex(NamedTuple):
    """An index that pandas describes instead of storing."""

    column: str  # the name under which it is written out
    values: range
    default: bool  # unnamed, and 0, 1, 2 and so on


class PandasLayout(NamedTuple):
    index_columns: tuple[str, ...]
    range_column: str | None  # the one among them that the file does not store
    entries: str  # pandas' description of each column, as JSON


def read_pandas_metadata(
    schema: pa.Schema, rows: int
) -> tuple[PandasLayout | None, RangeIndex | None]:
    metadata = schema.pandas_metadata
    if not metadata:
        return None, None
    entries, levels = metadata["columns"], metadata["index_columns"]
    # Tools that rewrite a file often copy metadata that is no longer true of it.
    stored = tuple(level for level in levels if level in schema.names)
    for level in levels:
        if isinstance(level, dict):
            values, name = range(level["start"], level["stop"], level["step"]), level["name"]
            column = UNNAMED_INDEX if name is None or name in schema.names else str(name)
            if len(values) == rows and column not in schema.names:
                described = json.dumps([*entries, _plain_entry(name, column)])
                index = RangeIndex(column, values, name is None and values == range(rows))
                return PandasLayout((column,), column, described), index
    return PandasLayout(stored, None, json.dumps(entries)), None


def with_pandas_metadata(
    schema: pa.Schema, layouts: Iterable[tuple[PandasLayout, Mapping[str, pa.DataType]]]
) -> pa.Schema:
    """Describe `schema` to pandas, from the files' layouts and the types that they stored."""
    index_columns: list[str] = []
    entries: dict[str, dict] = {}
    types = dict(zip(schema.names, schema.types, strict=True))
    for layout, stored in layouts:
        index_columns = index_columns or [name for name in layout.index_columns if name in types]
        for entry in json.loads(layout.entries):
            column = entry.get("field_name", entry["name"])
            if column in types and stored.get(column) == types[column]:
                entries.setdefault(column, entry)
            elif column in index_columns:  # widened, so that its old dtype no longer fits
                entries.setdefault(column, _plain_entry(entry["name"], column))
    if not entries:
        return schema
    metadata = {
        "index_columns": index_columns,
        "column_indexes": [],
        "columns": [*entries.values()],
    }
    return schema.with_metadata({"pandas": json.dumps(metadata)})


def _plain_entry(name: str | None, column: str) -> dict:
    """Describe a column whose dtype pandas should take from Arrow."""
    dtypes = {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    return {"name": name, "field_name": column, **dtypes}
