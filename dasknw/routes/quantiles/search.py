"""Finds quantiles in passes over the rows, in memory that the window's size does not affect.

If windows hold few rows, a first pass keeps them. Otherwise each pass weighs the rows below a
range, and those in bins across it, and the bin in which a level falls is the next pass's range.
A search ends at a bin that holds one value or, among many rows, hardly any weight.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numba
import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.routes.pairwise.pairs import FEW_ROWS, grown
from dasknw.routes.pairwise.tree import Tree
from dasknw.routes.quantiles.selection import SLACK, residuals_of, select
from dasknw.simd.compiler import (
    Floats,
    FloatsIn,
    IndexMatrix,
    Indices,
    Matrix,
    MatrixIn,
    borrowing,
    compiled,
)

# A level may be missed by 0.002. These shares of a query's mass spend that.
SKIPPED = 1e-3  # in rows that are left out
_COARSE = 1.8e-3  # in a bin, whose nearer end is then the answer
_BINS = 32  # for each level, at least
_MOST_BINS = 8192  # for all of a target's levels, where memory allows
_EVEN_PASSES = 4  # later bins divide a float's bits, which narrows any range in 13 more
_MOST_KEPT = 256  # neighbours
_TIES = 8  # rows that are kept beyond the neighbours
_MASS, _LEAST, _GREATEST = range(3)

Bins = Annotated[np.ndarray, numba.float64[:, :, :, ::1]]
BinsIn = Annotated[np.ndarray, numba.types.Array(numba.float64, 4, "C", readonly=True)]


def room(plain: Fit) -> int:
    """Return how many rows a first pass keeps for each query, or 0 if there is no such pass."""
    return (
        plain.neighbors + _TIES
        if plain.signature.compact and 0 < plain.neighbors <= _MOST_KEPT
        else 0
    )


def most_passes(plain: Fit) -> int:
    return bool(room(plain)) + _EVEN_PASSES + 14


def query_bytes(plain: Fit) -> int:
    """Return the least that a pass must hold for each query."""
    targets, levels = plain.layout.targets, len(plain.options.quantiles)
    return 8 * (room(plain) * (1 + targets) or 3 * (_BINS + 1) * targets * levels)


@dataclass(frozen=True)
class Kept:
    """Each query's rows, in a stretch of equal room."""

    counts: np.ndarray  # (queries,), with those that found no room
    weights: np.ndarray  # (queries x room,)
    values: np.ndarray  # (targets, queries x room)

    @property
    def spans(self) -> np.ndarray:
        each, size = np.arange(len(self.counts)), len(self.weights) // len(self.counts)
        stops = each * size + np.minimum(self.counts, size)
        return np.column_stack([each, each * size, stops, self.counts <= size])

    def add(self, spans: np.ndarray, weights: np.ndarray, values: np.ndarray) -> None:
        _keep(spans, weights, values, self.counts, self.weights, self.values)

    def merged(self, other: "Kept") -> "Kept":
        both = Kept(self.counts.copy(), self.weights.copy(), self.values.copy())
        both.add(other.spans, other.weights, other.values)
        return replace(both, counts=self.counts + other.counts)


@compiled
def _keep(
    spans: IndexMatrix,
    weights: FloatsIn,
    values: MatrixIn,
    counts: Indices,
    kept_weights: Floats,
    kept_values: Matrix,
) -> None:
    size = len(kept_weights) // len(counts)
    for span in range(len(spans)):
        query, start, stop = spans[span, 0], spans[span, 1], spans[span, 2]
        for index in range(min(stop - start, size - counts[query])):
            to = query * size + counts[query] + index
            kept_weights[to] = weights[start + index]
            for target in range(len(values)):
                kept_values[target, to] = values[target, start + index]
        counts[query] += stop - start


@dataclass(frozen=True)
class Histograms:
    totals: np.ndarray  # (queries, 2): how many rows weigh anything, and their weight
    bins: np.ndarray  # (3, queries, ranges, 1 + bins): the mass below a range, then its bins

    def merged(self, other: "Histograms") -> "Histograms":
        ways = zip((np.add, np.minimum, np.maximum), self.bins, other.bins, strict=True)
        return Histograms(self.totals + other.totals, np.stack([way(*both) for way, *both in ways]))


@borrowing
def _rank(value: float) -> np.uint64:
    """Return an integer that sorts as the float does, when differences wrap around."""
    bits = np.float64(value + 0.0).view(np.int64)
    return np.uint64(bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF))


@compiled
def _count(
    spans: IndexMatrix,
    weights: FloatsIn,
    values: MatrixIn,
    lows: MatrixIn,
    highs: MatrixIn,
    passes: int,
    totals: Matrix,
    bins: Bins,
) -> None:
    """Add pairs to histograms. A first range is a guess, so its end bins take what lies beyond."""
    size, each = bins.shape[3] - 1.0, lows.shape[1] // len(values)
    for span in range(len(spans)):
        query, own = spans[span, 0], range(np.uint64(spans[span, 1]), np.uint64(spans[span, 2]))
        for pair in own:
            totals[query, 0] += 1
            totals[query, 1] += weights[pair]
        for which in range(lows.shape[1]):
            low, high, below = lows[query, which], highs[query, which], 0.0
            even, sample = passes < _EVEN_PASSES, values[which // each]
            scale = size / (high - low if even else float(_rank(high) - _rank(low)))
            for pair in own:
                value = sample[pair]
                below += weights[pair] * (value < low)
                if ((value >= low) & (value <= high)) | (passes == 0):
                    x = (value - low if even else float(_rank(value) - _rank(low))) * scale
                    place = 1 + int(min(x, size - 1) if x > 0 else 0.0)
                    bins[_MASS, query, which, place] += weights[pair]
                    least, most = (_LEAST, query, which, place), (_GREATEST, query, which, place)
                    bins[least], bins[most] = min(bins[least], value), max(bins[most], value)
            bins[_MASS, query, which, 0] += below * (passes > 0)


@compiled
def _narrow(totals: MatrixIn, bins: BinsIn, levels: FloatsIn, lows: Matrix, highs: Matrix) -> None:
    """Narrow each range, of (queries, targets x levels), to the bin in which its level falls.

    Passes may skip other rows, so a level can fall just outside. The range's end then serves.
    """
    sharing = lows.shape[1] // bins.shape[2]  # in the first pass, all of a target's levels
    for query in range(len(lows)):
        rows, total = totals[query, 0], totals[query, 1]
        for at in range(lows.shape[1]):
            which, low, high = at // sharing, lows[query, at], highs[query, at]
            need = (levels[at % len(levels)] - SLACK) * total - bins[_MASS, query, which, 0]
            if low == high or (low < high and need <= 0):
                highs[query, at] = low
                continue
            low = high
            for place in range(1, bins.shape[3]):
                mass = bins[_MASS, query, which, place]
                if mass > 0 and need <= mass:
                    low, high = (
                        bins[_LEAST, query, which, place],
                        bins[_GREATEST, query, which, place],
                    )
                    if rows > FEW_ROWS and mass <= _COARSE * total:
                        low = high = high if need > mass / 2 else low
                    break
                need -= mass
            lows[query, at], highs[query, at] = low, high


@dataclass(frozen=True)
class Search:
    """Some queries' search, between two passes over the rows."""

    plain: Fit
    asked: Queries  # those that are `live` are still searching
    lows: np.ndarray  # (queries, targets x levels): the least that each answer can be
    highs: np.ndarray
    guesses: np.ndarray  # (2, queries, targets): ranges that should hold most of the values
    room: int  # for the rows that the next pass keeps, if it does
    memory: int  # bytes for a pass's state
    positions: np.ndarray  # of the queries, among those that the search was given
    passes: int = 0  # that have filled bins

    @classmethod
    def begun(cls, plain: Fit, asked: Queries, positions: np.ndarray, memory: int) -> "Search":
        asked = asked.taken(positions)
        targets, rows = plain.layout.targets, asked.rows
        group = np.zeros(len(rows), np.intp)
        if plain.layout.grouped:
            group[asked.live] = rows[asked.live, plain.layout.group]
        _, deviation, low, high = plain.group_table[:, :, group].transpose(0, 2, 1)
        guesses = (-4 * deviation, 4 * deviation) if plain.signature.has_slopes else (low, high)
        unknown = np.full((len(rows), targets * len(plain.options.quantiles)), np.nan)
        return cls(
            plain, asked, unknown, unknown, np.array(guesses), room(plain), memory, positions
        )

    @property
    def done(self) -> bool:
        return not len(self.asked.live)

    @property
    def found(self) -> tuple[np.ndarray, np.ndarray]:
        return self.positions, self.lows

    def accumulator(self) -> "_Pass":
        return _Pass(self)

    def after(self, state: Kept | Histograms) -> "Search":
        """Return the search as it stands once a pass has met all the rows."""
        live, levels = self.asked.live, np.array(self.plain.options.quantiles)
        lows, highs = self.lows.copy(), self.highs.copy()
        low, high = lows[live], highs[live]
        if isinstance(state, Kept):
            select(state.spans, state.weights, state.values, levels, low)
            high, searching = low, state.counts > self.room
        else:
            _narrow(state.totals, state.bins, levels, low, high)
            searching = (low < high).any(axis=1)
        lows[live], highs[live] = low, high
        asked, passes = replace(self.asked, live=live[searching]), self.passes + (not self.room)
        return replace(self, asked=asked, lows=lows, highs=highs, room=0, passes=passes)


class _Pass:
    """Takes batches of rows into a state that has a place for each live query."""

    state: Kept | Histograms

    def __init__(self, search: Search) -> None:
        self._search, live, plain = search, search.asked.live, search.plain
        self._asked, count = search.asked.taken(live), len(live)
        if size := count * search.room:
            values = np.zeros((plain.layout.targets, size))
            self.state = Kept(np.zeros(count, np.int64), np.zeros(size), values)
            return
        ends = (search.lows, search.highs) if search.passes else search.guesses
        self._ranges = ends[0][live], ends[1][live]
        ranges, levels = self._ranges[0].shape[1], len(plain.options.quantiles)
        each = min(search.memory // (24 * count * search.lows.shape[1]), _MOST_BINS // levels)
        bins = np.zeros((3, count, ranges, 1 + max(each, _BINS) * search.lows.shape[1] // ranges))
        bins[_LEAST], bins[_GREATEST] = np.inf, -np.inf
        self.state = Histograms(np.zeros((count, 2)), bins)

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self.walk(grown(self._search.plain, rows))

    def walk(self, tree: Tree) -> None:
        plain, state = self._search.plain, self.state
        budget = SKIPPED * len(tree.rows) / plain.rows
        for run in residuals_of(plain, self._asked, tree, budget):
            found = run.spans, run.weights, run.values
            if isinstance(state, Kept):
                state.add(*found)
            else:
                _count(*found, *self._ranges, self._search.passes, state.totals, state.bins)
