"""Lists each query's rows with their weights, for statistics that are not plain sums.

It follows the sums, so a query's mass is known, and boxes are skipped against it from the start.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.signature import KernelSignature
from dasknw.model.terms import CLUSTER, WEIGHT, Term
from dasknw.progress.meters import check_stopped
from dasknw.routes.pairwise import bounds, functions, ranks
from dasknw.routes.pairwise.accumulators import UNSPLIT, InLanes, leaf_size
from dasknw.routes.pairwise.bounds import SKIP
from dasknw.routes.pairwise.tiles import TILE
from dasknw.routes.pairwise.tree import LEFT, START, STOP, Tree, grow
from dasknw.routes.pairwise.walks import END, FIRST, ROOT, load
from dasknw.routes.pairwise.weights import QueryLanes
from dasknw.simd.compiler import (
    Floats,
    FloatsIn,
    IndexMatrix,
    Indices,
    IndicesIn,
    Matrix,
    MatrixIn,
    borrowing,
    compiled,
)
from dasknw.simd.lanes import LANES, Index, Lanes, Memory, Variable, constant, loop, when
from dasknw.simd.powers import exp2
from dasknw.simd.routines import at, caller

FEW_ROWS = 1000  # until a query has met more, it misses nothing that float64 would show
MOST_ROWS = 1 << 18  # in one span
_RUN_ROWS = 1 << 12  # for each lane, from which a run takes no further bundle
_RUN_SPANS = 1 << 12
_UNNOTICED = 1e-16  # a share of the mass. A thousand of them are well within 1e-12
_BITE = 1 / 8  # of what is left of a query's budget, the most that one box may take
_MET, _UNSPENT = range(2)  # a bundle's tally: the rows that each query has met, and its budget


class Pairs(NamedTuple):
    """A run of pairs that weigh something. Outside the spans its arrays hold nothing."""

    spans: IndexMatrix  # (spans, 4): a query, its first pair, its end, and 1 if it has no others
    members: Indices  # (pairs,): the row's position in the tree
    weights: Floats  # (pairs,): as a share of the query's mass
    values: Matrix  # (polynomials, pairs): each of the query's polynomials, at the row


def plain_fit(fit: Fit) -> Fit:
    """Return the fit for rows whose keys are followed by w, each y / `unit` and any cluster."""
    fit = fit.strict()  # which masks a query's own row, where the sums subtract it
    channels = WEIGHT, *fit.layout.of_targets(1), *[CLUSTER] * bool(fit.encoder.clusters)
    layout = replace(fit.layout, channels=channels, recentred=True, wild=False)
    terms = tuple(Term(WEIGHT, each) for each in fit.signature.basis(fit.signature.degree))
    signature = replace(fit.signature, layout=layout, exp_degree=11, terms=terms)
    return replace(fit, signature=signature, encoder=replace(fit.encoder, layout=layout))


def asking(queries: Queries, log_mass: np.ndarray, polynomials: np.ndarray) -> Queries:
    """Add to the queries their masses, to base 2, and polynomials: (count, terms, queries).

    A query with no mass is no longer live.
    """
    log_mass = log_mass if queries.log_factors is None else log_mass - queries.log_factors
    coefficients = polynomials.reshape(math.prod(polynomials.shape[:2]), len(log_mass))
    asked = queries.subset(np.arange(len(log_mass)), np.vstack([log_mass, coefficients]), np.inf)
    live = queries.live[np.isfinite(log_mass[queries.live])]
    return replace(asked, live=live, apart=queries.apart)


def rows_of_mass(plain: Fit, asked: np.ndarray) -> np.ndarray:
    """Return how many average rows, at full weight, would have each of these queries' mass."""
    average = plain.spread.weight[0].sum() / plain.rows
    log_unit = math.log2(plain.encoder.encoding.weight_unit / average)
    return np.exp2((asked[:, plain.signature.centres] + log_unit).clip(max=100))


def grown(plain: Fit, rows: np.ndarray) -> Tree:
    return grow(plain, rows, leaf_size(plain, False) if plain.signature.boundable else UNSPLIT)


def pairs_of(
    plain: Fit,
    asked: Queries,
    tree: Tree,
    budget: float,
    splits: bool = True,
    most: int = MOST_ROWS,
) -> Iterator[Pairs]:
    """Yield runs of the live queries' pairs. Each run overwrites the one before it.

    Rows that are left out weigh at most `budget` of a query's mass. A query with over `most` has
    a span in each of several runs or, without `splits`, only the first of those.
    """
    signature, lanes = plain.signature, InLanes(plain, asked, plain.signature.boundable)
    count = (asked.rows.shape[1] - signature.centres - 1) // len(signature.terms)
    if not signature.boundable:
        judge = lanes.routine(ranks.judge_nothing)
    else:
        judge = (
            lanes.routine(bounds.judge, False, 0) if signature.compact else lanes.routine(_judge)
        )
    routines = lanes.routine(_weigh, count), judge
    size = LANES * (min(len(tree.rows), most) + _RUN_ROWS + TILE)  # few pages are touched
    spans, members = np.empty((_RUN_SPANS, 4), np.int64), np.empty(size, np.int64)
    run = Pairs(spans, members, np.empty(size), np.empty((count, size)))
    walk = _Walk(np.zeros(4, np.int64), np.empty(len(tree.nodes), np.int64), np.empty((2, LANES)))
    queries = asked.rows, lanes.order, lanes.bundles
    while walk.place[0] < len(lanes.bundles):
        check_stopped()
        filled = _fill(*tree, *queries, plain.parameters, *routines, budget, splits, walk, run)
        if filled < 0:
            functions.raise_failure()
        yield run._replace(spans=spans[:filled])


def _weigh(
    signature: KernelSignature,
    polynomials: int,
    rows: Memory,
    count: Index,
    columns: Memory,
    tile: Memory,
    parameters: Memory,
) -> Lanes:
    """Fill a tile of (1 + polynomials, TILE + 1) lanes, whose weights end with their total.

    Return 1 if a user's function misbehaved.
    """
    bundle, layout = QueryLanes(signature, columns, parameters), signature.layout
    log_mass, coefficients = columns[signature.centres], columns + (signature.centres + 1) * LANES
    total = Variable(constant(0))
    with loop(0, count) as row:
        record = rows + row * layout.width
        exponent, height, _ = bundle.weight(*bundle.to_row(record))
        share = exp2((-log_mass if exponent is None else exponent - log_mass).min(1000))
        tile[row] = (share if height is None else share * height) * record.each(layout.keys)
        total.lanes = total.lanes + tile[row]
        basis = [
            reduce(Lanes.__mul__, (bundle.along(record, d) for d in term.monomial), constant(1))
            for term in signature.terms * bool(polynomials)
        ]
        with loop(0, polynomials) as which:
            products = (coefficients[which * len(basis) + at] * b for at, b in enumerate(basis))
            tile[(which + 1) * (TILE + 1) + row] = sum(products, constant(0))
    tile[TILE] = total.lanes
    return bundle.invalid.lanes.greatest()


def _judge(
    signature: KernelSignature, box: Memory, columns: Memory, tally: Memory, parameters: Memory
) -> Lanes:
    """Skip a box that every query can afford to miss, and charge them the most it could weigh."""
    bundle = QueryLanes(signature, columns, parameters)
    exponent, height, _ = bundle.weight(*bundle.to_box(box))
    assert exponent is not None
    log_share = exponent - columns[signature.centres]
    charge = exp2(log_share.min(1000), 4) * (box.each(2 * signature.layout.boxed) * 1.001)
    charge = charge if height is None else charge * height
    # About as many rows lie along the window's rim as within it, and they share the budget.
    bite = (2 * box.each(2 * signature.layout.boxed + 1) / tally[_MET]).min(_BITE)
    allowed = (tally[_MET] > FEW_ROWS).select(bite * tally[_UNSPENT], 0).max(_UNNOTICED)
    verdict = Variable(log_share.max(-1e308).greatest())
    with when((charge <= allowed).all()):
        tally[_UNSPENT], verdict.lanes = tally[_UNSPENT] - charge, constant(SKIP, 1)
    return verdict.lanes


_call_weigh, _call_judge = caller(_weigh), caller(_judge)


class _Walk(NamedTuple):
    """A depth-first walk, between two runs."""

    place: Indices  # the bundle, how many nodes wait, and the range of rows that is left of a leaf
    waiting: Indices
    tally: Matrix


@borrowing
def _append(tile: np.ndarray, lane: int, row: int, count: int, end: int, run: Pairs) -> int:
    """Copy one lane's pairs that weigh anything. Writing each and advancing by 0 or 1 is quick."""
    to = np.uint64(end)
    for which in range(len(run.values)):
        to = np.uint64(end)
        for index in range(np.uint64(count)):
            run.values[which, to] = tile[1 + which, index, lane]
            to += np.uint64(tile[0, index, lane] > 0)
    to = np.uint64(end)
    for index in range(np.uint64(count)):
        run.members[to], run.weights[to] = row + np.int64(index), tile[0, index, lane]
        to += np.uint64(tile[0, index, lane] > 0)
    return int(np.int64(to))


@compiled
def _fill(
    rows: MatrixIn,
    nodes: IndexMatrix,
    boxes: MatrixIn,
    queries: MatrixIn,
    order: IndicesIn,
    bundles: IndexMatrix,
    parameters: FloatsIn,
    weigh: int,
    judge: int,
    budget: float,
    splits: bool,
    walk: _Walk,
    run: Pairs,
) -> int:
    """Walk on until the run is full. Return its number of spans, or -1 if a function failed."""
    columns, tile = (
        np.empty((queries.shape[1], LANES)),
        np.empty((1 + len(run.values), TILE + 1, LANES)),
    )
    place, waiting, tally = walk
    bundle, size, row, stop = place[0], place[1], place[2], place[3]
    known, room = (at(columns), at(tally), at(parameters)), len(run.weights) // LANES
    ends = np.empty(LANES, np.int64)  # each lane has a stretch of the run to itself
    for lane in range(LANES):
        ends[lane] = lane * room
    spans = fullest = 0
    while bundle < len(bundles) and fullest < _RUN_ROWS and spans + LANES <= len(run.spans):
        first, end, fresh = bundles[bundle, FIRST], bundles[bundle, END], not size and row == stop
        load(queries, order, first, end, columns)
        for lane in range(LANES * fresh):
            tally[_MET, lane], tally[_UNSPENT, lane] = 0, budget
        if fresh:
            waiting[0], size = bundles[bundle, ROOT], 1
        for lane in range(end - first):
            run.spans[spans + lane, 0], run.spans[spans + lane, 1] = order[first + lane], ends[lane]
        while (size or row < stop) and fullest + TILE <= room:
            if row == stop:
                size -= 1
                node = waiting[size]
                verdict = _call_judge(judge, at(boxes, node), *known)
                while verdict > SKIP and nodes[node, LEFT]:
                    left = nodes[node, LEFT]
                    low = _call_judge(judge, at(boxes, left), *known)
                    high = _call_judge(judge, at(boxes, left + 1), *known)
                    node, verdict = left + (high > low), max(low, high)
                    waiting[size] = left + (high <= low)
                    size += min(low, high) > SKIP
                if verdict > SKIP:
                    row, stop = nodes[node, START], nodes[node, STOP]
                continue
            count = min(TILE, stop - row)
            if _call_weigh(weigh, at(rows, row), count, at(columns), at(tile), at(parameters)):
                return -1
            for lane in range(end - first):
                # The tile may matter only to other queries, and its true weight is known by now.
                met, total = tally[_MET, lane], tile[0, TILE, lane]
                if (
                    total <= (met > FEW_ROWS) * min(_BITE, 2 * count / met) * tally[_UNSPENT, lane]
                    or not total
                ):
                    tally[_UNSPENT, lane] -= total
                    continue
                after = _append(tile, lane, row, count, ends[lane], run)
                tally[_MET, lane] += after - ends[lane]
                ends[lane], fullest = after, max(fullest, after - lane * room)
            for lane in range(end - first, LANES):  # spare lanes repeat the last query
                tally[_MET, lane] = tally[_MET, end - first - 1]
            row += count
        done = not size and row == stop
        for lane in range(end - first):
            run.spans[spans, 2], run.spans[spans, 3] = ends[lane], fresh and done
            spans += 1
        if done or not splits:
            bundle, size, row, stop = bundle + 1, 0, 0, 0
    place[0], place[1], place[2], place[3] = bundle, size, row, stop
    return spans
