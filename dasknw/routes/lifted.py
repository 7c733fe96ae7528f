"""Lets a route that knows no regressors serve a fit that has some, as `model.lifting` describes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from dasknw.model.encoder import Encoder, Queries
from dasknw.model.fit import Fit
from dasknw.model.lifting import Lifting, can_lift, lifted
from dasknw.model.sums import Sums
from dasknw.routes.base import Accumulator, IndexRoute, PairRoute, Route, SummaryRoute, Workload

_VALUE = 3.0  # nanoseconds to lift a row's channel, or to lower a query's sum


def serves(route: type[Route], fit: Fit) -> bool:
    """Say whether the route serves the fit, as it is or lifted."""
    return route.serves(fit) or (can_lift(fit) and route.serves(lifted(fit)[0]))


def priced(route: type[Route], work: Workload, earlier: Sequence[Route]) -> Route:
    """As `route.priced`, for a fit that it `serves`."""
    earlier = [each.inner if isinstance(each, _Lifted) else each for each in earlier]
    if not can_lift(work.fit) or route.serves(work.fit):
        return route.priced(work, earlier)
    fit, lifting = lifted(work.fit, work.sample)
    inner = route.priced(replace(work, fit=fit, stride=0), earlier)  # and so it is no log
    kind = next(each for base, each in _KINDS.items() if isinstance(inner, base))
    values = work.rows * fit.layout.width + work.queries * len(fit.signature.terms)
    given: dict[str, Any] = {"fit": work.fit, "inner": inner, "lifting": lifting}
    given["cost"] = inner.cost + _VALUE * values
    sizes = {
        each.name: getattr(inner, each.name) for each in fields(kind) if each.name not in given
    }
    return kind(**given, **sizes)


@dataclass(frozen=True, eq=False)
class _Lifted(Route):
    """Its own `fit` is the plain one, so that nothing before or after the sums sees the lifting."""

    inner: Any = field(kw_only=True)
    lifting: Lifting = field(kw_only=True)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.inner.name

    @property
    def needs_certifying(self) -> bool:
        return True

    def recompute_radius(self, mass: float) -> float:
        """A far row counts for more if its regressors are extreme, as if the mass were less."""
        fit = self.fit
        ranges = [fit.ranges[each.name] for each in fit.encoder.geometry.regressors]
        reach = np.max(np.ptp(np.array(ranges, float), axis=1) / self.lifting.widths, initial=1)
        return replace(self.inner, fit=fit).recompute_radius(mass * reach**-fit.signature.order)

    def arranged(self, queries: Queries) -> Queries:
        return replace(self.inner.arranged(self.lifting.queries(queries)), rows=queries.rows)


@dataclass(frozen=True, eq=False)
class _Pairs(_Lifted, PairRoute):
    @property
    def grows_trees(self) -> bool:  # type: ignore[override]
        return self.inner.grows_trees

    def accumulator(self, queries: Queries) -> Accumulator:
        return _Batches(
            self.lifting, queries, self.inner.accumulator(self.lifting.queries(queries))
        )


@dataclass
class _Batches:
    lifting: Lifting
    queries: Queries
    inner: Accumulator

    def add(self, rows: np.ndarray) -> None:
        self.inner.add(self.lifting.rows(rows))

    @property
    def state(self) -> Sums:
        return self.lifting.lowered(self.inner.state, self.queries)


@dataclass(frozen=True, eq=False)
class _Summary(_Lifted, SummaryRoute):
    @property
    def encoder(self) -> Encoder:
        return self.inner.encoder

    @property
    def summary_key(self) -> Hashable:
        return self.inner.summary_key

    def batch(self, most: int) -> int:
        return self.inner.batch(most)

    def summariser(self, region: int) -> Accumulator:
        return self.inner.summariser(region)

    def prepared(self, summary: Any) -> Any:
        return self.inner.prepared(summary)

    def evaluate(self, summary: Any, queries: Queries, slab: int) -> Sums:
        inner = replace(self.inner, slabs=self.slabs)  # which the plan may have changed
        sums = inner.evaluate(summary, self.lifting.queries(queries), slab)
        return self.lifting.lowered(sums, queries)


@dataclass(frozen=True, eq=False)
class _Index(_Lifted, IndexRoute):
    @property
    def whole_blocks(self) -> bool:  # type: ignore[override]
        return self.inner.whole_blocks

    def index(self, batches: list[np.ndarray], part: int) -> Any:
        return self.inner.index(list(map(self.lifting.rows, batches)), part)

    def windows(self, index: Any, queries: Queries) -> np.ndarray:
        return self.inner.windows(index, self.lifting.queries(queries))

    def sums(self, index: Any, queries: Queries) -> Sums:
        return self.lifting.lowered(self.inner.sums(index, self.lifting.queries(queries)), queries)


_KINDS: dict[type[Route], type[_Lifted]] = {
    PairRoute: _Pairs,
    SummaryRoute: _Summary,
    IndexRoute: _Index,
}
