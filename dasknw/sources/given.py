"""A table that a job is given in Python, in memory or as a Dask collection, as its input."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dasknw.errors import InputError
from dasknw.executors.base import Executor
from dasknw.model.columns import arrow, plain
from dasknw.options.points import AXES, axis_column
from dasknw.sources import frames
from dasknw.sources.arrays import Picks, plain_categories, take_columns
from dasknw.sources.collections import CollectionSource, PartitionChunk, _apply, sample_of
from dasknw.sources.geometries import coordinates, geoparquet_notes, is_geopandas
from dasknw.sources.memory import MemoryChunk, MemorySource, detached
from dasknw.sources.names import Names, locate
from dasknw.sources.parquet.filters import EVERYTHING, Filter
from dasknw.sources.parquet.points import check_described
from dasknw.sources.parquet.schemas import check_distinct, without_views
from dasknw.sources.unfiled import PLACE, Unfiled


def open_table(
    data: Any, what: str, columns: Sequence[str], filters: Sequence[Any], written: bool
) -> "TableSource | LazyTable":
    """Return the rows that pass `filters`. If they will be `written`, all columns are checked."""
    if hasattr(data, "__arrow_c_stream__") and not frames.is_frame(data) and not _is_polars(data):
        data = pa.table(data)  # once, since a database's relation may run its query each time
    schema = data.schema if isinstance(data, pa.Table) else pa.schema([])
    frame = _frame(frames.as_table(data, f"`{what}`"))
    meta, wanted = getattr(frame, "_meta", frame), Filter.parse(filters)
    if wanted != EVERYTHING:
        tested = Picker.of(meta, [each.column for each in wanted.conditions], what)
        frame = _filtered(tested.extended(frame), tested.picks, wanted).iloc[:, : meta.shape[1]]
    picker, names = Picker.of(meta, columns, what), Names.of(meta, "x").names
    check_distinct(columns, picker.picks.get)
    for name in {names[at] for at in picker.points}.intersection(schema.names):
        check_described(schema.field(name), schema.metadata or {}, f"Column {name!r} in `{what}`")
    notes = geoparquet_notes(meta, names, picker.points, schema)
    # Arrow's and Polars' tables have passed through pandas, whose notes would only mislead.
    converter = Converter(what, frames.is_frame(data), _index_matters(frame, data), notes)
    if frames.is_dask(frame):
        return LazyTable(frame, picker, converter, written or what == "query")
    return TableSource(frame, picker, converter if written else None)


def _is_polars(data: Any) -> bool:
    return type(data).__module__.startswith("polars.")


def _frame(table: Any) -> Any:
    """Return a pandas or Dask dataframe. The columns of an array are x0, x1 and so on."""
    if frames.is_frame(table):
        return table if frames.is_dask(table) else _selectable(table)
    names = Names.of(table, "x").names
    if frames.is_dask(table):
        import dask.dataframe as dd

        return dd.from_dask_array(table, columns=names)
    return frames.as_table(dict(zip(names, table.T, strict=True)), "")


def _selectable(frame: pd.DataFrame) -> pd.DataFrame:
    """Copy the string views that Polars gives, since pandas cannot select rows of them."""
    frame = frame.copy(deep=False)
    for at, dtype in enumerate(frame.dtypes):
        kind = getattr(dtype, "pyarrow_dtype", None)
        if kind is not None and kind != (copied := _viewless(kind)):
            column = frame.iloc[:, at].array.__arrow_array__().cast(copied)
            frame.isetitem(at, pd.arrays.ArrowExtensionArray(column))
    return frame


def _viewless(kind: pa.DataType) -> pa.DataType:
    fields = [f.with_type(_viewless(f.type)) for f in map(kind.field, range(kind.num_fields))]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_large_list(kind):
        return pa.large_list(*fields)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(*fields, kind.list_size)
    return pa.large_binary() if kind == pa.binary_view() else without_views(kind)


def _index_matters(frame: Any, data: Any) -> bool:
    """Whether the index may say more than the rows' numbers. A lazy one cannot be looked at."""
    index = getattr(frame, "_meta", frame).index
    if any(name is not None for name in index.names):
        return True
    if not frames.is_frame(data):
        return False
    return frames.is_dask(frame) or not index.equals(pd.RangeIndex(len(index)))


@dataclass(frozen=True)
class Picker:
    """Finds a job's columns in a frame: its own, its index's levels, and those of its points."""

    what: str
    picks: Picks  # in the frame that `extended` returns
    levels: tuple[int, ...]
    points: tuple[int, ...]  # columns, each of which gives a latitude and a longitude

    @classmethod
    def of(cls, frame: pd.DataFrame, columns: Sequence[str], what: str) -> "Picker":
        own = Names.of(frame, "x").names
        lacking = {name.casefold() for name in columns} - {name.casefold() for name in own}
        levels = {str(n): at for at, n in enumerate(frame.index.names) if n is not None}
        levels = {name: at for name, at in levels.items() if name.casefold() in lacking}
        axes = {at: [axis_column(name, axis) for axis in AXES] for at, name in enumerate(own)}
        axes = {at: pair for at, pair in axes.items() if lacking & {*map(str.casefold, pair)}}
        names = [*own, *levels, *(name for pair in axes.values() for name in pair)]
        picks = locate(list(dict.fromkeys(columns)), names, f"`{what}`")
        return cls(what, picks, tuple(levels.values()), tuple(axes))

    def extended(self, frame: Any) -> Any:
        """Return the frame, with columns after its own for the levels and points that are used."""
        if not (self.levels or self.points):
            return frame
        if frames.is_dask(frame):
            return frame.map_partitions(self.extended, meta=self.extended(frame._meta))
        more = [frame.index.get_level_values(at).array for at in self.levels]
        more += [axis for at in self.points for axis in coordinates(frame.iloc[:, at], self.what)]
        frame = frame.copy(deep=False)
        for column in more:
            frame.insert(frame.shape[1], f"\0{frame.shape[1]}", column)
        return frame


def _filtered(frame: Any, picks: Picks, wanted: Filter) -> Any:
    if frames.is_dask(frame):
        _filtered(sample_of(frame, picks), picks, wanted)  # a bad value is an error before any work
        return frame.map_partitions(_filtered, picks, wanted, meta=frame._meta)
    values = take_columns(frame, picks)
    values = {name: arrow(c) if isinstance(c, np.ndarray) else c for name, c in values.items()}
    return frame[wanted.evaluate(lambda condition: condition.holds(values[condition.column]))]


@dataclass(frozen=True)
class Converter:
    """Turns a frame, with all its columns, into the Arrow table that is written."""

    what: str
    noted: bool  # whether pandas should get its own types back
    indexed: bool
    notes: Mapping[bytes, str]

    def table(self, frame: pd.DataFrame, schema: pa.Schema | None = None) -> pa.Table:
        names = Names.of(frame, "x").names
        for name, count in Counter(names).items():
            if count > 1:
                raise InputError(f"`{self.what}` has several columns named {name!r}. Rename one.")
        frame = pd.DataFrame(frame, copy=False).set_axis(names, axis=1)
        for at, (_, column) in enumerate(frame.items()):
            if (stored := _storable(column)) is not column:
                frame.isetitem(at, stored.array)
        frame.attrs = {}
        if self.indexed:
            frame.index = _storable_index(frame.index)
        try:
            table = pa.Table.from_pandas(frame, preserve_index=self.indexed)
            if schema is not None:
                return table.cast(schema)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            # Arrow's own words may quote a value.
            where = error.args[-1] if error.args[1:] else "Its types vary by partition"
            raise InputError(
                f"`{self.what}` cannot be written as Parquet. {where}. "
                "Give each column one type that Parquet has, or drop it."
            ) from None
        own = table.schema.metadata if self.noted or self.indexed else {}
        return table.replace_schema_metadata({**own, **self.notes})


def _storable(column: pd.Series) -> pd.Series:
    """Return a column in a form that Parquet can hold, and that pandas can read again."""
    if is_geopandas(column):
        return sys.modules["geopandas"].GeoSeries(column).to_wkb(flavor="iso")
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.rename_categories(plain_categories(column.dtype.categories))
    return column.sparse.to_dense() if isinstance(column.dtype, pd.SparseDtype) else column


def _storable_index(index: pd.Index) -> pd.Index:
    levels = [_storable(pd.Series(index.get_level_values(at))) for at in range(index.nlevels)]
    names = [None if name is None else str(name) for name in index.names]
    if levels[1:]:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0], name=names[0])


@dataclass(eq=False, repr=False)
class TableChunk(MemoryChunk):
    whole: pa.Table

    def read_whole(self) -> Iterator[pa.Table]:
        yield self.whole

    def __reduce__(self) -> tuple:
        whole = pa.table(list(map(detached, self.whole.columns)), schema=self.whole.schema)
        return TableChunk, (*super().__reduce__()[1], whole)


class TableSource(MemorySource, Unfiled):
    """A table in memory. Its plain columns are not copied."""

    def __init__(self, frame: pd.DataFrame, picker: Picker, converter: Converter | None) -> None:
        super().__init__(take_columns(picker.extended(frame), picker.picks), "the table")
        self.frame, self._whole = frame, converter.table(frame) if converter else None
        names = pa.schema((name, pa.null()) for name in Names.of(frame, "x").names)
        self.passthrough_schema = names if self._whole is None else self._whole.schema

    def chunk(self, start: int, rows: int) -> MemoryChunk:
        chunk = super().chunk(start, rows)
        if self._whole is None:
            return chunk
        return TableChunk(chunk._columns, rows, chunk.origin, self._whole.slice(start, rows))


@dataclass(frozen=True, repr=False, kw_only=True)
class LazyChunk(PartitionChunk):
    converter: Converter
    width: int  # of the frame, before the picker extends it
    whole_schema: pa.Schema | None = None

    def read_whole(self) -> Iterator[pa.Table]:
        """Rows are read in the order of their hashes, and `PLACE` says where each then comes."""
        parts = self.load()
        table = self.converter.table(parts[0].iloc[:, : self.width], self.whole_schema)
        yield table.append_column(PLACE, [self.order(parts).argsort()])

    def own_schema(self) -> pa.Schema:
        return self.converter.table(self.load()[0].iloc[:, : self.width]).schema

    def _changed(self) -> InputError:
        return InputError(
            f"The rows in {self.origin} of `{self.converter.what}` have changed since they were "
            "first read. `persist()` a collection that may change."
        )


class LazyTable(CollectionSource, Unfiled):
    """A Dask collection, which has no chunks until it has been `counted`."""

    def __init__(self, frame: Any, picker: Picker, converter: Converter, written: bool) -> None:
        self._frame, self._width = picker.extended(frame), frame.shape[1]
        self._converter, self._picks, self._written = converter, picker.picks, written
        sample = sample_of(self._frame, picker.picks)
        super().__init__(MemorySource(take_columns(sample, picker.picks)).schema, [])
        sample = sample.iloc[:, : self._width].copy()
        for at in np.flatnonzero(sample.dtypes == np.dtype(object)):
            sample.isetitem(at, pd.array([None] * len(sample), object))  # not Dask's stand-ins
        self.passthrough_schema = converter.table(sample).schema if written else pa.schema([])

    def count(self, executor: Executor, ordered: bool) -> None:
        """Compute the partitions' lengths. If `ordered`, their rows always come in one order."""
        found = CollectionSource.of_training([(self._frame, self._picks)], {}, executor, ordered)
        chunks = [
            LazyChunk(**vars(chunk), converter=self._converter, width=self._width)
            for chunk in found.partitions
        ]
        if self._written and chunks:  # Dask only guesses at objects and unknown categories
            [seen] = _apply(LazyChunk.own_schema, chunks[:1], executor)
            fields = map(_lasting, seen, self.passthrough_schema)
            self.passthrough_schema = pa.schema(fields, seen.metadata)
        self.partitions = [replace(c, whole_schema=self.passthrough_schema) for c in chunks]
        self.rows = found.rows


def _lasting(seen: pa.Field, guessed: pa.Field) -> pa.Field:
    """Return a type for all partitions, from the first's. Later ones may have more categories."""
    field = guessed if pa.types.is_null(plain(seen.type)) else seen
    if not pa.types.is_dictionary(kind := field.type):
        return field
    return field.with_type(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
