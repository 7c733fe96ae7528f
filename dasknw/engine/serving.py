"""Answers call after call for one model, from the summaries and indexes of the calls before.

A first call is planned as if it were the last. From then on, calls with few queries share one plan,
which is worth an index or a summary that none of them would build for itself.
"""

import itertools
import os
import threading
from collections.abc import Container, Hashable
from dataclasses import dataclass, fields, replace
from functools import cache

from dasknw.engine.plan import (
    LEAST_SLAB,
    SHARED_SECONDS,
    Plan,
    fits_for,
    plan_for,
    routes_for,
    scheduled,
)
from dasknw.engine.run import Run
from dasknw.engine.scoring import results_of
from dasknw.executors.base import Executor
from dasknw.executors.threads import Threads
from dasknw.model.fit import Fit
from dasknw.model.results import Result
from dasknw.options import Regression
from dasknw.routes.base import IndexRoute, Route, SummaryRoute
from dasknw.sources.base import Source
from dasknw.sources.memory import MemorySource

LEAST_ROWS = 100_000  # fewer are read in about the time that a call takes anyway
FEW_QUERIES = 2048
_ROWS_PER_QUERY = 20  # the shared plan is priced for a query for so many rows
_MOST_KEPT = 3
_MOST_QUESTIONS = 16
_INLINE = Executor()
_OF_ONE_CALL = "fit", "cost", "reason", "slabs", "met"  # a route's fields that change nothing built


@dataclass(frozen=True)
class _Built:
    """The summaries and indexes of one plan."""

    identity: list[tuple]
    values: dict
    size: float  # in bytes


@dataclass
class _Question:
    """What calls share if they want the same statistics."""

    fits: list[Fit]
    _routes: list[Route] | None = None

    def lasting(self, run: Run, queries: Source) -> list[Route]:
        """Return the routes for few queries, or none if they would keep nothing."""
        if self._routes is None:
            count, like = run.model.rows // _ROWS_PER_QUERY, MemorySource(run.model.training.sample)
            routes = routes_for(run, self.fits, count, like, lasting=True)
            self._routes = routes if _keeps(scheduled(run, queries, routes, [len(routes)])) else []
        return self._routes


class Server:
    """Threads may share it. It keeps what is built only for rows and executors in this process."""

    def __init__(self) -> None:
        self._questions: dict[Hashable, _Question] = {}
        self._built: list[_Built] = []  # the latest first
        self._building = threading.Lock()
        self._calls = itertools.count()

    def predict(
        self, run: Run, options: Regression, queries: Source, only: Container[str]
    ) -> Result:
        """The options of calls may differ only in `prefix`, and in which statistics they want."""
        asked = self._asked(run, options, queries)
        local = isinstance(run.source, MemorySource) and run.executor.shared_memory
        if not local or run.model.rows < LEAST_ROWS:
            return results_of(plan_for(run, [asked.fits], queries), only)[0]
        shares = next(self._calls) and queries.rows <= FEW_QUERIES
        if not (shares and (routes := asked.lasting(run, queries))):
            return self._keeping(plan_for(run, [asked.fits], queries), only)
        # Scattered queries share less work than those that the routes were priced for.
        share = (queries.rows * _ROWS_PER_QUERY / run.model.rows) ** (2 / 3)
        routes = [replace(route, cost=route.cost * share) for route in routes]
        if (built := self._found(routes)) is None:
            return self._keeping(scheduled(run, queries, routes, [len(routes)]), only)
        seconds = sum(route.cost for route in routes) / 1e9
        quick = seconds < SHARED_SECONDS or queries.rows <= LEAST_SLAB  # threads would not help
        run = Run(run.model, run.source, _INLINE if quick else _threads(os.getpid()))
        plan = scheduled(run, queries, routes, [len(routes)])
        return results_of(replace(plan, kept=built), only)[0]

    def _asked(self, run: Run, options: Regression, queries: Source) -> _Question:
        run.model.variables.check_queries(queries.schema)
        # Queries may or may not follow the rows in time, and each call probes a user's functions.
        timed = options.past_only or options.half_life
        anew = timed or callable(options.kernel) or callable(options.metric)
        fits = fits_for(run, [options], queries)[0] if anew else []
        key = options.interval, options.gradient, options.quantiles, *(fit.layout for fit in fits)
        if (found := self._questions.get(key)) is None:
            found = _Question(fits or fits_for(run, [options], queries)[0])
            self._questions = dict([*self._questions.items(), (key, found)][-_MOST_QUESTIONS:])
        found.fits = fits or found.fits
        return found

    def _keeping(self, plan: Plan, only: Container[str]) -> Result:
        if not _keeps(plan):
            return results_of(plan, only)[0]
        if (values := self._found(plan.routes)) is None:
            with self._building:
                if (values := self._found(plan.routes)) is None:
                    return self._build(plan, only)
        return results_of(replace(plan, kept=values), only)[0]

    def _found(self, routes: list[Route]) -> dict | None:
        identity = list(map(_identity, routes))
        return next((built.values for built in self._built if built.identity == identity), None)

    def _build(self, plan: Plan, only: Container[str]) -> Result:
        executor, refs, size = plan.run.executor, dict[Hashable, object](), _size(plan)
        older = self._built[: _MOST_KEPT - 1]
        while older and size + sum(built.size for built in older) > executor.shared_memory:
            older.pop()
        self._built = older
        [result] = results_of(replace(plan, kept=refs), only)
        values = dict(zip(refs, executor.gather(list(refs.values())), strict=True))
        self._built = [_Built(list(map(_identity, plan.routes)), values, size), *older]
        return result


@cache
def _threads(process: int) -> Threads:
    """New threads take milliseconds to spread over the cores. A forked process needs its own."""
    return Threads()


def _size(plan: Plan) -> float:
    added = (r.prepared_bytes for r in plan.routes if isinstance(r, SummaryRoute))
    return plan.summary_bytes + sum(added) + plan.index_bytes


def _keeps(plan: Plan) -> bool:
    lasting = all(isinstance(route, SummaryRoute | IndexRoute) for route in plan.routes)
    return lasting and plan.summaries_fit and _size(plan) <= plan.run.executor.shared_memory


def _identity(route: Route) -> tuple:
    """Equal for routes that build the same summary or index."""
    own = (getattr(route, each.name) for each in fields(route) if each.name not in _OF_ONE_CALL)
    return type(route), route.fit.identity, *own
