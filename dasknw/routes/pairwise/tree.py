"""A k-d tree over some rows: one batch of them, or all that there are."""

import math
from typing import NamedTuple

import numpy as np

from dasknw.model.fit import Fit
from dasknw.routes.distinct import grouped
from dasknw.routes.pairwise import zorder
from dasknw.simd.compiler import (
    IndexMatrix,
    Indices,
    IndicesIn,
    Matrix,
    MatrixIn,
    compiled,
    inlined,
)

START, STOP, LEFT, EQUIVALENTS = range(4)  # a node's rows, then its first child and source, or 0
_PROBES = 12  # rows that choose each split
_SORTED_ROWS, _SORTED_COLUMNS = 8192, 8  # from and up to which a Z-order makes the first splits


class Tree(NamedTuple):
    rows: np.ndarray
    nodes: np.ndarray  # node g is the root of group g; children follow their parents, in pairs
    boxes: np.ndarray  # for each node: lows, highs, totals of w and of any magnitudes, and rows


def ordered(
    fit: Fit, rows: np.ndarray, positions: np.ndarray, leaf: int, multiple: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return these positions in tree order, and nodes. Most leaves hold a `multiple` of rows."""
    layout, groups = fit.layout, fit.encoder.scale.centres.shape[1]
    if len(positions) <= leaf and not layout.grouped:
        return positions, np.array([[0, len(positions), 0, 0]])
    counts = np.array([len(positions)])
    if layout.grouped:
        group = rows[positions, layout.group].astype(np.int64)
        order, counts = grouped(group, groups, 0)
        positions = positions[order]
    stretch, codes = _stretch(fit), np.empty(0, np.int64)
    if len(positions) > max(_SORTED_ROWS, leaf) and 0 < len(stretch) <= _SORTED_COLUMNS:
        positions, codes = zorder.sort(rows, positions, counts, stretch)
    else:
        positions = positions.copy()
    return positions, _split(rows, positions, codes, counts, stretch, leaf, multiple)


def _stretch(fit: Fit) -> np.ndarray:
    """Return, to choose splits, what a unit of each boxed column is worth, and the most units."""
    layout = fit.layout
    stretch = [(1 / width, math.inf) for width in fit.encoder.geometry.widths[: layout.axes]]
    stretch += [(0.0, 0.0)] * (layout.coordinates - layout.axes)
    for index, log in enumerate(fit.log_factors):
        # Rows can be skipped at 7 bandwidths, or at a factor of e^-25. All labels are 1 apart.
        most = 1 if index < layout.categories else math.inf
        stretch.append((min(-log * math.log(2), 700) * 7 / 25, most))
    stretch += [(1e-300, math.inf), (0.0, 0.0)] * layout.past_only  # the last resort
    return np.array(stretch).reshape(-1, 2)


def grow(fit: Fit, rows: np.ndarray, leaf: int) -> Tree:
    order, nodes = ordered(fit, rows, np.arange(len(rows)), leaf)
    rows = _gathered(rows, order, np.empty_like(rows))
    layout = fit.layout
    totalled = [
        layout.channels.index(channel) for channel in layout.bounded if channel.weights == 1
    ]
    return Tree(rows, nodes, boxes_of(rows, nodes, layout.boxed, layout.keys + np.array(totalled)))


@compiled
def _gathered(rows: MatrixIn, order: IndicesIn, out: Matrix) -> Matrix:
    """As `take`, but with many rows on their way from memory at once."""
    for first in range(0, len(order), 64):
        span = range(np.uint64(first), np.uint64(min(first + 64, len(order))))
        for column in range(np.uint64(rows.shape[1])):
            for index in span:
                out[index, column] = rows[np.uint64(order[index]), column]
    return out


@inlined
def _cut(
    rows: np.ndarray, order: np.ndarray, start: int, stop: int, step: int, stretch: np.ndarray
) -> tuple[int, float]:
    """Return the widest column of every `step`-th row, or -1, and a value that divides them."""
    widest, best, pivot = -1, 0.0, 0.0
    for column in range(len(stretch)):
        low, high, total, count = np.inf, -np.inf, 0.0, 0
        for index in range(start, stop, step):
            x = rows[order[index], column]
            low, high, total, count = min(low, x), max(high, x), total + x, count + 1
        extent = min(high - low, stretch[column, 1]) * stretch[column, 0]
        if extent > best:
            widest, best = column, extent
            pivot = total / count if low < total / count <= high else high
    return widest, pivot


@inlined
def _rounded(
    rows: np.ndarray,
    order: np.ndarray,
    column: int,
    start: int,
    middle: int,
    stop: int,
    multiple: int,
) -> int:
    """Move the rows nearest to a split across it, until those below it fill whole bundles."""
    cut = start + max((middle - start + multiple // 2) // multiple, 1) * multiple
    cut -= multiple * (cut >= stop)
    while middle != cut:
        up = middle < cut
        edge, sign = (middle, 1.0) if up else (middle - 1, -1.0)
        nearest, least = edge, np.inf
        for index in range(middle if up else start, stop if up else middle):
            if sign * rows[order[index], column] < least:
                nearest, least = index, sign * rows[order[index], column]
        order[edge], order[nearest] = order[nearest], order[edge]
        middle += 1 if up else -1
    return cut


@inlined
def _first_above(codes: np.ndarray, start: int, stop: int) -> int:
    """Return where the highest bit that differs among these sorted codes turns to 1."""
    differing = codes[start] ^ codes[stop - 1]
    first, size = np.uint64(start), np.uint64(stop - start)
    while size > 1:
        half = size >> np.uint64(1)
        middle = codes[first + half]
        first += half * np.uint64(middle ^ codes[start] < middle ^ codes[start] ^ differing)
        size -= half
    return int(np.int64(first)) + 1


@inlined
def _partition(
    rows: np.ndarray,
    order: np.ndarray,
    above: np.ndarray,
    start: int,
    stop: int,
    stretch: np.ndarray,
    multiple: int,
) -> int:
    """Divide the rows along their widest column, and return where. Return 0 if all are alike."""
    column, pivot = _cut(rows, order, start, stop, max(1, (stop - start) // _PROBES), stretch)
    if column < 0:
        column, pivot = _cut(rows, order, start, stop, np.int64(1), stretch)
    if column < 0:
        return 0
    # Writing to both sides and advancing one avoids a branch that could not be predicted.
    middle, high = np.uint64(start), np.uint64(0)
    for index in range(np.uint64(start), np.uint64(stop)):
        order[middle] = above[high] = row = order[index]
        below = np.uint64(rows[np.uint64(row), np.uint64(column)] < pivot)
        middle += below
        high += np.uint64(1) - below
    for index in range(high):
        order[middle + index] = above[index]
    return _rounded(rows, order, column, start, np.int64(middle), stop, multiple)


@compiled
def _split(
    rows: MatrixIn,
    order: Indices,
    codes: IndicesIn,
    counts: IndicesIn,
    stretch: MatrixIn,
    leaf: int,
    multiple: int,
) -> IndexMatrix:
    nodes = np.empty((len(counts) + 2 * len(order), 4), np.int64)  # untouched pages cost nothing
    waiting, above = np.empty(len(counts) + len(order), np.int64), np.empty(len(order), np.int64)
    used, start = len(counts), 0
    for root in range(used):
        nodes[root, START], nodes[root, STOP], waiting[root] = start, start + counts[root], root
        start += counts[root]
    depth, coded = used, 32 * (multiple - 1)  # codes know no multiples, so they stop early
    while depth:
        depth -= 1
        node = waiting[depth]
        start, stop = nodes[node, START], nodes[node, STOP]
        nodes[node, LEFT] = nodes[node, EQUIVALENTS] = 0
        if stop - start <= leaf:
            continue
        if len(codes) and stop - start > coded and codes[start] != codes[stop - 1]:
            cut = _first_above(codes, start, stop)
        else:
            cut = _partition(rows, order, above, start, stop, stretch, multiple)
        if not cut:
            continue
        nodes[node, LEFT] = used
        nodes[used, START], nodes[used, STOP] = start, cut
        nodes[used + 1, START], nodes[used + 1, STOP] = cut, stop
        waiting[depth], waiting[depth + 1] = used + 1, used
        used, depth = used + 2, depth + 2
    return nodes[:used]


@compiled
def boxes_of(rows: MatrixIn, nodes: IndexMatrix, boxed: int, totalled: IndicesIn) -> Matrix:
    boxes = np.empty((len(nodes), 2 * boxed + len(totalled) + 1))
    for node in range(len(nodes) - 1, -1, -1):
        left, boxes[node, -1] = nodes[node, LEFT], nodes[node, STOP] - nodes[node, START]
        span = range(np.uint64(nodes[node, START]), np.uint64(nodes[node, STOP]))
        for column in range(boxed):
            if left:
                low = min(boxes[left, column], boxes[left + 1, column])
                high = max(boxes[left, boxed + column], boxes[left + 1, boxed + column])
            else:
                low, high = np.inf, -np.inf
                for row in span:
                    low, high = min(low, rows[row, column]), max(high, rows[row, column])
            boxes[node, column], boxes[node, boxed + column] = low, high
        for index, column in enumerate(totalled):
            place, total = 2 * boxed + index, 0.0
            if left:
                total = boxes[left, place] + boxes[left + 1, place]
            else:
                for row in span:
                    total += rows[row, np.uint64(column)]
            boxes[node, place] = total
    return boxes
