"""Narrows copied chunks to the leaves that bear on the queries that are being recomputed."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dasknw.cache.leaves import Leaves, points
from dasknw.engine.copies import CopiedChunk
from dasknw.model.columns import Columns
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import MASS, SHIFT
from dasknw.routes.cells.evaluation import squared_reach
from dasknw.routes.pairwise.accumulators import exact_accumulator
from dasknw.simd.compiler import Floats, FloatsIn, Indices, MatrixIn, compiled
from dasknw.sources.base import Chunk

_MOST_QUERIES = 1 << 14  # for more, choosing leaves costs as much as reading them all


def narrowed(
    chunks: Sequence[Chunk], fits: Mapping[int, Fit], queries: Sequence[Queries]
) -> Sequence[Chunk]:
    """Return chunks that may leave out rows too far away to change these queries' strict sums."""
    if not all(
        fit.signature.gaussian and fit.error_budget and len(queries[at].rows) <= _MOST_QUERIES
        for at, fit in fits.items()
    ):
        return chunks
    reaches = [_Reach(fit, queries[at]) for at, fit in fits.items()]
    return [_Narrowed(c, reaches) if isinstance(c, CopiedChunk) else c for c in chunks]


class _Reach:
    """How far from each query a row can matter, judged by the most mass that it is known to have.

    It learns a mass from the query's nearest leaf, whenever a chunk has one clearly nearer.
    """

    def __init__(self, fit: Fit, queries: Queries) -> None:
        self._fit, self._queries, self._points = fit, queries, points(fit, queries.rows)
        self._inverse = np.r_[0, 1 / fit.widths[: fit.layout.axes]]
        self._squared = np.full(len(queries.rows), queries.reach**2)  # in bandwidths
        self._probed = np.full(len(queries.rows), math.inf)  # the nearest leaf that had mass

    def leaves(self, leaves: Leaves, read: Callable[[np.ndarray], list[Columns]]) -> np.ndarray:
        place = self._points, leaves.boxes, self._inverse
        nearest, distance, needed = _scan(*place, self._squared)
        asked = np.flatnonzero(distance < self._probed - 1)
        if len(asked) and (rows := read(np.bincount(nearest[asked], minlength=len(needed)) > 0)):
            probe = exact_accumulator(self._fit, self._queries.taken(asked))
            probe.add(self._fit.encoder.rows(rows))
            weighed = probe.state.values[:, MASS] > 0
            asked, sums = asked[weighed], probe.state.values[weighed]
            unit = math.log2(self._fit.encoder.encoding.weight_unit)
            log_mass = (sums[:, SHIFT] + unit + np.log2(sums[:, MASS])) * math.log(2)
            found = squared_reach(self._fit, log_mass) * (1 + 1e-12)
            self._squared[asked] = np.fmin(self._squared[asked], found)
            self._probed[asked] = distance[asked]
            needed = _scan(*place, self._squared)[2]
        return needed > 0


@dataclass
class _Narrowed(Chunk):
    chunk: CopiedChunk
    reaches: list[_Reach]

    def __post_init__(self) -> None:
        self.rows, self.origin = self.chunk.rows, self.chunk.origin

    def read(self, columns: Sequence[str], rows: int) -> Iterator[Columns]:
        def choose(leaves: Leaves, read: Callable[[np.ndarray], list[Columns]]) -> np.ndarray:
            return np.logical_or.reduce([reach.leaves(leaves, read) for reach in self.reaches])

        return self.chunk.read(columns, rows, choose)


@compiled
def _scan(
    points: MatrixIn, boxes: MatrixIn, inverse: FloatsIn, squared: FloatsIn
) -> tuple[Indices, Floats, Indices]:
    """Return each point's nearest box of its group and that distance, and flag boxes in reach."""
    nearest, least = np.zeros(len(points), np.int64), np.full(len(points), np.inf)
    needed, size = np.zeros(len(boxes), np.int64), len(inverse)
    for query in range(len(points)):
        for box in range(len(boxes)):
            if boxes[box, 0] <= points[query, 0] <= boxes[box, size]:
                total = 0.0
                for axis in range(1, size):
                    x = points[query, axis]
                    gap = max(boxes[box, axis] - x, x - boxes[box, size + axis], 0.0)
                    total += (gap * inverse[axis]) ** 2
                needed[box] |= total <= squared[query]
                if total < least[query]:
                    nearest[query], least[query] = box, total
    return nearest, np.sqrt(least), needed
