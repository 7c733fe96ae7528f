"""The multipole route: which fits it serves, and whether it holds all the rows or streams them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.metrics import Euclidean, Manhattan
from dasknw.model.sums import Sums
from dasknw.routes.base import Accumulator, IndexRoute, PairRoute, Route, Workload
from dasknw.routes.by_label import ByLabel, unlabelled
from dasknw.routes.multipole import chart, costs, diagonals, remainders, sources
from dasknw.routes.multipole.evaluation import sums_from
from dasknw.routes.pairwise import tree


class Multipole(PairRoute):
    """Grows a tree on each batch, unless one over all the rows fits in memory and costs less."""

    name, grows_trees = "multipole", True

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        fit = unlabelled(fit)
        signature, layout, curved = fit.signature, fit.layout, fit.encoder.geometry.curved
        if not isinstance(signature.kernel, str) or not remainders.shape(signature.kernel):
            return False
        metric = Euclidean if curved else Euclidean | Manhattan
        # Along a curve, the error bound holds only for a kernel with a cusp or a pole.
        smooth = isinstance(signature.metric, metric) and not (curved and signature.gaussian)
        plain = not (layout.masked or signature.adaptive or signature.vast)
        measured = layout.axes == layout.coordinates and 0 < chart.dimension(fit) <= 3
        return smooth and plain and measured and fit.error_budget > 1e-15

    @classmethod
    def priced(cls, work: Workload, earlier: Sequence[Route]) -> Any:
        if work.fit.encoder.discrete:
            return ByLabel.of(cls, work)
        swept = diagonals.serves(work.fit)
        estimate = costs.sweeping if swept else costs.walking
        streamed, size = cls(work.fit, estimate(work, False)), costs.index_bytes(work)
        held = sum(route.index_bytes for route in earlier if isinstance(route, IndexRoute))
        if size + held > work.index_memory or work.cached or (work.lasting and swept):
            return streamed
        indexed = _Indexed(work.fit, estimate(work, True), index_bytes=size)
        # Each slab of queries sweeps over the rows again, or makes the equivalents around it again.
        indexed = replace(indexed, parts=1 + swept, most_slabs=work.threads * (1 if swept else 6))
        return indexed if indexed.cost < streamed.cost else streamed

    @property
    def needs_certifying(self) -> bool:
        return super().needs_certifying or _needs_certifying(self.fit)

    def accumulator(self, queries: Queries) -> Accumulator:
        return _Batches(self.fit, queries)


class _Batches:
    def __init__(self, fit: Fit, queries: Queries) -> None:
        self.fit, self.queries = fit, queries
        self.state = Sums.empty(fit.signature, len(queries.rows))

    def add(self, rows: np.ndarray) -> None:
        if len(rows) and len(self.queries.live):
            parts = range(1 + diagonals.serves(self.fit))
            index = [_gathered(self.fit, rows, part) for part in parts]
            self.state = self.state.merged(_sums(self.fit, index, self.queries))


class _Indexed(IndexRoute):
    name = Multipole.name

    @property
    def needs_certifying(self) -> bool:
        return super().needs_certifying or _needs_certifying(self.fit)

    def index(self, batches: list[np.ndarray], part: int) -> Any:
        return _gathered(self.fit, np.concatenate(batches) if batches[1:] else batches[0], part)

    def arranged(self, queries: Queries) -> Queries:
        live = queries.live
        if diagonals.serves(self.fit):
            return replace(queries, live=live[queries.rows[live, 1].argsort()])
        return replace(queries, live=tree.ordered(self.fit, queries.rows, live, 64)[0])

    def sums(self, index: list[Any], queries: Queries) -> Sums:
        return _sums(self.fit, index, queries)


def _needs_certifying(fit: Fit) -> bool:
    """The walk chooses its grids by the error budget, but a sweep's bands are fixed beforehand."""
    return fit.needs_certifying or diagonals.serves(fit)


def _gathered(fit: Fit, rows: np.ndarray, part: int) -> Any:
    return diagonals.gather(fit, rows, part) if diagonals.serves(fit) else sources.gather(fit, rows)


def _sums(fit: Fit, index: list[Any], queries: Queries) -> Sums:
    if diagonals.serves(fit):
        return diagonals.sums_from(fit, index, queries)
    return sums_from(fit, index[0], queries)
