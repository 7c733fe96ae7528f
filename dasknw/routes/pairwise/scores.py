"""Adds up each cluster's scores for each query, and then their squares.

A cluster's *entry* is a query's position, the cluster's code, its share of the query's mass, and
its score for each standard error and target. It is *closed* once all its rows have been seen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.statistics.clusters import linked
from dasknw.model.statistics.interval import error_names, whole_basis
from dasknw.model.terms import WEIGHT, Term
from dasknw.routes.base import IndexRoute, Route, Workload
from dasknw.routes.pairwise import costs
from dasknw.routes.pairwise.pairs import MOST_ROWS, Pairs, pairs_of, plain_fit
from dasknw.routes.pairwise.tree import Tree
from dasknw.simd.compiler import Indices, Matrix, MatrixIn, compiled

_QUERY, _CODE, _SHARE = range(3)
_SMALL_PAIRS = 1e7  # too few to be worth measuring the rows' density for
_PLAIN, _POISSON, _BINOMIAL = range(3)


@dataclass(frozen=True)
class Scores:
    """The scores of the clusters with codes from `low` to `high`. Those two may have more rows.

    `totals` has a row for each query: the closed entries' sum of shares, and sums of squares.
    """

    totals: np.ndarray
    open: np.ndarray  # the other entries
    low: float
    high: float

    def merged(self, later: "Scores") -> "Scores":
        entries = _joined(self.open, later.open)
        totals, ends = self.totals + later.totals, (self.low, later.high)
        return Scores(totals, _close(entries, np.isin(entries[:, _CODE], ends), totals), *ends)


def totals(plain: Fit, tree: Tree, asked: Queries) -> np.ndarray:
    """Return the `Scores.totals` of a tree that holds all the rows."""
    return scores_of(plain, tree, asked, -math.inf, math.inf).totals


def scores_of(plain: Fit, tree: Tree | None, asked: Queries, low: float, high: float) -> Scores:
    layout, family = plain.layout, plain.variables.family
    link = _POISSON + family.bounded if family and linked(plain) else _PLAIN
    width = _SHARE + 1 + len(error_names(plain)) * layout.targets
    found = np.zeros((len(asked.rows), width - 1))
    split, ends = np.empty((0, width)), [np.empty((0, width))]
    if tree and len(asked.live):
        terms = tuple(Term(WEIGHT, each) for each in whole_basis(plain))
        plain = replace(plain, signature=replace(plain.signature, terms=terms))
        room, table = np.empty((0, width)), np.empty(0, np.int64)
        for run in pairs_of(plain, asked, tree, _budget(plain), most=MOST_ROWS):
            if len(room) < (size := len(run.weights)):  # few of their pages are touched
                room, table = np.empty((size, width)), np.zeros(size, np.int64)
            where = layout.keys + 1, layout.targets, link, low, high
            entries = room[: _add(tree.rows, *where, run, table, room, found)]
            at_ends = np.isin(entries[:, _CODE], (low, high))
            ends.append(entries[at_ends])
            if len(split) or not at_ends.all():  # a query with very many rows goes on in each run
                split = _joined(split, entries[~at_ends])
                split = _close(split, np.isin(split[:, _QUERY], run.spans[:, 0]), found)
    _close(split, np.zeros(len(split), bool), found)
    return Scores(found, _joined(*ends), low, high)


def _budget(fit: Fit) -> float:
    """Return the share of a query's mass that may be left out. A wild target can spare none."""
    return 0.0 if fit.log_range else fit.options.tol


def priced(route: Route, work: Workload, earlier: Sequence[Route]) -> Route:
    """Add the cost of any clustered errors to a route, and their tree if it fits in memory."""
    if not work.fit.encoder.clusters:
        return route
    visits, routes = route.visits, (*earlier, route)
    held = sum(each.visits.index_bytes for each in routes)
    held += sum(each.index_bytes for each in routes if isinstance(each, IndexRoute))
    work = replace(work, fit=(fit := plain_fit(work.fit)))
    size = visits.index_bytes
    if not fit.options.quantiles:  # which have planned the same tree
        own = work.rows * 8 * (3 * fit.layout.width + 3)
        size = (size + own) * (own + held <= work.index_memory and not (route.passes and not size))
    pairs = float(work.rows * work.queries)
    cost = (costs.trees(work) + 20 * work.rows * fit.layout.width) * (1 if size else work.blocks)
    if pairs > _SMALL_PAIRS and fit.signature.boundable:
        reach = costs.reach(replace(work, fit=replace(fit, error_budget=30 * _budget(fit))))
        share = work.density.share(reach + costs.blur(work, 32, bool(size)))
        pairs, cost = (
            costs.pairs(work) * float(share.mean()),
            cost + costs.walking(work, bool(size)),
        )
    cost += pairs * (costs.pair(fit) + 8 + 2 * len(error_names(fit)) * fit.layout.targets)
    visits = replace(visits, index_bytes=size, cost=visits.cost + cost)
    return replace(route, cost=route.cost + cost, visits=visits)


def _joined(*parts: np.ndarray) -> np.ndarray:
    """Add up the entries of one query and cluster."""
    entries = np.concatenate(parts)
    entries = entries[np.lexsort((entries[:, _CODE], entries[:, _QUERY]))]
    firsts = np.flatnonzero(np.diff(entries[:, :_SHARE], axis=0, prepend=-1).any(axis=1))
    return np.hstack([entries[firsts, :_SHARE], np.add.reduceat(entries[:, _SHARE:], firsts)])


def _close(entries: np.ndarray, kept: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Add the entries to the totals, but for those that are `kept`, which are returned."""
    closed = entries[~kept]
    parts = np.column_stack([closed[:, _SHARE], closed[:, _SHARE:] ** 2])
    np.add.at(totals, closed[:, _QUERY].astype(np.intp), parts)
    return entries[kept]


@compiled
def _add(
    rows: MatrixIn,
    first: int,
    targets: int,
    link: int,
    low: float,
    high: float,
    run: Pairs,
    table: Indices,
    entries: Matrix,
    totals: Matrix,
) -> int:
    """Add a run's closed entries to the totals. Write the others, and return how many they are.

    A row has its targets from column `first` on, and its code last. `table` is a hash table with
    linear probing, which holds each entry's number from 1 up, and is left empty. A span has
    at most an eighth of the run's pairs, so the table is long enough.
    """
    spans, members, weights, values = run
    # Unsigned positions spare the checks for negative ones.
    owners, slots = np.empty(len(weights), np.uint64), np.empty(len(entries), np.uint64)
    count, last = 0, np.uint64(rows.shape[1] - 1)
    for span in range(len(spans)):
        query, start, stop = spans[span, 0], np.uint64(spans[span, 1]), np.uint64(spans[span, 2])
        mask, begun = 1, count
        while mask < 2 * (spans[span, 2] - spans[span, 1]):
            mask = 2 * mask + 1
        for pair in range(start, stop):
            code = rows[np.uint64(members[pair]), last]
            slot = np.uint64(int(code) & mask)
            while table[slot] and entries[np.uint64(table[slot] - 1), _CODE] != code:
                slot = np.uint64((np.int64(slot) + 1) & mask)
            if not table[slot]:
                entries[count, _QUERY], entries[count, _CODE], slots[count] = query, code, slot
                for column in range(_SHARE, entries.shape[1]):
                    entries[count, column] = 0
                table[slot] = count = count + 1
            owners[pair - start] = owner = np.uint64(table[slot] - 1)
            entries[owner, _SHARE] += weights[pair]
        for score in range(entries.shape[1] - _SHARE - 1):
            error, target = divmod(score, targets)
            fitted, shares = values[target], values[targets + error]
            y, into = np.uint64(first + target), np.uint64(_SHARE + 1 + score)
            for pair in range(start, stop):
                mean = fitted[pair]
                if link:
                    mean = math.exp(mean) if link == _POISSON else 1 / (1 + math.exp(-mean))
                residual = rows[np.uint64(members[pair]), y] - mean
                entries[owners[pair - start], into] += weights[pair] * shares[pair] * residual
        end, count = count, begun
        for entry in range(begun, end):
            table[slots[entry]] = 0
            if spans[span, 3] and low < entries[entry, _CODE] < high:
                totals[query, 0] += entries[entry, _SHARE]
                for column in range(_SHARE, entries.shape[1]):
                    totals[query, column - 1] += entries[entry, column] ** 2
            else:
                for column in range(entries.shape[1]):
                    entries[count, column] = entries[entry, column]
                count += 1
    return count
