"""Local expansions that are made once, so that later queries only evaluate a polynomial."""

from dataclasses import replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import MASS, Sums
from dasknw.routes.cells import charts, evaluation, moments
from dasknw.routes.cells.grid import Grid
from dasknw.routes.cells.summary import Summary
from dasknw.routes.pairwise import tree
from dasknw.routes.pairwise.accumulators import TreeWalk, leaf_size
from dasknw.simd.compiler import IndicesIn, Matrix, MatrixIn, compiled
from dasknw.simd.lanes import LANES
from dasknw.simd.routines import at, caller, routine

_evaluate = caller(moments.evaluate)


def polynomial_bytes(fit: Fit, grid: Grid) -> int:
    return 8 * len(fit.signature.terms) * grid.order ** len(grid.widths)


class Locals:
    """The polynomials of a summary's fullest cells, in `room` bytes, and a tree of loose rows."""

    def __init__(self, fit: Fit, summary: Summary, room: float) -> None:
        self.fit, self.summary, grid = fit, summary, summary.grid
        most = int(room / polynomial_bytes(fit, grid))
        keys, self.polynomials, self.bounds = evaluation.local_polynomials(fit, summary, most)
        self.cells = {tuple(key): number for number, key in enumerate(keys.tolist())}
        self.centres = (keys[:, -len(grid.widths) :] + 0.5) * grid.widths
        widths = charts.key_widths(fit.layout, grid, charted=False)
        self.inverse = 1 / np.where(widths, widths, 1)
        loose = evaluation.loose_rows(fit, summary)
        self.loose = tree.grow(fit, loose, leaf_size(fit, False)) if len(loose) else None

    def sums(self, queries: Queries) -> Sums:
        """Queries in other cells are summed from the summary."""
        fit, grid, rows, live = self.fit, self.summary.grid, queries.rows, queries.live
        sums, axes = Sums.empty(fit.signature, len(rows)), len(grid.widths)
        points = charts.of_queries(fit.signature, grid, 0, rows.take(live, axis=0)).T
        with np.errstate(over="ignore"):
            keys = np.floor(points * self.inverse).tolist()
        cells = np.array([self.cells.get(tuple(key), -1) for key in keys], np.int64)
        known = cells >= 0
        if len(cells := cells[known]):
            offsets = (points[known, -axes:] - self.centres[cells]) * (2 * self.inverse[-axes:])
            tables = self.polynomials, self.bounds, routine(moments.evaluate, axes, grid.order)
            _fill(sums.values, live[known], cells, np.ascontiguousarray(offsets), *tables)
            sums = evaluation.aged(fit, self.summary, rows, sums)
            if self.loose:
                TreeWalk(fit, replace(queries, live=live[known]), sums).walk(self.loose, None)
        if len(rest := live[~known]):
            sums.values[rest] = evaluation.sums_from(
                fit, self.summary, queries.taken(rest), 0, 1
            ).values
        return sums


@compiled
def _fill(
    sums: Matrix,
    queries: IndicesIn,
    cells: IndicesIn,
    offsets: MatrixIn,
    polynomials: MatrixIn,
    bounds: MatrixIn,
    evaluate: int,
) -> None:
    """Set these queries' sums and bounds. Their `offsets` from their cells' centres are -1 to 1."""
    terms = sums.shape[1] - MASS - bounds.shape[1]
    point, values = np.empty((offsets.shape[1], LANES)), np.empty((terms, LANES))
    for index, query in enumerate(queries):
        for axis in range(len(point)):
            for lane in range(LANES):
                point[axis, lane] = offsets[index, axis]
        _evaluate(evaluate, at(polynomials, cells[index]), terms, at(point), at(values))
        for term in range(terms):
            sums[query, MASS + term] = values[term, 0]
        for bound in range(bounds.shape[1]):
            sums[query, MASS + terms + bound] = bounds[cells[index], bound]
