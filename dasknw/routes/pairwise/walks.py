"""The ways to visit rows for bundles of queries: all of them, or only boxes that matter.

They know nothing of kernels. They hand tiles to one routine and boxes to another.
"""

import numpy as np

from dasknw.routes.pairwise.bounds import SKIP, WHOLE
from dasknw.routes.pairwise.bounds import judge as judge_box
from dasknw.routes.pairwise.tiles import TILE, add_rows
from dasknw.routes.pairwise.tree import EQUIVALENTS, LEFT, START, STOP
from dasknw.simd.compiler import (
    FloatsIn,
    IndexMatrix,
    IndicesIn,
    Matrix,
    MatrixIn,
    borrowing,
    compiled,
    inlined,
)
from dasknw.simd.lanes import LANES
from dasknw.simd.routines import at, caller, prefetch

FIRST, END, ROOT, LEAF = range(4)  # a bundle's range in the order of queries, group and node
_call_tile, _call_judge = caller(add_rows), caller(judge_box)


@compiled
def bundled(nodes: IndexMatrix, roots: int, size: int) -> IndexMatrix:
    """Cut the leaves of a tree of queries into bundles of up to `size`, in order."""
    bundles = np.empty((nodes[roots - 1, STOP] // size + len(nodes), 4), np.int64)
    leaves, count = np.empty(nodes[roots - 1, STOP], np.int64), 0  # by their first queries
    for node in range(len(nodes)):
        if not nodes[node, LEFT] and nodes[node, START] < nodes[node, STOP]:
            leaves[nodes[node, START]] = node
    for root in range(roots):
        start = nodes[root, START]
        while start < nodes[root, STOP]:
            stop = nodes[leaves[start], STOP]
            for first in range(start, stop, size):
                bundles[count] = first, min(first + size, stop), root, leaves[start]
                count += 1
            start = stop
    return bundles[:count]


@inlined
def load(table: np.ndarray, order: np.ndarray, first: int, end: int, lanes: np.ndarray) -> None:
    for lane in range(LANES):
        query = order[min(first + lane, end - 1)]  # spare lanes repeat the last query
        for column in range(len(lanes)):
            lanes[column, lane] = table[query, column]


@inlined
def save(table: np.ndarray, order: np.ndarray, first: int, end: int, lanes: np.ndarray) -> None:
    for lane in range(end - first):
        for column in range(len(lanes)):
            table[order[first + lane], column] = lanes[column, lane]


@compiled
def scan(
    rows: MatrixIn,
    nodes: IndexMatrix,
    queries: MatrixIn,
    order: IndicesIn,
    bundles: IndexMatrix,
    sums: Matrix,
    parameters: FloatsIn,
    add: int,
    slab: int,
) -> float:
    """Add every row, a slab at a time so that rows stay in cache while bundles go by."""
    columns, lanes = np.empty((queries.shape[1], LANES)), np.empty((sums.shape[1], LANES))
    faults, first_bundle = 0.0, 0
    for end_bundle in range(1, len(bundles) + 1):
        root = bundles[first_bundle, ROOT]
        if end_bundle < len(bundles) and bundles[end_bundle, ROOT] == root:
            continue
        for start in range(nodes[root, START], nodes[root, STOP], slab):
            stop = min(start + slab, nodes[root, STOP])
            for bundle in range(first_bundle, end_bundle):
                first, end = bundles[bundle, FIRST], bundles[bundle, END]
                load(queries, order, first, end, columns)
                load(sums, order, first, end, lanes)
                for row in range(start, stop, TILE):
                    faults += _call_tile(
                        add,
                        at(rows, row),
                        min(TILE, stop - row),
                        at(columns),
                        at(lanes),
                        at(parameters),
                    )
                save(sums, order, first, end, lanes)
                if faults:
                    return faults
        first_bundle = end_bundle
    return faults


@inlined
def sink(keys: np.ndarray, items: np.ndarray, size: int, key: float, item: int) -> None:
    """Replace the top of a heap whose greatest key is first."""
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and keys[child + 1] > keys[child]
        if keys[child] <= key:
            break
        keys[place], items[place] = keys[child], items[child]
        place = child
    keys[place], items[place] = key, item


@inlined
def _rise(keys: np.ndarray, items: np.ndarray, size: int, key: float, item: int) -> None:
    """Add to such a heap."""
    place = size
    while place and keys[(place - 1) // 2] < key:
        parent = (place - 1) // 2
        keys[place], items[place] = keys[parent], items[parent]
        place = parent
    keys[place], items[place] = key, item


@borrowing
def _expect_children(nodes: np.ndarray, boxes: np.ndarray, node: int) -> None:
    """Start to load them. For queries that lie apart, each level of a tree is a wait for memory."""
    for child in range(nodes[node, LEFT], nodes[node, LEFT] + 2):
        prefetch(at(nodes, child))
        prefetch(at(boxes, child))


@compiled
def descend(
    rows: MatrixIn,
    nodes: IndexMatrix,
    boxes: MatrixIn,
    queries: MatrixIn,
    order: IndicesIn,
    bundles: IndexMatrix,
    state: Matrix,
    parameters: FloatsIn,
    visit: int,
    judge: int,
    equivalents: int,
) -> float:
    """Open the most urgent box first, so that each query knows its mass before it skips any."""
    columns, lanes = np.empty((queries.shape[1], LANES)), np.empty((state.shape[1], LANES))
    urgency, waiting = np.empty(len(nodes)), np.empty(len(nodes), np.int64)
    bundle_at, lanes_at, settings = at(columns), at(lanes), at(parameters)
    for bundle in range(len(bundles)):
        first, end = bundles[bundle, FIRST], bundles[bundle, END]
        load(queries, order, first, end, columns)
        load(state, order, first, end, lanes)
        size, urgency[0], waiting[0] = 1, 0.0, bundles[bundle, ROOT]
        while size:
            node, verdict = waiting[0], urgency[0]
            size -= 1
            sink(urgency, waiting, size, urgency[size], waiting[size])
            start, stop, left = nodes[node, START], nodes[node, STOP], nodes[node, LEFT]
            if verdict == WHOLE and nodes[node, EQUIVALENTS]:
                start, stop = nodes[node, EQUIVALENTS], nodes[node, EQUIVALENTS] + equivalents
            elif left and verdict != WHOLE:
                for child in range(left, left + 2):
                    verdict = _call_judge(judge, at(boxes, child), bundle_at, lanes_at, settings)
                    if verdict == SKIP:
                        continue
                    _rise(urgency, waiting, size, verdict, child)
                    size += 1
                    _expect_children(nodes, boxes, child)
                continue
            # The queries have learnt more since the box was queued.
            if _call_judge(judge, at(boxes, node), bundle_at, lanes_at, settings) == SKIP:
                continue
            for row in range(start, stop, TILE):
                count = min(TILE, stop - row)
                if _call_tile(visit, at(rows, row), count, bundle_at, lanes_at, settings):
                    return 1.0
        save(state, order, first, end, lanes)
    return 0.0


@compiled
def dive(
    rows: MatrixIn,
    nodes: IndexMatrix,
    boxes: MatrixIn,
    queries: MatrixIn,
    order: IndicesIn,
    bundles: IndexMatrix,
    state: Matrix,
    parameters: FloatsIn,
    visit: int,
    judge: int,
    equivalents: int,
    learns: bool,
) -> float:
    """Go depth first, into the more urgent child first. That costs less than a queue does.

    If the queries `learn` from the rows that they meet, a box that has waited is judged again.
    """
    columns, lanes = np.empty((queries.shape[1], LANES)), np.empty((state.shape[1], LANES))
    verdicts, waiting = np.empty(len(nodes)), np.empty(len(nodes), np.uint64)
    known = at(columns), at(lanes), at(parameters)
    for bundle in range(len(bundles)):
        first, end = bundles[bundle, FIRST], bundles[bundle, END]
        load(queries, order, first, end, columns)
        load(state, order, first, end, lanes)
        size, verdicts[0], waiting[0] = np.uint64(1), 0.0, bundles[bundle, ROOT]
        while size:
            size -= np.uint64(1)
            node, verdict = waiting[size], verdicts[size]
            if learns:
                verdict = _call_judge(judge, at(boxes, np.int64(node)), *known)
            while SKIP < verdict < WHOLE and nodes[node, LEFT]:
                left = nodes[node, LEFT]
                for child in range(left, left + 2):
                    _expect_children(nodes, boxes, child)
                low = _call_judge(judge, at(boxes, left), *known)
                high = _call_judge(judge, at(boxes, left + 1), *known)
                node, verdict = np.uint64(left + (high > low)), max(low, high)
                waiting[size], verdicts[size] = left + (high <= low), min(low, high)
                size += np.uint64(min(low, high) > SKIP)
            start, stop = nodes[node, START], nodes[node, STOP]
            if verdict == WHOLE and nodes[node, EQUIVALENTS]:
                start, stop = nodes[node, EQUIVALENTS], nodes[node, EQUIVALENTS] + equivalents
            while verdict > SKIP and start < stop:
                if _call_tile(visit, at(rows, start), min(TILE, stop - start), *known):
                    return 1.0
                start += TILE
                if learns and start < stop:
                    verdict = _call_judge(judge, at(boxes, np.int64(node)), *known)
        save(state, order, first, end, lanes)
    return 0.0
