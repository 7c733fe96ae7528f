"""Cell summaries: training rows compressed to the moments of the occupied cells of a grid."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dasknw.model.signature import RowLayout
from dasknw.model.terms import Channel
from dasknw.routes.cells import charts
from dasknw.routes.cells.grid import FARTHEST_CELL, LEAST_ROWS, Grid
from dasknw.routes.cells.moments import TILE, add_moments, tile_rows
from dasknw.routes.distinct import KeyTable
from dasknw.simd.compiler import (
    FloatsIn,
    Indices,
    IndicesIn,
    Matrix,
    MatrixIn,
    compiled,
    specialised,
)
from dasknw.simd.routines import at, caller, prefetch, routine

_SPARSE, _ELSEWHERE = -1, -2  # in place of a slot: a cell has few rows, or is in another region
_CACHED_VALUES = 1 << 16  # more tiles than this lie outside the cache, and are fetched ahead
_AHEAD, _BYTES, _LINE = 24, np.uint64(8), np.uint64(64)  # rows; in a float; in a cache line
AXES = CHANNELS = 0  # constants of `_enqueue`. Two channels get code of their own
_add_tile = caller(add_moments)


class Decay(NamedTuple):
    """With `half_life`, moments weigh rows as a query at the time `reference` would."""

    log_factor: float = 0.0  # for each tick
    reference: float = 0.0  # about the latest time among the rows

    def factors(self, layout: RowLayout, times: np.ndarray | float) -> np.ndarray:
        """Return (channels, times)."""
        factor = np.exp2(np.atleast_1d(self.log_factor * (self.reference - times)))
        return np.array([factor**channel.weights for channel in layout.channels])


@dataclass(frozen=True)
class Summary:
    layout: RowLayout  # of unembedded rows
    grid: Grid
    decay: Decay
    keys: np.ndarray  # (cells, key columns)
    moments: np.ndarray  # (cells, channels * grid.size)
    loose: np.ndarray  # (layout.width, rows): those of sparse cells
    # The latest row's two floats of `past_only`, and the latest time of `half_life`.
    instant: tuple[float, float] = (-np.inf, 0.0)
    tick: float = -np.inf

    def precedes(self, layout: RowLayout, queries: np.ndarray) -> np.ndarray:
        """Flag the queries for which `past_only` hides no row, and no row lies ahead in time."""
        follow = np.ones(len(queries), bool)
        if layout.past_only:
            coarse, fine = (self.instant[at] - queries[:, layout.time + at] for at in range(2))
            follow &= coarse + fine < 0
        return follow & (queries[:, layout.discrete[-1]] >= self.tick) if layout.decays else follow

    @classmethod
    def empty(cls, layout: RowLayout, grid: Grid, decay: Decay) -> "Summary":
        keys = np.empty((0, len(charts.key_widths(layout, grid))))
        moments = np.empty((0, len(layout.channels) * grid.size))
        return cls(layout, grid, decay, keys, moments, np.empty((layout.width, 0)))

    def with_channels(self, channels: tuple[Channel, ...]) -> "Summary":
        """Return it with these channels. One that it lacks is taken from its twin in w."""
        if channels == (own := self.layout.channels):
            return self
        twins = np.array([own.index(channel._replace(weights=1)) for channel in channels])
        moments = self.moments.reshape(-1, len(own), self.grid.size).take(twins, axis=1)
        return replace(
            self,
            layout=replace(self.layout, channels=channels),
            moments=moments.reshape(len(self.keys), len(twins) * self.grid.size),
            loose=self.loose[[*range(self.layout.keys), *self.layout.keys + twins]],
        )

    def recoded(self, recoding: dict[int, np.ndarray]) -> "Summary":
        """Return it with other codes for its labels: a table for each of some columns of rows."""
        keys, loose = self.keys.copy(), self.loose.copy()
        for column, table in recoding.items():
            for values in (keys[:, charts.label_columns(self.layout).index(column)], loose[column]):
                values[:] = table[values.astype(np.intp)]
        return replace(self, keys=keys, loose=loose)

    def merged(self, other: "Summary") -> "Summary":
        # Last night's summary only needs rescaling.
        like = max(self, other, key=lambda summary: summary.decay.reference)
        summariser = Summariser(like, len(self.keys) + len(other.keys))
        for summary in (self, other):
            summariser.include(summary)
        return summariser.state


class Summariser:
    """Streams rows into a summary like the given one, without sorting them.

    Each dense cell has a slot, in which its rows wait until they fill a tile.
    """

    def __init__(self, like: Summary, expected_cells: int, region: int | None = None) -> None:
        self._like, self._region, layout, grid = like, region, like.layout, like.grid
        self._instant, self._tick, self._expected = like.instant, like.tick, expected_cells
        self._table = KeyTable(charts.key_widths(layout, grid))
        self._slots, self._counts = np.zeros((2, 0), np.int64)  # of each key in the table
        self._loose, self._used, channels = [like.loose[:, :0]], 0, len(layout.channels)
        self._moments = np.zeros((expected_cells, channels * grid.size))
        self._width = width = layout.axes + channels
        roomy = min(_CACHED_VALUES // (width * expected_cells or 1), TILE)
        self._tiles = np.empty((expected_cells, max(tile_rows(grid.size), roomy) * width))
        self._waiting = np.zeros(expected_cells, np.int64)  # values in each tile
        self._add = routine(add_moments, layout.axes, grid.order, channels)
        self._enqueue = specialised(_enqueue, AXES=layout.axes, CHANNELS=2 * (channels == 2))

    def add(self, rows: np.ndarray) -> None:
        """`rows` are unembedded, and quickest if each column is contiguous."""
        layout, columns = self._like.layout, np.ascontiguousarray(rows.T)
        if layout.past_only and len(rows):
            coarse, fine = columns[layout.time : layout.time + 2]
            self._instant = max(self._instant, (last := coarse.max(), fine[coarse == last].max()))
        if layout.decays:
            self._tick = columns[layout.discrete[-1]].max(initial=self._tick)
        self._absorb(columns)
        if sum(each.shape[1] for each in self._loose[1:]) > max(self._loose[0].shape[1], 1 << 17):
            self._settle()

    def include(self, summary: Summary) -> None:
        numbers = self._numbered(summary.keys.T, floored=True)
        self._promote(numbers[self._slots[numbers] == _SPARSE])
        factors = self._like.decay.factors(summary.layout, summary.decay.reference)
        scales = factors.repeat(summary.grid.size)
        _add_at(self._moments, self._slots[numbers], summary.moments, scales)
        self._loose.append(summary.loose)
        self._instant, self._tick = (
            max(self._instant, summary.instant),
            max(self._tick, summary.tick),
        )

    @property
    def state(self) -> Summary:
        self._settle()
        _flush(self._tiles, self._waiting, self._moments, self._add, self._width)
        dense = np.flatnonzero(self._slots >= 0)
        keys = self._table.keys[dense[self._slots[dense].argsort()]]
        like, found = self._like, (keys, self._moments[: self._used], self._loose[0])
        ends = self._instant, self._tick
        return Summary(like.layout, like.grid, like.decay, *found, *ends)

    def _settle(self) -> None:
        """Rows that came before their cell was dense now join it."""
        loose, self._loose, self._counts[:] = np.hstack(self._loose), [], 0
        self._absorb(loose)

    def _numbered(self, points: np.ndarray, floored: bool = False) -> np.ndarray:
        numbers = self._table.number(points, floored)
        if len(new := self._table.keys[len(self._slots) :]):
            region = self._like.grid.region_of(new, self._like.layout.grouped)
            ours = (region == self._region) | (self._region is None)
            self._slots = np.concatenate([self._slots, np.where(ours, _SPARSE, _ELSEWHERE)])
            self._counts = np.concatenate([self._counts, np.zeros(len(new), np.int64)])
        return numbers

    def _promote(self, numbers: np.ndarray) -> None:
        before, self._used = self._used, self._used + len(numbers)
        self._slots[numbers] = np.arange(before, self._used)
        if self._used > len(self._moments):
            self._moments, self._tiles, self._waiting = (
                _extended(each[:before], self._used * 3 // 2)
                for each in (self._moments, self._tiles, self._waiting)
            )

    def _absorb(self, rows: np.ndarray) -> None:
        layout, grid = self._like.layout, self._like.grid
        points, channels = charts.of_rows(layout, grid, rows), rows[layout.keys :]
        if layout.decays:
            channels = channels * self._like.decay.factors(layout, rows[layout.discrete[-1]])
        numbers, widths = self._numbered(points), np.array(grid.widths)

        def enqueue(*arrays: np.ndarray) -> np.ndarray:
            slots = self._slots, self._tiles, self._waiting, self._moments, self._add
            return self._enqueue(*arrays, widths, *slots)

        arrays = points[-layout.axes :], channels, numbers
        loose = enqueue(*arrays)
        np.add.at(self._counts, numbers[loose], 1)
        least = grid.least if self._used < 2 * self._expected else LEAST_ROWS
        full = np.unique(numbers[loose][self._counts[numbers[loose]] >= least])
        keys = self._table.keys[full]
        gridded = (abs(keys[:, -layout.axes :]) < FARTHEST_CELL).all(axis=1)
        if grid.limit:
            gridded &= keys[:, -1 - layout.axes] < grid.charts
        if gridded.any():
            self._promote(full[gridded])
            loose = loose[enqueue(*(each.take(loose, axis=-1) for each in arrays))]
        self._loose.append(rows.take(loose, axis=1))


def _extended(array: np.ndarray, length: int) -> np.ndarray:
    longer = np.zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


def _enqueue(
    points: MatrixIn,
    channels: MatrixIn,
    numbers: IndicesIn,
    widths: FloatsIn,
    slots: IndicesIn,
    tiles: Matrix,
    waiting: Indices,
    moments: Matrix,
    add: int,
) -> Indices:
    """Put rows in their cells' tiles, adding any tile that is full. Return the rows left loose."""
    count, unsigned, inverse = CHANNELS or len(channels), np.uint64, 1 / widths
    width, full, flat = unsigned(AXES + count), unsigned(tiles.shape[1]), tiles.reshape(-1)
    tiles_at, moments_at, stride = at(tiles), at(moments), unsigned(moments.strides[0])
    # No processor could predict which rows have slots, so they are picked without a branch.
    loose, picked = np.empty(len(numbers), np.int64), np.empty(len(numbers), np.uint64)
    cells, sparse, dense = np.zeros(len(numbers) + _AHEAD, np.uint32), 0, 0
    for index, number in enumerate(numbers):
        slot = slots[unsigned(number)]
        loose[unsigned(sparse)] = picked[unsigned(dense)] = index
        cells[unsigned(dense)] = max(slot, 0)
        sparse, dense = sparse + (slot == _SPARSE), dense + (slot >= 0)
    for index in range(dense):
        if len(flat) > _CACHED_VALUES:
            cell = unsigned(cells[index + _AHEAD])
            used, tile = unsigned(waiting[cell]), tiles_at + _BYTES * cell * full
            prefetch(tile + _BYTES * (used + width) - _BYTES)
            if used == full:
                for line in range(unsigned(0), _BYTES * full, _LINE):
                    prefetch(tile + line)
        row, cell = picked[index], unsigned(cells[index])
        used = unsigned(waiting[cell])
        if used == full:
            tile = tiles_at + _BYTES * cell * full
            _add_tile(add, tile, np.int64(full // width), moments_at + cell * stride)
            used = unsigned(0)
        waiting[cell], first = used + width, cell * full + used
        for axis in range(AXES):
            x = points[axis, row]
            centre = (np.floor(x * inverse[axis]) + 0.5) * widths[axis]
            flat[first + unsigned(axis)] = (x - centre) * (2 * inverse[axis])
        for channel in range(count):
            flat[first + unsigned(AXES + channel)] = channels[channel, row]
    return loose[:sparse]


@compiled
def _flush(tiles: Matrix, waiting: Indices, moments: Matrix, add: int, width: int) -> None:
    for slot in range(len(waiting)):
        if waiting[slot]:
            _add_tile(add, at(tiles, slot), waiting[slot] // width, at(moments, slot))
            waiting[slot] = 0


@compiled
def _add_at(totals: Matrix, places: IndicesIn, values: MatrixIn, scales: FloatsIn) -> None:
    for row, place in enumerate(places):
        for column in range(values.shape[1]):
            totals[place, column] += values[row, column] * scales[column]
