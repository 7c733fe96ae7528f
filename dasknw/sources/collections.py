"""Dask arrays and dataframes as a source, with one chunk for each partition."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.util import hash_array

from dasknw.errors import InputError
from dasknw.executors.base import Executor, Ref
from dasknw.executors.lazy import Node
from dasknw.executors.spill import OnDisk
from dasknw.model.columns import Column, Columns, arrow, plain, sort_of, take
from dasknw.sources.arrays import Picks, take_columns
from dasknw.sources.base import Chunk, PrecutSource
from dasknw.sources.frames import Tables, check_lengths
from dasknw.sources.memory import MemoryChunk, MemorySource
from dasknw.sources.pieces import Partition, Piece, is_array, pieces_of, recut

ASSUMED_ROWS = 100_000  # of a query partition, whose length only computing it would tell


@dataclass(eq=False, repr=False)
class ParkedChunk(Chunk):
    """All that its results need of a partition of queries, on disk."""

    columns: OnDisk
    index: OnDisk
    rows: int
    origin: str

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        return self.columns.load().read(columns, rows)

    @property
    def labels(self) -> pd.Index:
        return self.index.load()

    def __sizeof__(self) -> int:
        return sys.getsizeof(self.columns) + sys.getsizeof(self.index)


@dataclass(frozen=True, repr=False)
class PartitionChunk(Partition, Chunk):
    """The same rows of several collections, and of columns held in memory beside them."""

    picks: tuple[Picks, ...]
    schema: pa.Schema
    rows: int
    first_row: int  # 0 if unknown
    origin: str
    held: MemoryChunk | None = None
    digest: int | None = None  # of a training partition, when the model was fitted
    ordered: bool = False  # whether rows come in the order of their hashes, and so always in one

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        found = self._columns(self.load())
        if self.digest is not None:
            if int((hashes := _hashes(found)).sum()) != self.digest:
                raise self._changed()
            found = dict(take(found, hashes.argsort())) if self.ordered else found
        return MemoryChunk(found, MemorySource(found).rows, self.origin).read(columns, rows)

    def measure(self) -> int:
        """Add up a hash of each row, since a shuffle may give the same rows in another order."""
        return int(_hashes(self._columns(self.load())).sum())

    def order(self, parts: Sequence[Any]) -> np.ndarray:
        """Return the positions of the rows of these loaded pieces, in the order of their hashes."""
        return _hashes(self._columns(parts)).argsort()

    @property
    def labels(self) -> pd.Index:
        return self._labels(*self.load())

    def parked(self) -> ParkedChunk:
        """Compute a partition of queries once, for all the tasks that will read it."""
        labels = self._labels(*(parts := self.load()))
        columns = MemoryChunk(self._columns(parts), len(labels), self.origin)
        return ParkedChunk(OnDisk(columns), OnDisk(labels), len(labels), self.origin)

    def _labels(self, partition: Any) -> pd.Index:
        """Return a dataframe's own, or else the rows' numbers."""
        numbers = pd.RangeIndex(self.first_row, self.first_row + len(partition))
        return getattr(partition, "index", numbers)

    def _columns(self, parts: Sequence[Any]) -> dict[str, Column]:
        found: dict[str, Column] = {}
        for part, picks in zip(parts, self.picks, strict=True):
            found |= take_columns(part, picks)
        found = {name: self._typed(name, values) for name, values in found.items()}
        if self.held:
            found |= next(
                self.held.read([n for n in self.schema.names if n not in found], self.rows)
            )
        if len({len(column) for column in found.values()}) > 1:
            raise self._changed()
        return found

    def _changed(self) -> InputError:
        return InputError(
            f"The rows in {self.origin} of the training data differ from those that `fit` first "
            "read. Fit again if their files changed, and `persist()` a collection that may change."
        )

    def _typed(self, name: str, values: Column) -> Column:
        """Cast to the collection's type, since Dask never checks that a partition has it."""
        kind = self.schema.field(name).type
        if isinstance(values, np.ndarray):
            if values.dtype.kind == "f" and pa.types.is_floating(kind):
                return values
            values = pa.array(values, from_pandas=True)
        try:
            return values.cast(kind)
        except pa.ArrowException:
            raise InputError(
                f"Column {name!r} is {values.type} in {self.origin}, but the collection says that "
                f"it is {kind}. Set its type with `astype`, or correct `meta`."
            ) from None


def _hashes(columns: Columns) -> np.ndarray:
    rows = np.zeros(1, np.uint64)
    for column in columns.values():
        if not isinstance(column, np.ndarray):
            column = np.asarray(arrow(column))
        bits = column.view(np.uint64) if column.dtype == float else hash_array(column)
        rows = hash_array(rows ^ bits)
    return rows


class CollectionSource(PrecutSource):
    """Its tasks must run on a `Lazy` executor, in one graph with those of the collections."""

    one_chunk_per_task = True

    def send(self, chunks: Sequence[Partition], executor: Executor) -> Ref:
        return _send(chunks, executor)

    @classmethod
    def of_training(
        cls, tables: Tables, held: Columns, executor: Executor, ordered: bool = False
    ) -> "CollectionSource":
        """Match up the rows of collections and of columns in memory, and note what they hold.

        Each pass computes the collections again, and refuses rows that have changed.
        """
        memory, collections = MemorySource(held), [table for table, _ in tables]
        schema = pa.schema([*_fields(tables), *memory.schema])
        pieces = pieces_of(collections)
        lengths = _lengths(collections, pieces, executor)
        check_lengths([*map(sum, lengths), *([memory.rows] if held else [])])
        sizes, picks = lengths[0], tuple(picks for _, picks in tables)
        aligned = (recut(each, own, sizes) for each, own in zip(pieces, lengths, strict=True))
        starts, chunks = [0, *itertools.accumulate(sizes)], []
        for at, (together, rows) in enumerate(zip(zip(*aligned, strict=True), sizes, strict=True)):
            beside = memory.chunk(starts[at], rows) if held else None
            chunks += [PartitionChunk(together, picks, schema, rows, 0, f"partition {at}", beside)]
        chunks = [chunk for chunk in chunks if chunk.rows]
        digests = zip(chunks, _apply(PartitionChunk.measure, chunks, executor), strict=True)
        return cls(schema, [replace(c, digest=digest, ordered=ordered) for c, digest in digests])

    @classmethod
    def of_queries(cls, table: Any, picks: Picks, trained: pa.Schema) -> "CollectionSource":
        """Describe a collection without computing it. `chunks_of` gives chunks that can be read."""
        fields, known = _fields([(table, picks)]), _known_lengths(table)
        for at, (name, position) in enumerate(() if is_array(table) else picks.items()):
            # Categories that Dask has not listed pass for text, but may be numbers or booleans.
            unlisted = _has_unknown_categories(pd.DataFrame(table._meta).iloc[:, position])
            if unlisted and name in trained.names and sort_of(trained.field(name).type) != "text":
                fields[at] = fields[at].with_type(plain(trained.field(name).type))
        schema = pa.schema(fields)
        sizes = known or [ASSUMED_ROWS] * (
            len(table.chunks[0]) if is_array(table) else table.npartitions
        )
        starts = itertools.accumulate(known, initial=0) if known else itertools.repeat(0)
        places = zip(sizes, starts, strict=False)
        return cls(schema, [PartitionChunk((), (picks,), schema, *place, "") for place in places])

    def chunks_of(self, pieces: Sequence[Piece]) -> list[PartitionChunk]:
        """Return the queries' chunks. Dask's optimiser may change how many a dataframe has."""
        return [
            replace(chunk, pieces=(piece,), origin=f"partition {at}")
            for at, (piece, chunk) in enumerate(zip(pieces, itertools.cycle(self.partitions)))
        ]


def _send(partitions: Sequence[Partition], executor: Executor) -> Ref:
    """Make a task that waits for the pieces which Dask must compute, and puts their values in."""
    awaited = (Node(p.key, p.graph) for each in partitions for p in each.pieces if not p.tasks)
    return executor.submit(_partitions, tuple(each.detached() for each in partitions), *awaited)


def _partitions(detached: Sequence[Partition], *values: Any) -> tuple[Partition, ...]:
    given = iter(values)
    return tuple(each.holding(given) for each in detached)


def _apply(function: Callable, partitions: Sequence[Partition], executor: Executor) -> list[Any]:
    """Return a function's value for each partition, computed where that partition lives."""
    sent = (_send([each], executor) for each in partitions)
    return executor.gather([executor.submit(lambda one: function(*one), ref) for ref in sent])


def _known_lengths(collection: Any) -> list[int] | None:
    known = is_array(collection) and not np.isnan(collection.chunks[0]).any()
    return list(collection.chunks[0]) if known else None


def _lengths(tables: list[Any], pieces: list[list[Piece]], executor: Executor) -> list[list[int]]:
    """Return the length of each piece, counting those that Dask does not know in one pass."""
    known = list(map(_known_lengths, tables))
    unknown = [each for each, sizes in zip(pieces, known, strict=True) if not sizes]
    together = itertools.zip_longest(*unknown, fillvalue=Piece.holding(()))
    counted = zip(*_apply(Partition.lengths, [*map(Partition, together)], executor), strict=True)
    return [
        sizes or list(next(counted)[: len(each)]) for each, sizes in zip(pieces, known, strict=True)
    ]


def _fields(tables: Tables) -> list[pa.Field]:
    schemas = (
        MemorySource(take_columns(sample_of(table, picks), picks)).schema for table, picks in tables
    )
    return [field for schema in schemas for field in schema]


def sample_of(table: Any, picks: Picks) -> Any:
    """Return a few rows that have the table's types.

    Nothing is computed, but for the first partition of a picked column of objects, whose type only
    its values can tell.
    """
    if is_array(table):
        return np.zeros((1, *table.shape[1:]), table.dtype)
    from dask.dataframe.utils import meta_nonempty

    sample = pd.DataFrame(meta_nonempty(table._meta))
    for at, (_, column) in enumerate(sample.items()):
        if column.dtype == np.dtype(object) and at in picks.values():
            own = table if table.ndim == 1 else table.iloc[:, at]
            values = [*own.partitions[0].compute().dropna()[:1], None]
            sample.isetitem(at, pd.Series([values[0]] * len(sample), sample.index, object))
        elif _has_unknown_categories(column):
            # Dask's stand-in for the categories must not pass for an ordinal feature's levels.
            sample.isetitem(at, column.cat.set_categories(pd.Index([], dtype="string")))
    return sample


def _has_unknown_categories(column: pd.Series) -> bool:
    from dask.dataframe.utils import has_known_categories

    return column.dtype == "category" and not has_known_categories(column)
