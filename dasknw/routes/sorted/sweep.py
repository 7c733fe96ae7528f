"""Sums sorted queries over sorted rows, with a tree of moments for long stretches of rows.

Seen from a run of adjacent queries, the rows in one piece of the kernel are a range that slides.
A pivot that all those ranges share cuts each in two. The near parts grow from one query to the
next, and the far parts grow in the opposite order, so that no row is ever taken out of a sum.
"""

from typing import NamedTuple

import numpy as np

from dasknw.model.sums import NO_SHIFT, SHIFT
from dasknw.routes.sorted import moments
from dasknw.routes.sorted.order import Keys, copy_row
from dasknw.routes.sorted.pieces import SIGN
from dasknw.routes.sorted.search import end_of_past, start_of_piece
from dasknw.simd.compiler import (
    FloatsIn,
    IndicesIn,
    Matrix,
    MatrixIn,
    borrowing,
    compiled,
)
from dasknw.simd.routines import at, caller

LEAF = 64  # rows
RUN = 256  # queries at most, so that rounding cannot build up and they stay in cache
# What a run holds of each query: three addresses, the bytes of a table, and where its pieces start.
QUERY, SUMS, TABLES, STRIDE, CUTS = range(5)
_add_rows, _add_state = caller(moments.add_rows), caller(moments.add_state)
_add_to_sums = caller(moments.add_to_sums)


class Tree(NamedTuple):
    """Sorted rows, and the moments of each aligned stretch of LEAF * 2^level of them.

    The nodes lie level by level: first as queries to their right see them, then from the left.
    """

    rows: MatrixIn
    nodes: MatrixIn  # (sides * 2 * leaves, state)


class Code(NamedTuple):
    """The routines of `moments`, and their parameters."""

    add_rows: int
    add_state: int
    add_to_sums: int
    parameters: FloatsIn


@compiled
def grow(rows: MatrixIn, nodes: Matrix, side: int, code: Code) -> None:
    """Fill in one side's nodes, from zeros. Those that span two groups are never used."""
    count, size, parameters = (len(rows) - 1) // LEAF, LEAF, at(code.parameters)
    node = child = 2 * count * side
    while count:
        for first in range(0, count * size, size):
            anchor = first if side else first + size - 1
            nodes[node, 0] = rows[anchor, 0]
            if size == LEAF:
                leaf = at(rows, anchor), at(rows, first), LEAF
                _add_rows(code.add_rows, at(nodes, node), *leaf, parameters)
            else:
                left = child + 2 * (first // size)
                _add_state(code.add_state, at(nodes, node), at(nodes, left), parameters)
                _add_state(code.add_state, at(nodes, node), at(nodes, left + 1), parameters)
            node += 1
        child, count, size = node - count, count // 2, 2 * size


@borrowing
def _add_stretch(
    tree: Tree, code: Code, state: np.uint64, anchor: np.uint64, low: int, high: int, side: int
) -> None:
    """Add the rows from `low` to `high`, as the fewest nodes and the rows beyond those."""
    rows, parameters = tree.rows, at(code.parameters)
    first, last, count = (low + LEAF - 1) // LEAF, high // LEAF, (len(rows) - 1) // LEAF
    _add_rows(code.add_rows, state, anchor, at(rows, low), first * LEAF - low, parameters)
    _add_rows(code.add_rows, state, anchor, at(rows, last * LEAF), high - last * LEAF, parameters)
    level = 2 * count * side
    while first < last:
        if first & 1:
            _add_state(code.add_state, state, at(tree.nodes, level + first), parameters)
        if last & 1:
            _add_state(code.add_state, state, at(tree.nodes, level + last - 1), parameters)
        first, last, level, count = (first + 1) >> 1, last >> 1, level + count, count >> 1


@borrowing
def _extend(
    tree: Tree,
    code: Code,
    state: np.ndarray,
    run: np.ndarray,
    piece: int,
    side: int,
    pivot: int,
    end: int,
    first: int,
    stop: int,
) -> None:
    """For each of these queries in turn, add the rows between the pivot and its column `end`."""
    rows, parameters, own, edge = tree.rows, at(code.parameters), at(state), pivot
    for query in range(first, stop, 1 if stop > first else -1):
        cut = run[query, end]
        if cut != edge:
            nearest = min(cut, pivot) if side else max(cut, pivot) - 1
            if edge == pivot:
                for place in range(len(state)):
                    state[place] = 0
                state[0] = rows[nearest, 0]
            anchor, low, high, edge = at(rows, nearest), min(cut, edge), max(cut, edge), cut
            if high - low < 2 * LEAF:
                _add_rows(code.add_rows, own, anchor, at(rows, low), high - low, parameters)
            else:
                _add_stretch(tree, code, own, anchor, low, high, side)
        if edge != pivot:
            asked, sums = np.uint64(run[query, QUERY]), np.uint64(run[query, SUMS])
            table = np.uint64(run[query, TABLES] + piece * run[query, STRIDE])
            _add_to_sums(code.add_to_sums, own, asked, sums, table, parameters)


@borrowing
def _slide(
    tree: Tree,
    code: Code,
    state: np.ndarray,
    run: np.ndarray,
    count: int,
    piece: int,
    side: int,
) -> None:
    """Add one piece to the sums of a run of queries. `side` is 1 if it lies to their right."""
    # Queries are taken in the direction `step`, in which both ends of their ranges advance.
    step, near, far = 1 - 2 * side, CUTS + piece + 1 - side, CUTS + piece + side
    first = last = (count - 1) * side
    for _ in range(count):
        after = last + step
        shares_pivot = (
            0 <= after < count
            and step * (run[first, near] - run[after, far]) >= 0
            and step * (run[after, far] - run[last, far]) >= 0
            and step * (run[after, near] - run[last, near]) >= 0
        )
        if not shares_pivot:
            pivot = run[last, far]
            if run[first, far] != pivot:
                _extend(tree, code, state, run, piece, side, pivot, far, last, first - step)
            _extend(tree, code, state, run, piece, side, pivot, near, first, after)
            first = after
        last = after


@compiled
def sweep(
    tree: Tree,
    code: Code,
    starts: IndicesIn,
    first_group: int,
    keys: Keys,
    queries: MatrixIn,
    order: IndicesIn,
    edges: MatrixIn,
    tables: MatrixIn,
    width: float,
    window: int,
    sums: Matrix,
    spans: Matrix,
) -> None:
    """Sum these queries. `window` is the first of their columns that neighbours set, or -1.

    If `spans` has rows, each query's gets the range of rows that it saw, and how far they reach.
    """
    rows, pieces = tree.rows, edges.shape[1] - 1
    run, state = np.zeros((RUN, CUTS + pieces + 1), np.int64), np.zeros(tree.nodes.shape[1])
    # A run's queries lie far apart in memory. Copying them all at once overlaps the waits.
    asked, found = np.empty((RUN, queries.shape[1])), np.empty((RUN, sums.shape[1]))
    past = 0
    for first in range(0, len(order), RUN):
        count = min(RUN, len(order) - first)
        for index in range(count):
            copy_row(queries, order[first + index], asked, index)
        found[:] = 0
        for index in range(count):
            group = int(asked[index, keys.group]) - first_group if keys.group >= 0 else 0
            start, stop, place = starts[group], starts[group + 1], asked[index, 0]
            if keys.time >= 0:
                now = keys.time, asked[index, keys.time], asked[index, keys.time + 1]
                stop = past = end_of_past(rows, start, stop, past, now)
            stretch = asked[index, window] if window >= 0 else 1.0
            flat = int(asked[index, window + 1]) if window >= 0 else 0
            found[index, SHIFT] = NO_SHIFT
            run[index, QUERY], run[index, SUMS] = at(asked, index), at(found, index)
            run[index, TABLES], run[index, STRIDE] = at(tables, flat * pieces), tables.strides[0]
            for cut in range(pieces + 1):
                edge, hint = edges[flat, cut], run[index - 1, CUTS + cut]
                if window >= 0 and cut == pieces and index:  # both ends of k neighbours move alike
                    hint += run[index, CUTS] - run[index - 1, CUTS]
                if abs(edge) < np.inf:
                    sought = place, width, stretch, edge
                    run[index, CUTS + cut] = start_of_piece(rows, start, stop, hint, sought)
                else:
                    run[index, CUTS + cut] = start if edge < 0 else stop
            if len(spans):
                query, low, high = order[first + index], run[index, CUTS], run[index, CUTS + pieces]
                spans[query, 0], spans[query, 1] = low, high
                spans[query, 2] = max(place - rows[low, 0], rows[high - 1, 0] - place) / width
        for piece in range(pieces):
            _slide(tree, code, state, run, count, piece, int(tables[piece, SIGN] >= 0))
        for index in range(count):
            copy_row(found, index, sums, order[first + index])
