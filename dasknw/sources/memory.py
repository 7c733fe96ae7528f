"""Columns that are already in memory, as a source."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from dasknw.model.columns import Column, Columns
from dasknw.sources.base import Chunk, Source

_NOTES = "period", "zones"


@dataclass(eq=False, repr=False)
class MemoryChunk(Chunk):
    """Views of consecutive rows."""

    _columns: Columns
    rows: int
    origin: str

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        for start in range(0, self.rows, rows):
            yield {name: self._columns[name][start : start + rows] for name in columns}

    def __reduce__(self) -> tuple:
        columns = {name: detached(column) for name, column in self._columns.items()}
        return MemoryChunk, (columns, self.rows, self.origin)


def detached(column: Column) -> Column:
    """Copy an Arrow slice, which would otherwise be pickled with the whole of its parent."""
    if isinstance(column, np.ndarray):
        return column
    return pa.concat_arrays(column.chunks if isinstance(column, pa.ChunkedArray) else [column])


class MemorySource(Source):
    """Columns of one length, by name. Nothing is copied. Messages call them `origin`."""

    def __init__(self, columns: Columns, origin: str = "the data") -> None:
        self._columns = columns
        self._origin = origin
        self.rows = len(next(iter(columns.values()), ()))

    @cached_property
    def schema(self) -> pa.Schema:
        if all(isinstance(column, np.ndarray) for column in self._columns.values()):
            return _plain_schema(*[(name, column.dtype) for name, column in self._columns.items()])
        return pa.schema([_field(name, column) for name, column in self._columns.items()])

    def chunks(self, rows: int) -> Sequence[MemoryChunk]:
        return [self.chunk(at, min(rows, self.rows - at)) for at in range(0, self.rows, rows)]

    def chunk(self, start: int, rows: int) -> MemoryChunk:
        views = {name: column[start : start + rows] for name, column in self._columns.items()}
        return MemoryChunk(views, rows, self._origin)


def noted(array: pa.Array, key: str, value: str) -> pa.Array:
    """Wrap an array so that its field in a source's schema has this metadata."""
    return pa.opaque(array.type, value, key).wrap_array(array)


@lru_cache(64)
def _plain_schema(*columns: tuple[str, np.dtype]) -> pa.Schema:
    return pa.schema([(name, pa.from_numpy_dtype(dtype)) for name, dtype in columns])


def _field(name: str, column: Column) -> pa.Field:
    if isinstance(column, np.ndarray):
        return pa.field(name, pa.from_numpy_dtype(column.dtype))
    type_ = column.type
    if isinstance(type_, pa.OpaqueType) and type_.vendor_name in _NOTES:
        return pa.field(name, type_.storage_type, metadata={type_.vendor_name: type_.type_name})
    if pa.types.is_dictionary(type_) and type_.ordered:
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        levels = max((chunk.dictionary for chunk in chunks), key=len, default=pa.nulls(0))
        with suppress(pa.ArrowException):  # what has no text has no levels
            text = levels.cast(pa.large_string()).to_pylist()
            return pa.field(name, type_, metadata={"levels": json.dumps(text)})
    return pa.field(name, type_)
