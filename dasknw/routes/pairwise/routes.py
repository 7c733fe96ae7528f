"""The four routes that weigh pairs: what each serves, what it costs and how it accumulates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import Sums
from dasknw.routes.base import Accumulator, IndexRoute, PairRoute, Route, Workload
from dasknw.routes.distinct import merge_identical
from dasknw.routes.pairwise import costs, equivalents, neighbors, products, sieve, tree
from dasknw.routes.pairwise.accumulators import (
    FEW_QUERIES,
    Scan,
    TreeWalk,
    add_listed,
    leaf_size,
    products_budget,
)
from dasknw.routes.pairwise.tree import Tree
from dasknw.simd.lanes import LANES

_APART = 50  # rows for each neighbour of any query, beyond which their searches share little
_SMALL_SLABS = 8192  # queries in a block, below which its slabs may hold only a few bundles
_SIFTED_SLAB = 512  # queries, which share one reading of all the rows from memory
_EDGE_LEAVES = 8  # that a query opens, however narrow its window


class Direct(PairRoute):
    """Every pair, in vector tiles."""

    name = "direct"

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        return True

    @classmethod
    def estimate(cls, work: Workload) -> float:
        return costs.handling(work) + costs.pairs(work) * costs.pair(work.fit)

    def accumulator(self, queries: Queries) -> Accumulator:
        return Scan(self.fit, queries)


class Products(PairRoute):
    """Every pair, with Gaussian exponents as matrix products."""

    name = "products"

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        signature = fit.signature
        if fit.options.route == cls.name:  # the moments of a band's quadratic are summed directly
            signature = signature.summing([] if fit.options.interval else signature.terms)
        return products.serves(signature) and fit.options.tol > 0

    @classmethod
    def suits_small(cls, work: Workload) -> bool:
        return True

    @classmethod
    def estimate(cls, work: Workload) -> float:
        each = costs.pair(work.fit) - costs.VECTOR * (0.055 * work.fit.layout.axes - 0.05)
        return 2 * costs.handling(work) + costs.pairs(work) * each

    def accumulator(self, queries: Queries) -> Accumulator:
        return Scan(self.fit, queries, multiplies=products.serves(self.fit.signature))


class Pruned(PairRoute):
    """A k-d tree, whose boxes are skipped where no query would miss them.

    It grows a tree on each batch, unless one over all the rows fits in memory and costs less.
    """

    name, grows_trees, wholes = "pruned", True, False

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        return fit.signature.boundable

    @classmethod
    def suits_small(cls, work: Workload) -> bool:
        return work.fit.layout.axes <= 4 and work.queries > FEW_QUERIES

    @classmethod
    def priced(cls, work: Workload, earlier: Sequence[Route]) -> Any:
        streamed, size = cls(work.fit, cls.estimate(work)), cls._index_bytes(work)
        held = sum(route.index_bytes for route in earlier if isinstance(route, IndexRoute))
        # The cache keeps the sums of each file's own tree, unless neighbours set the windows.
        if size + held > work.index_memory or (work.cached and not work.fit.neighbors):
            return streamed
        if (cost := cls.estimate(work, indexed=True)) >= streamed.cost and not work.lasting:
            return streamed
        indexed = _IndexedMoments if cls.wholes else _IndexedPruned
        budget = products_budget(work.fit, work.queries // 16)
        least, density = leaf_size(work.fit, cls.wholes), work.density
        reached = work.rows * density.group_share * density.share(costs.reach(work)).mean()
        # A masked box is never taken whole, so windows that hold many rows need large leaves.
        leaf = int(np.clip(work.fit.layout.masked * reached / 100, least, 8 * least))
        met = max(_APART * work.fit.neighbors, int(reached) + _EDGE_LEAVES * leaf)
        route = indexed(work.fit, cost, index_bytes=size, budget=budget, leaf=leaf, met=met)
        if sieve.serves(work.fit):
            return replace(route, most_slabs=max(2 * work.threads, work.queries / _SIFTED_SLAB))
        return route

    @classmethod
    def _index_bytes(cls, work: Workload) -> float:
        """Count the rows, unsorted, sorted and prepared, their order and codes, and the nodes."""
        layout = work.fit.layout
        copies = (
            2
            + 3 * cls.wholes
            + 2 * products.serves(work.fit.signature)
            + sieve.serves(work.fit) / 2
        )
        return work.rows * 8 * (copies * layout.width + 3 + layout.boxed / 4)

    @classmethod
    def estimate(cls, work: Workload, indexed: bool = False) -> float:
        blur = costs.blur(work, leaf_size(work.fit, False) / 2, indexed)
        return costs.walk(work, work.density.share(costs.reach(work) + blur), indexed)

    @property
    def needs_certifying(self) -> bool:
        return super().needs_certifying or self.fit.needs_certifying

    def accumulator(self, queries: Queries) -> Accumulator:
        return TreeWalk(self.fit, queries, wholes=self.wholes)


class Moments(Pruned):
    """As `Pruned`, with equivalent sources for each box that lies wholly inside a window."""

    name, wholes = "moments", True

    @classmethod
    def serves(cls, fit: Fit) -> bool:
        return equivalents.serves(fit.signature)

    @classmethod
    def estimate(cls, work: Workload, indexed: bool = False) -> float:
        density, each = work.density, equivalents.count(work.fit.signature)
        reach, blur = costs.reach(work), costs.blur(work, 2 * each, indexed)
        edge = density.share(reach + blur) - density.share(np.maximum(reach - blur, 0))
        making = work.rows * (40 + 1.5 * each * len(work.fit.layout.channels))
        inside = each * 12 / ((work.rows if indexed else work.batch) * density.group_share)
        return making + costs.walk(work, 2 * edge + inside, indexed)


class _Trees(NamedTuple):
    grown: Tree
    thinned: Tree  # from which the search for neighbours starts
    packed: products.Operands | None
    through: sieve.Sieve | None = None


@dataclass(frozen=True, eq=False)
class _IndexedPruned(IndexRoute):
    name, wholes = Pruned.name, False
    budget: float = 0.0  # the share of `tol` for products
    leaf: int = 0  # rows at most
    met: int = 0  # rows that a typical query meets

    @property
    def needs_certifying(self) -> bool:
        return super().needs_certifying or self.fit.needs_certifying

    def index(self, batches: list[np.ndarray], part: int) -> _Trees:
        [rows], fit, step = batches, self.fit, neighbors.thinning(self.fit)
        if not (fit.neighbors or fit.layout.recentred):  # neighbours count rows one by one
            rows = merge_identical(rows, fit.layout.keys)
        thinned = grown = tree.grow(fit, rows, self.leaf)
        if step > 1:
            thinned = tree.grow(fit, grown.rows[::step].copy(), neighbors.leaf(fit))
        if self.wholes:
            grown = equivalents.with_equivalents(fit.signature, grown)
        packed = None
        if self.budget and len(rows):
            packed = products.operands(fit, grown.rows, rows[:: 1 + len(rows) // 4096], self.budget)
        through = sieve.over(fit, grown)
        return _Trees(grown, thinned if step > 1 else grown, packed, through)

    def arranged(self, queries: Queries) -> Queries:
        fit, live = self.fit, queries.live
        apart = self.met * len(live) < fit.rows
        # Each slab makes its own bundles, but a small one has too few queries to choose from.
        leaf, multiple = (LANES, LANES) if len(live) < _SMALL_SLABS and not apart else (64, 1)
        live = tree.ordered(fit, queries.rows, live, leaf, multiple)[0]
        return replace(queries, live=live, apart=apart)

    def windows(self, index: list[_Trees], queries: Queries) -> np.ndarray:
        [trees] = index
        return neighbors.windows(self.fit, queries, trees.grown, trees.thinned, trees.through)

    def sums(self, index: list[_Trees], queries: Queries) -> Sums:
        [trees], start = index, Sums.empty(self.fit.signature, len(queries.rows))
        if trees.through and self.fit.signature.compact:
            queries = add_listed(self.fit, queries, start, trees.grown.rows, trees.through)
        walk = TreeWalk(self.fit, queries, start, self.wholes)
        ran = walk.walk(trees.grown, trees.packed, trees.through)
        return replace(start, routes=frozenset([ran]))


class _IndexedMoments(_IndexedPruned):
    name, wholes = Moments.name, True
