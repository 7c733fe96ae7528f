"""What quantiles add to a route's cost, in nanoseconds, and whether their rows fit in memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dasknw.model import kernels
from dasknw.model.fit import Fit
from dasknw.routes.base import READ_NANOSECONDS, IndexRoute, Route, Visits, Workload
from dasknw.routes.pairwise import costs
from dasknw.routes.pairwise.pairs import FEW_ROWS, plain_fit
from dasknw.routes.quantiles import expansions, search
from dasknw.routes.quantiles.thinning import LEAST_WINDOW, MOST_DRAWN, Thinning

STATE_SHARE = 8  # a pass's state takes this part of a thread's memory, as copies come and go
_SMALL_PAIRS = 1e7  # too few to be worth measuring the rows' density for


def with_quantiles(route: Route, work: Workload, earlier: Sequence[Route]) -> Route:
    """Return the route with the visits that its fit's quantiles need, if it has any."""
    if not work.fit.options.quantiles:
        return route
    routes = *earlier, route
    held = sum(each.visits.index_bytes for each in routes)
    held += sum(each.index_bytes for each in routes if isinstance(each, IndexRoute))
    size = _tree_bytes(fit := plain_fit(work.fit), work.rows)
    indexed = size + held <= work.index_memory
    visits = replace(_cheapest(work, fit, indexed), index_bytes=size * indexed)
    return replace(route, cost=route.cost + visits.cost, visits=visits)


def search_slabs(fit: Fit, queries: int, memory: int) -> int:
    """Return how many searches must share a block's queries, if a state has so many bytes."""
    return math.ceil(queries / max(memory // search.query_bytes(fit), 1)) or 1


def cell_slabs(fit: Fit, cells: int, queries: int, memory: int) -> int:
    """Likewise for expansions. It allows for twice the cells that were foreseen."""
    return cells and math.ceil(
        min(2 * cells, queries) / max(memory // expansions.cell_bytes(fit), 1)
    )


def _cheapest(work: Workload, fit: Fit, indexed: bool) -> Visits:
    layout, pairs = fit.layout, float(work.rows * work.queries)
    ranking = (expansions.PAIR + fit.signature.has_slopes) * layout.targets
    if pairs < _SMALL_PAIRS:
        return Visits(cost=pairs * (costs.pair(fit) + ranking))
    density, answers = work.density, len(fit.options.quantiles) * layout.targets
    weighed = listed = np.ones(1)  # each probe's share of its group's rows
    if fit.signature.boundable:
        reach = _reach(work)
        weighed, listed = density.share(reach + costs.blur(work, 32, indexed)), density.share(reach)
    visiting = costs.pairs(work) * float(weighed.mean() * costs.pair(fit) + listed.mean() * ranking)
    walking = costs.walking(work, indexed) + work.queries * (300 + 30 * answers)
    growing = (
        costs.trees(replace(work, fit=fit)) + work.rows * (3.0 + READ_NANOSECONDS) * layout.width
    )
    block, memory = work.queries // work.blocks, work.memory // STATE_SHARE
    if indexed:
        ways = [Visits(cost=growing + walking + visiting)]
    else:
        passes = 1 if search.room(fit) else 3 - (8 * block * search.query_bytes(fit) < memory)
        reading = work.blocks * search_slabs(fit, block, memory) * growing
        ways = [Visits(cost=passes * (reading + walking + visiting))]

    rows = work.rows * density.group_share
    if expansions.serves(fit):
        shares = density.share(0.75 * expansions.RADIUS) * density.group_share / density.labels
        cells = math.ceil(np.mean(1 / shares.clip(1 / max(block, 1))))
        reading = 1 if indexed else 2 * work.blocks * cell_slabs(fit, cells, block, memory)
        summing = work.blocks * cells * expansions.cell_cost(fit, rows * float(listed.mean()))
        cost = reading * growing + summing + work.queries * (500 + 60 * answers * layout.axes**2)
        ways.append(Visits(cost=cost, cells=cells))
    if fit.signature.boundable and rows * listed.mean() > LEAST_WINDOW:
        # Most of a window's weight lies within this, and few windows hold fewer rows.
        core = _radius(work) * min(kernels.reach(fit.signature.kernel, 0.1), 1e50)
        window = rows * float(np.quantile(density.share(core), 0.1)) / density.labels
        batches = 1 if indexed else max(work.rows / work.batch, work.threads)
        # A finer sample serves the queries for which the first proves too rough.
        least = 2 * _tree_bytes(fit, work.rows) / max(work.index_memory, 1)  # stride that fits
        offered = (Thinning.of(fit, window / n, batches) for n in (1, 3))
        samplers = tuple(each for each in offered if each and each.stride > least)
        if (
            samplers
            and rows * np.median(listed) / (stride := samplers[0].stride) < 0.7 * MOST_DRAWN
        ):
            cost = (2.5 * len(samplers) + indexed) * growing + walking + 2 * visiting / stride
            ways.append(Visits(cost=cost, samplers=samplers))
    return min(ways, key=lambda way: way.cost)


def _tree_bytes(fit: Fit, rows: int) -> float:
    """Count the rows in batches, stacked and sorted, and their order and nodes."""
    return rows * 8 * (3 * fit.layout.width + 3)


def _radius(work: Workload) -> np.ndarray:
    """Return each probe's window, in bandwidths."""
    share = work.fit.neighbors / (work.rows * work.density.group_share)
    return work.density.radius(share) if share else np.array(1.0)


def _reach(work: Workload) -> np.ndarray:
    """Return how many bandwidths away rows are still listed."""
    fit, density = work.fit, work.density
    rows, radius = work.rows * density.group_share, _radius(work)
    if fit.signature.compact:
        return radius
    near, far = (min(kernels.reach(fit.signature.kernel, share), 1e50) for share in (1e-4, 1e-17))
    return np.clip(density.radius(FEW_ROWS / rows), near * radius, far * radius)
