"""Finds the rows that may lie within a query's reach, where a tree would open most of its boxes.

Distances come from matrix products in float32, less the most that rounding could have added. So
no row within reach is lost, and the few that pass go to the tiles that measure exactly. A row
passes if its score, x.q - |x|^2 / 2, clears the query's bar, |q|^2 / 2 - reach / 2.

The search for neighbours leaves a shortlist for each query, so that its sums need not sift again.
"""

import zlib
from functools import reduce
from typing import NamedTuple

import numpy as np

from dasknw.model.fit import Fit
from dasknw.model.metrics import Cosine, Euclidean
from dasknw.routes.pairwise import products
from dasknw.routes.pairwise.tiles import TILE, add_rows
from dasknw.routes.pairwise.tree import LEFT, START, STOP, Tree
from dasknw.routes.pairwise.walks import END, FIRST, ROOT, load, save, sink
from dasknw.simd.compiler import FloatsIn, IndexMatrix, IndicesIn, Matrix, MatrixIn, compiled
from dasknw.simd.lanes import LANES, SINGLE, Index, Lanes, Memory, Variable, blocks, when
from dasknw.simd.routines import at, caller

_LEAST_AXES = 8
_LEAST_ROWS = 8 * LANES  # in an average group, for each neighbour. Of fewer, too many would pass
_OPENED = 0.04  # the share of boxes within one query's reach, from which sifting costs less
_PROBES, _PROBED = 16, 256  # rows that stand for queries, and the rows and boxes that each meets
_TINY, _VAST = 1e-30, 1e30  # squared lengths between which float32 neither under- nor overflows
_SLAB_BYTES = 1 << 17  # of points, which stay in the second-level cache while bundles go by
_WAITING = 48  # rows that have passed, for which it pays to load a bundle
NO_LISTS = np.empty((0, 1))


class Sieve(NamedTuple):
    points: np.ndarray  # one for each row of a tree: see `packed`
    centre: np.ndarray
    stamp: int  # of the rows' order, which may change if a cluster has to build an index again


def serves(fit: Fit) -> bool:
    """Say whether it may pay. Labels are left to the tree, which can skip them."""
    layout, groups = fit.layout, fit.spread.rows.shape[1]
    return (
        isinstance(fit.signature.metric, Euclidean | Cosine)
        and layout.axes >= _LEAST_AXES
        and not layout.discrete
        and 0 < _LEAST_ROWS * fit.neighbors * groups <= fit.rows
    )


@np.errstate(all="ignore")
def over(fit: Fit, grown: Tree) -> Sieve | None:
    """Return a sieve, unless probes show that the tree prunes well or that float32 is too blunt."""
    if not serves(fit) or len(grown.rows) < _PROBED:
        return None
    axes, boxed = fit.layout.axes, fit.layout.boxed
    rows, widths = grown.rows[:, :axes], fit.widths[:axes]
    leaves = np.flatnonzero(grown.nodes[:, LEFT] == 0)
    boxes = grown.boxes[leaves[:: 1 + len(leaves) // _PROBED]]
    centre, opened = np.median(rows[:: 1 + len(rows) // _PROBED], axis=0), 0.0
    for start in np.linspace(0, len(rows) - _PROBED, _PROBES).astype(int):
        # Rows that are near in the tree's order give a rough distance to the nearest ones.
        near, probe = rows[start : start + _PROBED], rows[start + _PROBED // 2]
        reach = np.sort(_squared((near - probe) / widths))[min(fit.neighbors, _PROBED // 2)]
        length = _squared((probe - centre) / widths)
        if _TINY + _slack(axes) * length < reach / 100 and length < _VAST:
            gaps = probe.clip(boxes[:, :axes], boxes[:, boxed : boxed + axes]) - probe
            opened += np.mean(_squared(gaps / widths) <= reach) / _PROBES
    if opened <= _OPENED:
        return None
    points = packed(fit, grown.rows, centre)
    return Sieve(points, centre, zlib.crc32(points.view(np.float32)[:, axes].tobytes()))


def shortlists(fit: Fit, queries: int) -> np.ndarray:
    """Return (queries, columns), all -1: a sieve's stamp once the list is whole, then its rows."""
    return np.full((queries, 9 + fit.neighbors * 5 // 4), -1.0)  # with room for near ties


def _squared(offsets: np.ndarray) -> np.ndarray:
    return np.einsum("...a,...a", offsets, offsets)


def _slack(axes: int) -> float:
    """Bound the rounding in x.q - |x|^2 / 2 - |q|^2 / 2 twice over, as a share of |x|^2 + |q|^2."""
    return 2.0**-23 * (axes + 8)


def packed(fit: Fit, rows: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return float32s, two to a column: each point x, then -|x|^2 / 2 with its share of the slack.

    A point that is too far out for float32 always passes.
    """
    axes = len(centre)
    points = products.points(rows, centre, 1 / fit.widths, True, rows.shape[1])
    halves, terms = points.view(np.float32), points[:, -1] * (1 - 2 * _slack(axes))
    vast = ~(terms > -_VAST)
    halves[vast] = 0
    halves[:, axes] = np.where(vast, np.inf, terms)
    return points


def passing(
    axes: int, points: Memory, first: Index, count: Index, panel: Memory, found: Memory
) -> None:
    """List the rows that clear some query's bar. `found` begins with how many it holds.

    The bundle's `panel` has the queries' points, their bars, then each listed row's scores.
    """
    query, width = Memory(panel.pointer, SINGLE), 2 * (products.point_words(axes, True) + 1)
    for block in blocks(count, products.SINGLE_ROWS):
        records = [Memory(points.pointer, SINGLE) + (first + row) * width for row in block]
        dots = [Variable(record.each(axes)) for record in records]
        products.add_dots(query, records, dots, range(axes))
        highest = reduce(Lanes.max, (dot.lanes for dot in dots))
        with when((highest >= query[axes]).any()):
            held = found.integer(0)
            for row, dot in zip(block, dots, strict=True):
                found.store_integer(held + 1, first + row)
                query[held + (axes + 1)] = dot.lanes
                held += (dot.lanes >= query[axes]).any().as_index()
            found.store_integer(0, held)


_call_passing, _call_tile = caller(passing), caller(add_rows)


@compiled
def sift(
    rows: MatrixIn,
    nodes: IndexMatrix,
    points: MatrixIn,
    asked: MatrixIn,
    axes: int,
    order_of_metric: int,
    stamp: int,
    passes: int,
    queries: MatrixIn,
    order: IndicesIn,
    bundles: IndexMatrix,
    state: Matrix,
    parameters: FloatsIn,
    visit: int,
    reach: FloatsIn,
    lists: Matrix,
) -> float:
    """Visit the rows that may lie within each query's `reach`, which is a squared distance.

    `asked` is the queries, `packed`. With no `reach`, their states end with their reach so far.
    Any `lists` take each query's rows of highest score, kept as a heap.
    """
    columns, lanes = np.empty((queries.shape[1], LANES)), np.empty((state.shape[1], LANES))
    halves, tile = asked.view(np.float32), np.empty((TILE, rows.shape[1]))
    panels = np.empty((len(bundles), axes + 1 + _WAITING + TILE, LANES), np.float32)
    losses = np.full((len(bundles), LANES, lists.shape[1] - 1), np.inf)  # the scores, negated
    found = np.zeros((len(bundles), 1 + _WAITING + TILE), np.int64)
    known, half = (at(columns), at(lanes), at(parameters)), 0.5 + 2.0**-20  # a bar is rounded too

    def set_bars(bundle: int) -> None:
        for lane in range(LANES):
            query = order[min(bundles[bundle, FIRST] + lane, bundles[bundle, END] - 1)]
            squared = (reach[query] if len(reach) else state[query, -1]) ** (1 / order_of_metric)
            panels[bundle, axes, lane] = -halves[query, axes] - half * squared - _TINY

    def measure(bundle: int) -> None:
        first, end, held = bundles[bundle, FIRST], bundles[bundle, END], found[bundle, 0]
        load(queries, order, first, end, columns)
        load(state, order, first, end, lanes)
        for start in range(0, held, TILE):
            count = min(TILE, held - start)
            for index in range(count):
                row = found[bundle, 1 + start + index]
                for column in range(rows.shape[1]):
                    tile[index, column] = rows[row, column]
            _call_tile(visit, at(tile), count, *known)
        save(state, order, first, end, lanes)
        found[bundle, 0] = 0
        set_bars(bundle)
        for lane in range(end - first if len(lists) else 0):
            heap, listed = losses[bundle, lane], lists[order[first + lane], 1:]
            bar = panels[bundle, axes, lane]
            for index in range(held):
                score = panels[bundle, axes + 1 + index, lane]
                if score >= bar and -score < heap[0]:
                    sink(heap, listed, len(heap), -score, found[bundle, 1 + index])
            # A list is whole if it has room for a row that is out of reach.
            lists[order[first + lane], 0] = stamp if -heap[0] < bar else -1

    for bundle in range(len(bundles)):
        load(
            halves, order, bundles[bundle, FIRST], bundles[bundle, END], panels[bundle, : axes + 1]
        )
        set_bars(bundle)
    slab = max(1, _SLAB_BYTES // points.strides[0] // products.SINGLE_ROWS) * products.SINGLE_ROWS
    first_bundle = 0
    while first_bundle < len(bundles):
        root, end_bundle = bundles[first_bundle, ROOT], first_bundle
        while end_bundle < len(bundles) and bundles[end_bundle, ROOT] == root:
            end_bundle += 1
        for start in range(nodes[root, START], nodes[root, STOP], slab):
            stop = min(start + slab, nodes[root, STOP])
            for bundle in range(first_bundle, end_bundle):
                for row in range(start, stop, TILE):
                    own = at(panels, bundle), at(found, bundle)
                    _call_passing(passes, at(points), row, min(TILE, stop - row), *own)
                    last = min(row + TILE, stop) == nodes[root, STOP]
                    if found[bundle, 0] >= (1 if last else _WAITING):
                        measure(bundle)
        first_bundle = end_bundle
    return 0.0
