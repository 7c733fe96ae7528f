"""Plans the passes of Newton's method. Every query has its own weights, so they are pairwise."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from dasknw.model import kernels
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.newton import iterates, linked, stepping
from dasknw.model.sums import Sums
from dasknw.routes.base import READ_NANOSECONDS, IndexRoute, Route, Visits, Workload
from dasknw.routes.distinct import merge_identical
from dasknw.routes.pairwise import costs, equivalents, tree
from dasknw.routes.pairwise.accumulators import Scan, TreeWalk, leaf_size
from dasknw.routes.pairwise.tree import Tree

TYPICAL_PASSES = 4
_SMALL_PAIRS = 2e6  # so few that estimating would cost more than a wrong choice
_STEP = 60  # nanoseconds for each query and term, to solve and to step


@dataclass(frozen=True)
class Passes:
    """How the rows meet the queries in each pass."""

    fit: Fit = field(compare=False)  # on the link's scale
    prunes: bool
    wholes: bool  # whether boxes have equivalent sources

    def roughened(self, error_budget: float) -> "Passes":
        return replace(self, fit=self.fit.roughened(error_budget / 10))

    def accumulator(self, fit: Fit, queries: Queries) -> Scan | TreeWalk:
        return TreeWalk(fit, queries, wholes=self.wholes) if self.prunes else Scan(fit, queries)

    def index(self, rows: np.ndarray) -> Tree | np.ndarray:
        fit, rows = self.fit, merge_identical(rows, self.fit.layout.keys)
        if not self.prunes:
            return rows
        grown = tree.grow(fit, rows, leaf_size(fit, self.wholes))
        return equivalents.with_equivalents(fit.signature, grown) if self.wholes else grown

    def sums(self, fit: Fit, index: Tree | np.ndarray, queries: Queries) -> Sums:
        summing = self.accumulator(fit, queries)
        if isinstance(summing, TreeWalk) and isinstance(index, Tree):
            summing.walk(index, None)
        else:
            summing.add(np.asarray(index))
        return summing.state


def with_passes(route: Route, work: Workload, earlier: list[Route]) -> Route:
    """Return the route, with the passes that its fit needs and their cost."""
    if not iterates(work.fit.options, work.fit.encoder.geometry):
        return route
    work = replace(work, fit=stepping(fit := linked(work.fit)))
    prunes = fit.signature.boundable and fit.options.route != "direct"
    size = work.rows * 8.0 * (4 * fit.layout.width + 3 + fit.layout.boxed / 4)
    held = sum(each.visits.index_bytes for each in earlier)
    held += sum(each.index_bytes for each in (*earlier, route) if isinstance(each, IndexRoute))
    indexed = size + held <= work.index_memory
    # The last pass of a statistic with more sums costs in proportion.
    more = len(fit.signature.terms) > len(work.fit.signature.terms)
    count = TYPICAL_PASSES + more * costs.pair(fit) / costs.pair(work.fit)
    ways = [False, True] if prunes and equivalents.serves(fit.signature) else [False]
    if prunes and work.rows * work.queries > _SMALL_PAIRS:
        cost, wholes = min((_walks(work, count, indexed, each), each) for each in ways)
    else:
        cost, wholes = count * work.rows * work.queries * costs.pair(work.fit), False
    cost += count * work.queries * _STEP * len(work.fit.signature.terms)
    reads = 1 if indexed else count * work.blocks
    cost += reads * work.rows * (3 + READ_NANOSECONDS) * fit.layout.width
    visits, passes = Visits(size * indexed, cost), Passes(fit, prunes, wholes)
    return replace(route, cost=route.cost + cost, visits=visits, passes=passes)


def _walks(work: Workload, count: float, indexed: bool, wholes: bool) -> float:
    fit, density, reach = work.fit, work.density, costs.reach(work)
    each = equivalents.count(fit.signature) if wholes else 0
    blur = costs.blur(work, max(2 * each, leaf_size(fit, wholes) / 2), indexed)
    share = density.share(reach + blur)
    if wholes:
        rows = (work.rows if indexed else work.batch) * density.group_share
        if fit.signature.compact:
            edge, boxes = share - density.share(np.maximum(reach - blur, 0)), 12.0
        else:  # a box is about one bandwidth wide
            across = 1.5 * kernels.reach(fit.signature.kernel, fit.pruning_budget / 30)
            edge, boxes = 0 * share, math.pow(across, fit.layout.axes)
        share = np.minimum(share, 2 * edge + boxes * each / rows)
    growing = costs.trees(work) + work.rows * 0.3 * each * len(fit.layout.channels)
    weighing = costs.pairs(work) * min(float(share.mean()), 1) * costs.pair(fit)
    walking = costs.walking(work, indexed) + weighing
    # One thread builds an index while the others wait.
    return count * walking + growing * (work.threads if indexed else count * work.blocks)
