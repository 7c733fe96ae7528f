"""Every combination of some values of each column, as queries that workers make for themselves."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dasknw.model.columns import Columns, arrow_integers
from dasknw.sources.base import Chunk
from dasknw.sources.parquet.statistics import nanoseconds_per_unit
from dasknw.sources.unfiled import Unfiled

_WRITTEN_ROWS = 1 << 17  # at a time


@dataclass(frozen=True)
class Span:
    """Evenly spaced values, computed from their positions. Times are in ticks of their type."""

    first: Any
    last: Any
    count: int
    type: pa.DataType

    def __len__(self) -> int:
        return self.count

    def take(self, at: np.ndarray) -> pa.Array:
        steps = max(self.count - 1, 1)
        if pa.types.is_floating(self.type):  # as NumPy's `linspace` rounds them
            values = at * ((self.last - self.first) / steps) + self.first
            values[at == steps] = self.last
        else:
            whole, rest = divmod(self.last - self.first, steps)
            values = self.first + at * whole + np.rint(at * (rest / steps)).astype(np.int64)
            values = values.astype(f"i{self.type.byte_width}", copy=False)
        return pa.Array.from_buffers(self.type, len(at), [None, pa.py_buffer(values)])

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = sorted((self.first, self.last))
        kind = pa.duration(self.type.unit) if pa.types.is_time(self.type) else self.type
        scale = nanoseconds_per_unit(kind) or 1
        return low * scale, high * scale


@dataclass(frozen=True)
class Listed:
    """Labels, in the order given."""

    labels: pa.Array

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return repr((self.type, self.labels.to_pylist()))

    def take(self, at: np.ndarray) -> pa.Array:
        return self.labels.take(arrow_integers(at))

    @property
    def type(self) -> pa.DataType:
        return self.labels.type


Axis = Span | Listed


@dataclass(frozen=True)
class Grid:
    """Nodes are numbered with the last axis varying fastest."""

    axes: Mapping[str, Axis]  # by the column that queries need
    names: Mapping[str, str]  # of those in the result. The rest are ignored features, left null

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:32]

    @cached_property
    def bounds(self) -> dict[str, tuple[float, float]]:
        return {name: axis.bounds for name, axis in self.axes.items() if isinstance(axis, Span)}

    def column(self, name: str, nodes: range) -> pa.Array:
        axis, counts = self.axes[name], [*map(len, self.axes.values())]
        stride = math.prod(counts[[*self.axes].index(name) + 1 :])
        return axis.take(np.arange(nodes.start, nodes.stop) // stride % len(axis))


@dataclass(eq=False, repr=False)
class GridChunk(Chunk):
    grid: Grid
    nodes: range

    origin, cacheable = "the grid", True

    def __post_init__(self) -> None:
        self.rows, self.bounds = len(self.nodes), self.grid.bounds
        self.fingerprint = f"{self.grid.digest} {self.nodes}"

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        for start in range(0, self.rows, rows):
            nodes = self.nodes[start : start + rows]
            yield {name: self.grid.column(name, nodes) for name in columns}

    def read_whole(self) -> Iterator[pa.Table]:
        for batch in self.read([*self.grid.names], _WRITTEN_ROWS):
            yield pa.Table.from_arrays([*batch.values()], [*self.grid.names.values()])


class GridSource(Unfiled):
    def __init__(self, grid: Grid) -> None:
        self.grid, self.rows = grid, math.prod(map(len, grid.axes.values()))
        self.schema = pa.schema((name, axis.type) for name, axis in grid.axes.items())
        self.passthrough_schema = pa.schema((n, grid.axes[c].type) for c, n in grid.names.items())
        self.shape = {name: len(grid.axes[column]) for column, name in grid.names.items()}

    def chunks(self, rows: int) -> Sequence[GridChunk]:
        nodes = range(self.rows)
        return [GridChunk(self.grid, nodes[start : start + rows]) for start in nodes[::rows]]
