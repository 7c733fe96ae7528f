"""Quantiles of wide Gaussian windows at degree 0, in time linear in the rows and the queries.

For a query `d` bandwidths from its cell's centre, a row at `x` weighs K(x) K(d) e^(x·d). With a
Taylor series for the last factor, the moments of the rows in each bin of y give every query in the
cell its whole distribution. One pass samples y to place the bins, and a second sums the moments.

A series of odd degree is never above e^z, so no row gains weight. What a query's distribution
lacks of its known mass is therefore all of its error, and each answer is checked against that.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.routes.distinct import distinct, grouped
from dasknw.routes.pairwise.pairs import FEW_ROWS, grown, pairs_of, rows_of_mass
from dasknw.routes.pairwise.tree import Tree
from dasknw.simd.compiler import FloatsIn, IndicesIn, Matrix, MatrixIn, borrowing, compiled
from dasknw.simd.lanes import LANES, Index, Memory, constant, loop, vector
from dasknw.simd.routines import at, caller, routine

ALLOWED = 1.95e-3  # in level
RADIUS = 0.75  # bandwidths from a cell's centre to its corner. The series then lacks 3e-4
PAIR = 4.0  # nanoseconds to list and rank one row for one query, without an expansion
_DEGREE = LANES - 1
_FARTHEST = 12.0  # bandwidths, past which rows are left out, as their powers would cancel
_SKIPPED = 5e-5  # of the centre's mass
_STRETCHES, _STEPS = 64, 32  # bins divide y at sampled quantiles, and evenly between those
_BINS = _STRETCHES * _STEPS + 2  # the first and last are open
_SAMPLE = 4096  # rows, or up to twice as many
_AT_ONCE = 256  # rows


def serves(fit: Fit) -> bool:
    signature, layout = fit.signature, fit.layout
    # Under these, hardly any two queries would share a cell.
    apart = layout.past_only or layout.decays or layout.folded or signature.has_slopes
    return signature.gaussian and not apart and layout.axes <= 3 and fit.options.tol <= 1e-6


@cache
def _powers(axes: int) -> np.ndarray:
    """Return (terms, axes). The first axis runs across the lanes, even past the series' degree."""
    rest = [each for each in product(range(LANES), repeat=axes - 1) if sum(each) <= _DEGREE]
    return np.array([(first, *others) for others in rest for first in range(LANES)])


def cell_bytes(fit: Fit) -> int:
    return 8 * _BINS * (len(_powers(fit.layout.axes)) + 2) * fit.layout.targets


def cell_cost(fit: Fit, rows: Any) -> Any:
    """Return the nanoseconds that a cell takes, if each of its queries would list so many rows."""
    terms = len(_powers(fit.layout.axes)) * fit.layout.targets
    return 2e5 + 2e3 * terms + rows * (30 + terms / 4)


def by_cell(plain: Fit, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each query's cell, an order that keeps cells together, and the count in each."""
    layout, sides = plain.layout, np.zeros(plain.layout.keys)
    sides[: layout.axes] = plain.widths * (2 * RADIUS / math.sqrt(layout.axes))
    cell, keys = distinct(queries[:, : layout.keys].T, sides)
    return cell, *grouped(cell, len(keys), 0)


@dataclass(frozen=True)
class Cells:
    """Cells that hold enough queries to pay for their moments."""

    plain: Fit
    asked: Queries
    members: list[np.ndarray]  # the positions of each cell's queries

    @classmethod
    def of(cls, plain: Fit, asked: Queries) -> "Cells":
        layout, rows = plain.layout, asked.rows[asked.live]
        listed = np.minimum(rows_of_mass(plain, rows) * 3**layout.axes, plain.spread.rows[0].max())
        if not len(wide := np.flatnonzero(listed > 2 * FEW_ROWS)):
            return cls(plain, asked, [])
        cell, order, counts = by_cell(plain, rows[wide])
        pairs, ends = np.bincount(cell, listed[wide]), np.cumsum(counts)
        gains = PAIR * pairs - cell_cost(plain, pairs / counts)
        positions, chosen = asked.live[wide[order]], np.flatnonzero(gains > 0)
        return cls(plain, asked, [positions[ends[c] - counts[c] : ends[c]] for c in chosen])

    def some(self, start: int, count: int) -> "Cells":
        return replace(self, members=self.members[start : start + count])

    def centres(self) -> Queries:
        """Return a query in the middle of each cell's own, with the least of their masses."""
        axes, centres = self.plain.layout.axes, self.asked.taken(np.zeros(len(self.members), int))
        for centre, members in zip(centres.rows, self.members, strict=True):
            own = self.asked.rows[members]
            centre[:] = own.min(axis=0)
            centre[:axes] = centre[:axes] / 2 + own[:, :axes].max(axis=0) / 2
        return replace(centres, apart=False)


@dataclass(frozen=True)
class Samples:
    """Some of each cell's rows, each as the weight that it stands for and then its targets."""

    each: list[np.ndarray]

    def merged(self, other: "Samples") -> "Samples":
        return Samples(
            [_thinned(np.vstack(both)) for both in zip(self.each, other.each, strict=True)]
        )


def _thinned(sample: np.ndarray) -> np.ndarray:
    if (step := len(sample) // _SAMPLE) < 2:
        return sample
    return sample[::step] * np.r_[step, np.ones(sample.shape[1] - 1)]


@dataclass(frozen=True)
class Moments:
    rows: np.ndarray  # (cells,): how many have been summed
    sums: np.ndarray  # (cells, targets, bins, terms)
    ends: np.ndarray  # (cells, targets, bins, 2): the least y, and the least -y

    def merged(self, other: "Moments") -> "Moments":
        ends = np.minimum(self.ends, other.ends)
        return Moments(self.rows + other.rows, self.sums + other.sums, ends)


@dataclass(frozen=True)
class Expansion:
    """Some cells' work, between two passes over the rows."""

    cells: Cells
    centres: Queries
    edges: np.ndarray | None = None  # (cells, targets, stretches + 1), after the first pass
    found: tuple[np.ndarray, np.ndarray] | None = (
        None  # positions, and answers: NaN unless certified
    )

    @classmethod
    def begun(cls, cells: Cells) -> "Expansion":
        size = cells.plain.layout.targets * len(cells.plain.options.quantiles)
        nothing = np.empty(0, np.int64), np.empty((0, size))
        return cls(cells, cells.centres(), found=None if cells.members else nothing)

    @property
    def plain(self) -> Fit:
        return self.cells.plain

    @property
    def done(self) -> bool:
        return self.found is not None

    def accumulator(self) -> "_Pass":
        return _Pass(self)

    def after(self, state: Samples | Moments) -> "Expansion":
        if isinstance(state, Samples):
            return replace(self, edges=np.array(list(map(_edges, state.each))))
        answers = np.vstack([self._answers(cell, state) for cell in range(len(state.rows))])
        return replace(self, found=(np.concatenate(self.cells.members), answers))

    def _answers(self, cell: int, state: Moments) -> np.ndarray:
        plain, centre = self.plain, self.centres.rows[cell]
        axes, rows = plain.layout.axes, self.cells.asked.rows[self.cells.members[cell]]
        levels, offsets = np.array(plain.options.quantiles), rows[:, :axes] - centre[:axes]
        offsets /= plain.widths
        # Weights were shares of the centre's mass, and become shares of each query's own.
        factors = np.exp2(centre[-1] - rows[:, -1]) * np.exp(-(offsets**2).sum(axis=1) / 2)
        found = np.full((plain.layout.targets, len(rows), len(levels)), np.nan)
        allowed, terms = ALLOWED - 100 * plain.options.tol, _powers(axes).astype(float)
        for sums, ends, out in zip(state.sums[cell], state.ends[cell], found, strict=True):
            if state.rows[cell] > 2 * FEW_ROWS:
                _read(sums, ends, terms, offsets, factors, levels, allowed, out)
        return np.hstack(list(found))


def _edges(sample: np.ndarray) -> np.ndarray:
    """Return each target's sampled quantiles, which lie closer together in the tails."""
    levels = np.sin(np.linspace(0, np.pi / 2, _STRETCHES + 1)) ** 2
    edges = np.zeros((sample.shape[1] - 1, len(levels)))
    for y, out in zip(sample.T[1:], edges, strict=False) if len(sample) else ():
        order = np.argsort(y)
        shares = np.cumsum(sample[order, 0])
        out[:] = y[order[np.searchsorted(shares, levels * shares[-1]).clip(max=len(y) - 1)]]
        # A value that many rows share gets a stretch to itself.
        repeats = 1 + np.flatnonzero(out[1:] == out[:-1])
        out[repeats] = np.nextafter(out[repeats], np.inf)
    return edges


class _Pass:
    """Takes batches of rows into the cells' samples or, once there are bins, their moments."""

    state: Samples | Moments

    def __init__(self, expansion: Expansion) -> None:
        self._expansion, layout = expansion, expansion.plain.layout
        shape = len(expansion.centres.rows), layout.targets, _BINS
        if expansion.edges is None:
            self.state = Samples([np.empty((0, 1 + layout.targets))] * shape[0])
        else:
            sums = np.zeros((*shape, len(_powers(layout.axes))))
            self.state = Moments(np.zeros(shape[0]), sums, np.full((*shape, 2), np.inf))

    def add(self, rows: np.ndarray) -> None:
        if len(rows):
            self.walk(grown(self._expansion.plain, rows))

    def walk(self, tree: Tree) -> None:
        plain, centres, state = self._expansion.plain, self._expansion.centres, self.state
        keys, edges = plain.layout.keys, self._expansion.edges
        add = routine(_add_moments, plain.layout.axes)
        budget = (ALLOWED if edges is None else _SKIPPED) * len(tree.rows) / plain.rows
        for run in pairs_of(plain, centres, tree, budget):
            for cell, start, stop, _ in run.spans.tolist():
                members, weights = run.members[start:stop], run.weights[start:stop]
                if isinstance(state, Samples):
                    step = 1 + len(members) // _SAMPLE
                    sample = tree.rows[members[::step], keys : keys + 1 + plain.layout.targets]
                    sample[:, 0] = weights[::step] * step
                    state.each[cell] = _thinned(np.vstack([state.each[cell], sample]))
                    continue
                assert edges is not None
                state.rows[cell] += len(members)
                known = tree.rows, members, weights, centres.rows[cell], 1 / plain.widths, add
                for target, own in enumerate(edges[cell]):
                    out = state.sums[cell, target], state.ends[cell, target]
                    _sum(*known, keys + 1 + target, own, *out)


def _add_moments(axes: int, records: Memory, count: Index, sums: Memory) -> None:
    """Each record holds a bin, a weight and an offset for each axis."""
    others = _powers(axes)[::LANES, 1:].tolist()
    with loop(0, count) as row:
        record = records + row * (2 + axes)
        own, powers = sums + record.integer(0) * (len(others) * LANES), record.each(1)
        for bit in (1, 2, 4):  # lane i gets the first offset to the power i
            chosen = vector(lane & bit for lane in range(LANES)) > 0
            powers = powers * chosen.select(record.each(2) ** bit, 1)
        for index, each in enumerate(others):
            factors = (record.each(3 + axis) ** power for axis, power in enumerate(each) if power)
            own[index] = powers.fma(math.prod(factors, start=constant(1)), own[index])


_call_add = caller(_add_moments)


@compiled
def _sum(
    rows: MatrixIn,
    members: IndicesIn,
    weights: FloatsIn,
    centre: FloatsIn,
    scales: FloatsIn,
    add: int,
    column: int,
    edges: FloatsIn,
    sums: Matrix,
    ends: Matrix,
) -> None:
    records = np.empty((_AT_ONCE, 2 + len(scales)))
    slots = records.view(np.int64)
    for first in range(0, len(members), _AT_ONCE):
        count = 0
        for pair in range(np.uint64(first), np.uint64(min(first + _AT_ONCE, len(members)))):
            row, farthest = np.uint64(members[pair]), 0.0
            for axis in range(len(scales)):
                records[count, 2 + axis] = offset = (rows[row, axis] - centre[axis]) * scales[axis]
                farthest = max(farthest, abs(offset))
            y, stretch = rows[row, column], np.uint64(0)
            for bit in range(5, -1, -1):  # a binary search with no branch
                half = np.uint64(1 << bit)
                stretch += half * np.uint64(edges[stretch + half] <= y)
            low, high = edges[stretch], edges[stretch + np.uint64(1)]
            step = (y - low) / (high - low) * _STEPS + 1
            slot = stretch * np.uint64(_STEPS) + np.uint64(min(step, _STEPS + 1) if step > 0 else 0)
            ends[slot, 0], ends[slot, 1] = min(ends[slot, 0], y), min(ends[slot, 1], -y)
            slots[count, 0], records[count, 1] = slot, weights[pair]
            count += farthest <= _FARTHEST
        _call_add(add, at(records), count, at(sums))


@borrowing
def _share(below: np.ndarray, place: int, series: np.ndarray) -> float:
    even = odd = 0.0
    for term in range(0, len(series), 2):
        even += below[place, term] * series[term]
        odd += below[place, term + 1] * series[term + 1]
    return even + odd


@compiled
def _read(
    sums: MatrixIn,
    ends: MatrixIn,
    powers: MatrixIn,
    offsets: MatrixIn,
    factors: FloatsIn,
    levels: FloatsIn,
    allowed: float,
    out: Matrix,
) -> None:
    """Bisect each query's distribution, and write the answers that are right to `allowed`."""
    below, places = np.empty((len(sums) + 1, len(powers))), np.empty(len(sums), np.int64)
    series, scaled, filled = np.empty(len(powers)), np.empty((powers.shape[1], LANES)), 0
    for term in range(len(powers)):
        below[0, term] = 0
    for place in range(len(sums)):
        if ends[place, 0] < np.inf:
            for term in range(len(powers)):
                below[filled + 1, term] = below[filled, term] + sums[place, term]
            places[filled], filled = place, filled + 1
    for query in range(len(offsets)):
        for axis in range(len(scaled)):
            value = 1.0
            for power in range(LANES):
                scaled[axis, power], value = value, value * offsets[query, axis] / (power + 1)
        for term in range(len(powers)):
            value, degree = factors[query], 0.0
            for axis in range(len(scaled)):
                value *= scaled[axis, np.uint64(powers[term, axis])]
                degree += powers[term, axis]
            series[term] = value * (degree <= _DEGREE)
        lacking = abs(1 - _share(below, filled, series))
        for index in range(len(levels) * (lacking <= allowed)):
            # The true share below each bin lies between the series' and that plus `lacking`.
            level, low, high = levels[index] - lacking / 2, 0, filled
            while high - low > 1:
                middle = (low + high) // 2
                reached = _share(below, middle, series) >= level
                low, high = (low, middle) if reached else (middle, high)
            under, over = level - _share(below, low, series), _share(below, high, series) - level
            least, greatest = ends[places[low], 0], -ends[places[low], 1]
            if (0 if least == greatest else min(under, over)) + lacking / 2 <= allowed:
                out[query, index] = least if under <= over else greatest
