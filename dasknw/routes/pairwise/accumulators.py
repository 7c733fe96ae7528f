"""Accumulators that bring batches of training rows to a block of queries, pair by pair."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.sums import Sums
from dasknw.progress.meters import in_slices
from dasknw.routes.distinct import merge_identical, within
from dasknw.routes.pairwise import (
    bounds,
    dealt,
    equivalents,
    functions,
    products,
    sieve,
    tiles,
    tree,
    walks,
)
from dasknw.routes.pairwise.products import Operands
from dasknw.routes.pairwise.sieve import Sieve
from dasknw.routes.pairwise.tree import LEFT, Tree
from dasknw.simd.lanes import LANES
from dasknw.simd.routines import routine

FEW_QUERIES = 64  # a tree over rows that are not in cache costs as much as scanning for so many
_SLAB_BYTES = 1 << 18  # of rows, which then stay in the second-level cache
_FIRST_PAIRS = 1 << 27  # that a first call may weigh, which shows how long the next may be
_FEW_LANES = 3  # of a bundle. With no more queries than that, dealing rows to each costs less
_DEALT_ROWS = 4096  # in an average group. Fewer would never repay the compiling of another tile
UNSPLIT = 2**62


class InLanes:
    """A block of queries, in bundles that fill the SIMD lanes and share a `by` group.

    With `near`, the queries of a bundle lie close together, so that they skip the same boxes.
    """

    def __init__(self, fit: Fit, queries: Queries, near: bool) -> None:
        self.fit, self.queries, self.reach = fit, queries.rows, queries.reach
        leaf = UNSPLIT if not near else 1 if queries.apart else LANES
        self.order, self._nodes = tree.ordered(
            fit, queries.rows, queries.live, leaf, min(leaf, LANES)
        )
        self.bundles = self._bundled(LANES)

    def _bundled(self, size: int) -> np.ndarray:
        return walks.bundled(self._nodes, self.fit.encoder.scale.centres.shape[1], size)

    def routine(self, trace: Callable[..., Any], *key: object) -> int:
        # Code that calls a user's function holds addresses, which another process cannot use.
        return routine(trace, self.fit.signature, *key, keep=self.fit.signature.boundable)

    def tree(self, rows: np.ndarray, least: int) -> Tree:
        # Splitting costs about as much as one bundle, so a few deserve only a shallow tree.
        return tree.grow(self.fit, rows, max(least, len(rows) // (8 * len(self.bundles) ** 2)))

    def run(self, walk: Callable[..., float], over: tuple, queries: np.ndarray, *rest: Any) -> None:
        """Take the bundles `over` a tree, or over rows and their nodes."""

        def some(bundles: slice) -> None:
            if walk(*over, queries, self.order, self.bundles[bundles], *rest):
                functions.raise_failure()

        in_slices(some, len(self.bundles), 1 + _FIRST_PAIRS // (LANES * len(over[0]) + 1))

    def sieve(self, grown: Tree) -> Sieve | None:
        """Return a sieve for one batch, if it would serve enough queries to repay its making."""
        return sieve.over(self.fit, grown) if len(self.order) > FEW_QUERIES else None

    def sift(self, grown: Tree, through: Sieve, *rest: Any) -> None:
        """Take full bundles over the rows that pass. Queries that lie apart lose nothing by it."""
        fit, axes = self.fit, self.fit.layout.axes
        roots = self._nodes[: fit.encoder.scale.centres.shape[1]].copy()
        roots[:, LEFT] = 0
        whole = copy(self)
        whole.bundles = walks.bundled(roots, len(roots), LANES)
        asked = sieve.packed(fit, self.queries, through.centre)
        how = axes, fit.signature.metric.order, through.stamp, routine(sieve.passing, axes)
        over = grown.rows, grown.nodes, through.points, asked, *how
        whole.run(sieve.sift, over, self.queries, *rest)


class _Summing(InLanes):
    def __init__(self, fit: Fit, queries: Queries, near: bool, start: Sums | None) -> None:
        super().__init__(fit, queries, near)
        self.state = start or Sums.empty(fit.signature, len(queries.rows))
        self._deals = len(self.order) <= _FEW_LANES * len(self.bundles) and _can_deal(fit)
        if self._deals and len(self.order) > len(self.bundles):
            self.bundles = self._bundled(1)

    def add(self, rows: np.ndarray) -> None:
        if self.reach < np.inf and len(self.order) > FEW_QUERIES:
            rows = rows.compress(within(rows, self.queries, self.reach * self.fit.widths), axis=0)
        if len(rows) and len(self.bundles):
            merges = len(self.bundles) > 16 and not self.fit.layout.recentred
            route = self._add(merge_identical(rows, self.fit.layout.keys) if merges else rows)
            self.state = Sums(self.state.values, self.state.powers, self.state.routes | {route})

    def _add(self, rows: np.ndarray) -> str:
        """Add rows to the sums, and return the name of the route that did so."""
        raise NotImplementedError

    def _operands(self, rows: np.ndarray, budget: float) -> Operands | None:
        if not budget or self._deals:
            return None
        return products.operands(self.fit, rows, self.queries.take(self.order, axis=0), budget)

    def _tiles(
        self, rows: np.ndarray, packed: Operands | None
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Return rows, queries and their routine: as products, if `packed` serves these queries."""
        if self._deals:
            return rows, self.queries, self.routine(dealt.add_rows)
        if packed and (queries := packed.queries(self.fit, self.queries, self.order)) is not None:
            return packed.rows, queries, self.routine(products.add_rows, packed.single)
        return rows, self.queries, self.routine(tiles.add_rows)


class Scan(_Summing):
    """Weighs every pair."""

    def __init__(
        self, fit: Fit, queries: Queries, start: Sums | None = None, multiplies: bool = False
    ) -> None:
        super().__init__(fit, queries, False, start)
        self._budget = 0.9 * multiplies

    def _add(self, rows: np.ndarray) -> str:
        nodes = np.array([[0, len(rows), 0, 0]])
        if self.fit.layout.grouped:
            order, nodes = tree.ordered(self.fit, rows, np.arange(len(rows)), UNSPLIT)
            rows = rows.take(order, axis=0)
        rows, queries, add = self._tiles(rows, self._operands(rows, self._budget))
        slab = max(1, _SLAB_BYTES // rows.strides[0] // tiles.TILE) * tiles.TILE
        state = self.state.values, self.fit.parameters
        self.run(walks.scan, (rows, nodes), queries, *state, add, slab)
        return "direct" if queries is self.queries else "products"


class TreeWalk(_Summing):
    """Weighs the pairs in boxes that matter. With `wholes`, some boxes have equivalent sources."""

    def __init__(
        self, fit: Fit, queries: Queries, start: Sums | None = None, wholes: bool = False
    ) -> None:
        super().__init__(fit, queries, True, start)
        # Sums that were started elsewhere may have spent all of `tol`.
        self._wholes = wholes
        self._budget = products_budget(fit, len(self.order)) if start is None else 0.0

    def _add(self, rows: np.ndarray) -> str:
        grown = self.tree(rows, leaf_size(self.fit, self._wholes))
        if self._wholes:
            grown = equivalents.with_equivalents(self.fit.signature, grown)
        through = self.sieve(grown) if self.fit.signature.compact else None
        return self.walk(grown, self._operands(grown.rows, self._budget), through)

    def walk(self, grown: Tree, packed: Operands | None, through: Sieve | None = None) -> str:
        signature, wholes = self.fit.signature, self._wholes
        if through and signature.compact:
            with np.errstate(divide="ignore", over="ignore"):
                reach = 1 / self.queries[:, signature.layout.keys]
            adding = self.state.values, self.fit.parameters, self.routine(tiles.add_rows)
            self.sift(grown, through, *adding, reach, sieve.NO_LISTS)
            return "pruned"
        rows, queries, add = self._tiles(grown.rows, packed)
        skipped = 0 if queries is self.queries else queries.shape[1]
        queries = np.hstack([queries, self.queries]) if skipped else queries
        judge = self.routine(bounds.judge, wholes, skipped)
        sources = wholes and equivalents.count(signature)
        rest = self.state.values, self.fit.parameters, add, judge, sources
        if signature.compact:
            self.run(walks.dive, grown, queries, *rest, False)
        else:
            self.run(walks.descend, grown._replace(rows=rows), queries, *rest)
        return "moments" if wholes else "pruned"


def add_listed(fit: Fit, queries: Queries, sums: Sums, rows: np.ndarray, through: Sieve) -> Queries:
    """Sum the queries whose shortlists are whole, and return with only the others live."""
    if (lists := queries.shortlists) is None:
        return queries
    whole = lists[queries.live, 0] == through.stamp
    listed, each = queries.live[whole], lists.shape[1] - 1
    adding = sums.values, fit.parameters, routine(tiles.add_rows, fit.signature), tiles.TILE
    step = 1 + 4 * _SLAB_BYTES // (each * rows.strides[0])
    for some in np.split(listed, range(step, len(listed), step)):
        members, first = lists[some, 1:].astype(np.int64), np.arange(len(some))
        counts = (members >= 0).sum(axis=1)
        # Each query is a bundle, and its rows are a group.
        nodes = np.column_stack([counts.cumsum() - counts, counts.cumsum(), 0 * first, 0 * first])
        bundles = np.column_stack([first, first + 1, first, first])
        walks.scan(rows[members[members >= 0]], nodes, queries.rows, some, bundles, *adding)
    return replace(queries, live=queries.live[~whole])


def _can_deal(fit: Fit) -> bool:
    """Say whether a lone query may have the rows across the lanes."""
    groups = fit.spread.rows.shape[1]
    return fit.layout.width <= dealt.MOST_COLUMNS and fit.rows >= _DEALT_ROWS * groups


def products_budget(fit: Fit, queries: int) -> float:
    """Return the share of `tol` that pruning leaves to products, if they pay for their copies."""
    return 0.5 * (fit.layout.axes > 2 and queries > 64 * LANES and products.serves(fit.signature))


def leaf_size(fit: Fit, wholes: bool) -> int:
    return 64 if wholes or (fit.signature.adaptive and fit.signature.compact) else tiles.TILE


def exact_accumulator(fit: Fit, queries: Queries, start: Sums | None = None) -> Scan | TreeWalk:
    """Return the quicker way to weigh what another route has left over."""
    prunes = fit.signature.boundable and len(queries.live) > FEW_QUERIES
    return (TreeWalk if prunes else Scan)(fit, queries, start)
