"""Dask arrays and dataframes as a source, with one chunk for each partition."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
from dask.core import get_dependencies
from dask.local import get_sync
from dask.sizeof import sizeof
from dask.task_spec import DataNode, GraphNode, TaskRef
from dask.typing import Key

from dasknw.errors import InputError
from dasknw.model.columns import Column, Columns
from dasknw.sources.frames import Picks, different_lengths, in_memory, is_dask, take_columns
from dasknw.sources.memory import MemoryChunk, MemorySource

Graph = Mapping[Key, Any]
ASSUMED_ROWS = 100_000  # of a query partition, whose length only computing it would tell
SMALL_DATA_BYTES = 1 << 20  # what each partition's recipe may hold a copy of


@dataclass(frozen=True)
class Piece:
    """One partition of one collection.

    If it shares no work with the others, it carries its own `tasks` and is computed afresh by
    each reader. As an input to many tasks, Dask would keep every partition in memory at once.
    """

    key: Key
    tasks: Graph | None
    graph: Graph = field(repr=False)  # where to find it if it has no tasks of its own

    @classmethod
    def holding(cls, value: Any) -> "Piece":
        return cls("data", {"data": DataNode("data", value)}, {})

    def load(self) -> Any:
        return get_sync(dict(self.tasks or {}), self.key)


def is_array(collection: Any) -> bool:
    return hasattr(type(collection), "chunks")  # a dataframe may have a column of that name


def pieces_of(collection: Any) -> list[Piece]:
    """Return a collection's partitions, each with all its columns."""
    if is_array(collection) and collection.ndim == 2:
        collection = collection.rechunk({1: -1})
    # Tuning merges partitions according to the columns read, which would part X from y.
    with dask.config.set({"optimization.tune.active": False}):
        partitions = collection.to_delayed()
    partitions = list(partitions.flat) if isinstance(partitions, np.ndarray) else partitions
    graph = dict(partitions[0].dask)
    if is_array(collection):  # optimising drops the futures that keep persisted data alive
        graph |= {key: task for key, task in collection.dask.items() if isinstance(task, TaskRef)}
    keys = [partition.key for partition in partitions]
    if recipes := _recipes(graph, keys):
        return [Piece(key, tasks, {}) for key, tasks in zip(keys, recipes, strict=True)]
    return [Piece(key, None, graph) for key in keys]


def _recipes(graph: Graph, keys: Sequence[Key]) -> list[Graph] | None:
    """Return the tasks behind each key, or None if they share work or live on a cluster."""
    if len(keys) == 1:  # it may be a shuffle, which needs a cluster, and one partition fits anyway
        return None
    recipes: list[Graph] = []
    claimed: set[Key] = set()
    for key in keys:
        tasks, waiting = {}, {key}
        while waiting:
            name = waiting.pop()
            task = tasks[name] = graph.get(name, TaskRef(name))
            if isinstance(task, TaskRef) or (name in claimed and not _is_small_data(task)):
                return None
            node = isinstance(task, GraphNode)
            waiting |= (task.dependencies if node else get_dependencies(graph, name)) - tasks.keys()
        claimed.update(tasks)
        recipes.append(tasks)
    return recipes


def _is_small_data(task: Any) -> bool:
    is_data = isinstance(task, DataNode) or not isinstance(task, GraphNode | tuple)
    return is_data and sizeof(task) <= SMALL_DATA_BYTES


@dataclass(frozen=True, repr=False)
class PartitionChunk:
    """The same rows of several collections, such as X, y and the weights."""

    pieces: tuple[Piece, ...]
    picks: tuple[Picks, ...]
    schema: pa.Schema
    rows: int
    first_row: int  # 0 if unknown
    origin: str

    fingerprint = ""

    @property
    def bounds(self) -> Mapping[str, tuple[float, float]]:
        return {}

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        found: dict[str, Column] = {}
        for piece, picks in zip(self.pieces, self.picks, strict=True):
            if wanted := {name: at for name, at in picks.items() if name in columns}:
                found |= take_columns(piece.load(), wanted)
        typed = {name: self._typed(name, values) for name, values in found.items()}
        return MemoryChunk(typed, MemorySource(typed).rows, self.origin).read(columns, rows)

    def index(self, rows: int) -> pd.Index:
        """Return the labels of these rows: a dataframe's own, or else their numbers."""
        partition = self.pieces[0].load()
        return getattr(partition, "index", pd.RangeIndex(self.first_row, self.first_row + rows))

    def _typed(self, name: str, values: Column) -> Column:
        """Dask only believes a partition to have the collection's dtypes."""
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

    def holding(self, values: Sequence[Any]) -> "PartitionChunk":
        """Return this chunk with these values for the pieces that have no tasks of their own."""
        given = iter(values)
        pieces = (piece if piece.tasks else Piece.holding(next(given)) for piece in self.pieces)
        return replace(self, pieces=tuple(pieces))

    def detached(self) -> "PartitionChunk":
        """Return this chunk without the graphs that `holding` makes needless."""
        return replace(self, pieces=tuple(replace(piece, graph={}) for piece in self.pieces))


class CollectionSource:
    """Columns picked from tables with the same rows, of which at least one is a Dask collection.

    With `measure`, which returns the lengths of pieces, the rows are counted and matched up.
    Without it nothing is computed, and there must be just one table.
    """

    one_chunk_per_task = True

    def __init__(
        self,
        tables: Sequence[tuple[Any, Picks]],
        measure: Callable[[Sequence[Piece]], list[int]] | None = None,
    ) -> None:
        leader = next(table for table, _ in tables if is_dask(table))
        leading = pieces_of(leader)
        sizes = _known_lengths(leader) or (measure and measure(leading))
        starts = itertools.accumulate(sizes, initial=0) if sizes else itertools.repeat(0)
        sizes = sizes or [ASSUMED_ROWS] * len(leading)
        pieces = [
            leading if table is leader else _aligned(table, sizes, measure) for table, _ in tables
        ]
        schemas = (in_memory([(_sample(table), picks)]).schema for table, picks in tables)
        self.schema = pa.schema(field for schema in schemas for field in schema)
        self.rows = sum(sizes)
        picks = tuple(picks for _, picks in tables)
        self._chunks = [
            PartitionChunk(together, picks, self.schema, rows, start, f"partition {at}")
            for at, (together, rows, start) in enumerate(
                zip(zip(*pieces, strict=True), sizes, starts, strict=False)
            )
            if rows or not measure
        ]

    def chunks(self, rows: int) -> Sequence[PartitionChunk]:
        """Return the partitions, whatever their size."""
        return self._chunks


def _known_lengths(collection: Any) -> list[int] | None:
    known = is_array(collection) and not np.isnan(collection.chunks[0]).any()
    return list(collection.chunks[0]) if known else None


def _aligned(table: Any, sizes: list[int], measure: Any) -> list[Piece]:
    """Cut a table into pieces of these sizes."""
    own = [len(table)] if not is_dask(table) else _known_lengths(table)
    pieces = pieces_of(table) if is_dask(table) else []
    own = own or measure(pieces)
    if sum(own) != sum(sizes):
        raise different_lengths([sum(sizes), sum(own)])
    if not is_dask(table):
        rows, ends = getattr(table, "iloc", table), itertools.accumulate(sizes, initial=0)
        return [Piece.holding(rows[start:stop]) for start, stop in itertools.pairwise(ends)]
    if own == sizes:
        return pieces
    if not is_array(table):
        with dask.config.set({"optimization.tune.active": False}):
            table = table.astype(float).to_dask_array(lengths=own)
    elif not _known_lengths(table):
        table = table.map_blocks(np.asarray, chunks=(tuple(own), *table.chunks[1:]))
    return pieces_of(table.rechunk({0: tuple(sizes)}))


def _sample(table: Any) -> Any:
    """Return a few rows that have the table's types, without computing anything."""
    if not is_dask(table):
        return table
    if is_array(table):
        return np.zeros((1, *table.shape[1:]), table.dtype)
    from dask.dataframe.utils import meta_nonempty

    return meta_nonempty(table._meta)
