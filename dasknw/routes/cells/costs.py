"""What a cell summary costs, in nanoseconds on one core. `benchmarks/planner.py` checks it."""

import math
from dataclasses import replace

import numpy as np

from dasknw.routes.base import CALL_QUERIES, Workload
from dasknw.routes.cells import evaluation, streams
from dasknw.routes.cells.grid import LEAST_ROWS, Grid
from dasknw.routes.cells.locals import polynomial_bytes
from dasknw.routes.cells.moments import tile_rows
from dasknw.routes.pairwise import costs as pairwise
from dasknw.simd.lanes import LANES, WIDTH

_MULTIPLY_ADD = 0.22 / WIDTH  # in a well-blocked product
_TASK_ROWS = 32e6  # about as many as one task summarises
_LONELY = 3.0  # bandwidths
_BALL_RADIUS = (0.5, 0.564, 0.62, 0.671)  # of the ball that is as large as a unit cell


class SummaryCosts:
    """The size of a summary on one grid, and the cost of making and of using it."""

    def __init__(self, work: Workload, grid: Grid) -> None:
        fit, density, rows, axes = work.fit, work.density, work.rows, len(grid.widths)
        self._work, self._grid, problem = work, grid, evaluation.problem_of(fit, grid)
        at, sides = problem.latitude, [problem.width(axis) for axis in range(axes)]
        if grid.limit:
            sides[at + 1] = 0.9 * sides[at]
        in_group, side = rows * density.group_share, math.prod(sides) ** (1 / axes)
        filled = 1 + in_group / density.labels * density.share(side * _BALL_RADIUS[axes - 1])
        dense = filled >= grid.least
        self.count, loose = rows * float((dense / filled).mean()), rows * float(1 - dense.mean())
        self._filled = np.sort(filled * dense)[::-1]
        self.compresses = loose < rows / 2
        self._targets = work.queries * float((1 / (1 + filled * work.queries / rows)).mean())
        channels = len(fit.layout.channels)
        each = grid.size * channels + tile_rows(grid.size) * (axes + channels)
        self.bytes = 8.0 * (1.3 * self.count * each + 3 * loose * fit.layout.width)

        reach = pairwise.reach(work) + pairwise.blur(work, 64)
        near = in_group * float((~dense * density.share(reach)).mean())
        self._loose = work.queries * (near * 1.5 * pairwise.pair(fit) + 400 * (1 - dense.mean()))
        self._loose += loose * 250
        if grid.least < LEAST_ROWS:  # queries that are far from every row are then recomputed
            lonely = np.exp(-in_group / density.labels * density.share(_LONELY))
            near = in_group * float((lonely * density.share(reach)).mean())
            self._loose += 20 * rows + work.queries * (
                near * 3 * pairwise.pair(fit) + 800 * lonely.mean()
            )
        rank, self.tables = 1, 1e6
        if grid.limit:  # each product in a place's series gains about this factor
            gain = min(3 * math.tan(math.radians(grid.limit)) / problem.axes[at].radius, 0.25)
            rank = math.ceil(math.log(grid.error) / math.log(gain))
            bands = min(self._targets ** (1 / axes) * grid.charts, 360 / grid.widths[at])
            self.tables += (bands * 4e4 + min(bands, 12) * 4e5) * rank * len(problem.kinds)
        # Each label is translated to every label that a query has, and then along each axis.
        labels = min(density.labels - 1, self._targets)
        self.translating, self.layer_bytes = self.count * labels * grid.size * channels * 0.5, 0.0
        radius, size = math.sqrt(-2 * math.log(grid.error)), grid.order**axes
        for axis, links in enumerate(streams.links_along(fit.signature, problem, rank)):
            plane = self.count ** ((axes - 1 - axis) / axes)
            offsets = min(2 * radius / sides[axis] + 2, grid.turns[axis] or self.count)
            steps = min(1.3 * self.count, self._targets * plane) * offsets
            if 0 < axis < axes - 1:  # between the first axis and the last, a thin sheet fills in
                steps *= offsets ** min(max(2 * (axes - density.dimension - 0.4), 0), 1)
            product = 0.8 * (size if axis else grid.size) * grid.order * _MULTIPLY_ADD
            self.translating += steps * (60 + len(links) * (15 + product))
            self.layer_bytes += 8 * 1.3 * plane * size * len({child for _, child, _ in links})

    def making(self, regions: int) -> float:
        layout, grid = self._work.fit.layout, self._grid
        handling = regions * (2 * layout.width + 30 * (grid.charts - 1)) + 3 * len(grid.widths)
        moments = 1.2 * grid.size * len(layout.channels) * _MULTIPLY_ADD
        summaries = max(self._work.rows / _TASK_ROWS - 0.5, 0.5)  # that are filled and merged
        return self._work.rows * (handling + moments) + self.bytes * summaries

    def using(self, regions: int) -> float:
        work, lanes = self._work, self._work.queries + LANES / 2 * self._targets
        evaluating = lanes * len(work.fit.signature.terms) * (2 + self._grid.size * _MULTIPLY_ADD)
        handling = self.tables + regions * self._grid.charts * work.queries * 50
        return handling + self.translating + min(regions, 3) * evaluating + self._loose

    def beyond_locals(self, room: float) -> float:
        """Return the cost of translating, call after call, to cells whose polynomials lack room."""
        work, grid, filled = self._work, self._grid, self._filled
        cells = np.cumsum(work.rows / len(filled) / filled[filled > 0])
        kept = int(np.count_nonzero(cells * polynomial_bytes(work.fit, grid) <= room)) / len(filled)
        if grid.charts > 1:  # none is kept where both charts are needed
            points = work.fit.encoder.unembedded().rows([work.sample])[:, grid.directions]
            problem = evaluation.problem_of(work.fit, grid)
            polar = evaluation.polar_cells(problem, np.floor(points / grid.widths))
            kept *= 1 - polar.sum() / max(len(polar), 1)
        if not (missed := int(CALL_QUERIES * (1 - kept))):
            return 0.0
        call = SummaryCosts(replace(work, queries=missed), grid)
        return (call.tables + call.translating) * work.queries / CALL_QUERIES


def past_the_edge(work: Workload) -> float:
    """Return the cost of recomputing the queries that only a finer grid would certify.

    Their mass falls faster with their distance from the rows than the series' error does.
    """
    distances = work.density.outside(work.some_queries)
    share = int(np.count_nonzero((distances > 1) & (distances < 4.5))) / max(len(distances), 1)
    share = max(share - 0.02, 0)  # some rows lie out there too
    near = work.rows * work.density.group_share * work.density.share(pairwise.reach(work)).mean()
    return float(share * work.queries * near / 8 * pairwise.pair(work.fit))
