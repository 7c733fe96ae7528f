"""Lets a route that knows no categories serve a fit that has some, one label at a time.

Rows that agree in every discrete feature have one factor for each query. So they are summed
without it, and their sums are then scaled. Rows with rare labels are weighed pair by pair.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import Sums
from dasknw.routes.base import Accumulator, PairRoute, Route, Workload
from dasknw.routes.distinct import distinct
from dasknw.routes.pairwise import costs
from dasknw.routes.pairwise.accumulators import exact_accumulator

_COMMON = 0.05  # a label with this share of the rows is never rare


def unlabelled(fit: Fit) -> Fit:
    """Return the fit without its categories and ordinals."""
    if not (count := len(fit.encoder.discrete)):
        return fit
    layout = replace(fit.layout, categories=0, ordinals=int(fit.layout.decays))
    return replace(
        fit,
        signature=replace(fit.signature, layout=layout),
        encoder=replace(fit.encoder, layout=layout, discrete=[]),
        log_factors=fit.log_factors[count:],
    )


@dataclass(frozen=True, eq=False)
class ByLabel(PairRoute):
    grows_trees = True
    each: PairRoute = field(kw_only=True)  # for the rows of one label
    rare: float = field(kw_only=True)  # a label is rare below this share of the rows

    @classmethod
    def of(cls, route: type[Route], work: Workload) -> "ByLabel":
        fit, sample = work.fit, work.fit.encoder.rows([work.sample])
        shares = np.bincount(_labelled(fit, sample)[0], minlength=1) / max(len(sample), 1)
        rows, batch = (math.ceil(n * shares.max()) or 1 for n in (work.rows, work.batch))
        # With no room for an index, a route streams its rows.
        plain = replace(work, fit=unlabelled(fit), rows=rows, batch=batch, index_memory=0, stride=0)
        each, pairwise = route.priced(plain, ()), costs.pairs(work) * costs.pair(fit)
        assert isinstance(each, PairRoute)
        rare = min(each.cost / pairwise, _COMMON)
        cost = (
            4 * costs.handling(work) + np.where(shares < rare, shares * pairwise, each.cost).sum()
        )
        return cls(fit, cost, each=each, rare=rare)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.each.name

    @property
    def needs_certifying(self) -> bool:
        return self.each.needs_certifying or self.fit.needs_certifying

    def roughened(self, error_budget: float) -> "ByLabel":
        rough = replace(self, fit=self.fit.roughened(error_budget))
        rough = replace(rough, each=self.each.roughened(error_budget))
        return self if rough.needs_certifying else rough

    def arranged(self, queries: Queries) -> Queries:
        return replace(queries, live=self.each.arranged(_bare(self.fit, queries)).live)

    def accumulator(self, queries: Queries) -> Accumulator:
        return _Batches(self, queries, Sums.empty(self.fit.signature, len(queries.rows)))


@dataclass
class _Batches:
    route: ByLabel
    queries: Queries
    state: Sums

    def add(self, rows: np.ndarray) -> None:
        fit, live = self.route.fit, self.queries.live
        (numbers, labels), bare = _labelled(fit, rows), _bare(fit, self.queries)
        common = np.bincount(numbers) >= self.route.rare * len(rows)
        for number in np.flatnonzero(common):
            logs = _log_factors(fit, self.queries.rows, labels[number])
            weighs = np.isfinite(logs)
            own = self.route.each.accumulator(replace(bare, live=live[weighs[live]]))
            own.add(np.delete(rows.compress(numbers == number, axis=0), _columns(fit), axis=1))
            self.state = self.state.merged(own.state.scaled(np.where(weighs, logs, 0)))
        if not common.all():
            pairs = exact_accumulator(fit, self.queries)
            pairs.add(rows.compress(~common[numbers], axis=0))
            self.state = self.state.merged(pairs.state)


def _columns(fit: Fit) -> slice:
    return slice(fit.layout.coordinates, fit.layout.coordinates + len(fit.encoder.discrete))


def _labelled(fit: Fit, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of each row's combination of labels, and those combinations."""
    return distinct(rows[:, _columns(fit)].T)


def _bare(fit: Fit, queries: Queries) -> Queries:
    return replace(queries, rows=np.delete(queries.rows, _columns(fit), axis=1))


def _log_factors(fit: Fit, queries: np.ndarray, labels: np.ndarray) -> np.ndarray:
    gaps, categories = abs(queries[:, _columns(fit)] - labels), fit.layout.categories
    gaps[:, :categories] = gaps[:, :categories] > 0
    return (np.where(gaps > 0, fit.log_factors[: len(labels)], 0) * gaps).sum(axis=1)
