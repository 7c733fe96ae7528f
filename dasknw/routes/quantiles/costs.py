"""What quantiles add to a route's cost, in nanoseconds, and whether their rows fit in memory."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dasknw.model import kernels
from dasknw.routes.base import IndexRoute, Route, Visits, Workload
from dasknw.routes.pairwise import costs
from dasknw.routes.pairwise.pairs import FEW_ROWS, plain_fit
from dasknw.routes.quantiles import search

_SMALL_PAIRS = 1e7  # too few to be worth measuring the rows' density for
_PASSES = 4  # that a search by histograms takes, as a rule


def with_quantiles(route: Route, work: Workload, earlier: Sequence[Route]) -> Route:
    """Return the route with the visits that its fit's quantiles need, if it has any."""
    if not work.fit.options.quantiles:
        return route
    routes = *earlier, route
    held = sum(each.visits.index_bytes for each in routes)
    held += sum(each.index_bytes for each in routes if isinstance(each, IndexRoute))
    plain = plain_fit(work.fit)
    size = work.rows * 8 * (3 * plain.layout.width + 3)
    indexed = size + held <= work.index_memory
    cost = _estimate(replace(work, fit=plain), indexed)
    return replace(route, cost=route.cost + cost, visits=Visits(size * indexed, cost))


def _estimate(work: Workload, indexed: bool) -> float:
    fit, pairs = work.fit, float(work.rows * work.queries)
    listing, ranking = costs.pair(fit) + 0.8, (2.0 + fit.signature.degree) * fit.layout.targets
    if pairs < _SMALL_PAIRS:
        return pairs * (listing + ranking)
    weighed = listed = pairs = costs.pairs(work)
    if fit.signature.boundable:
        reach, blur = _reach(work), costs.blur(work, 32, indexed)
        weighed = pairs * float(work.density.share(reach + blur).mean())
        listed = (
            pairs * float(work.density.share(reach).mean()) if fit.signature.compact else weighed
        )
    visiting = costs.walking(work, indexed) + weighed * listing + listed * ranking
    visiting += 30 * work.queries * len(fit.options.quantiles) * fit.layout.targets
    growing = costs.trees(work) + work.rows * 3.0 * fit.layout.width
    if indexed:
        return growing + visiting
    slabs = search.slabs(fit, work.queries, work.memory)
    return (1 if search.room(fit) else _PASSES) * (slabs * growing + visiting)


def _reach(work: Workload) -> np.ndarray:
    """Return how many bandwidths away rows are still listed."""
    fit, density = work.fit, work.density
    rows = work.rows * density.group_share
    radius = density.radius(fit.neighbors / rows) if fit.neighbors else np.array(1.0)
    if fit.signature.compact:
        return radius
    near, far = (min(kernels.reach(fit.signature.kernel, share), 1e50) for share in (1e-4, 1e-17))
    return np.clip(density.radius(FEW_ROWS / rows), near * radius, far * radius)
