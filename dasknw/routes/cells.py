"""The cells route: sums for queries from a summary, with a bound on each query's error.

The Gaussian is a product over axes, and so are category factors. So the moments of source cells
are carried to a target cell one key column at a time. Targets are taken in sorted order, and
share the work on the leading columns that they have in common. The error bound rides along.
"""

import math
from typing import Annotated, NamedTuple

import numba
import numpy as np

from dasknw.model.encoding import Queries
from dasknw.model.fit import Fit
from dasknw.model.shape import Shape
from dasknw.model.sums import MASS, SHIFT, SLACK, SQUARE_SLACK, Sums
from dasknw.routes import cell_tiles
from dasknw.routes.compiler import (
    FloatsIn,
    IndexMatrix,
    IndicesIn,
    Matrix,
    MatrixIn,
    compiled,
    inlined,
)
from dasknw.routes.distinct import distinct, within
from dasknw.routes.grid import FARTHEST_CELL, Grid, translations
from dasknw.routes.lanes import LANES
from dasknw.routes.pairs import Summer
from dasknw.routes.routines import at, call, routine
from dasknw.routes.summary import Summary
from dasknw.routes.tree import grouped

Tables = Annotated[np.ndarray, numba.float64[:, :, ::1]]
# A row of `levels` for each key column: how it weighs, and the range of its streams.
KIND, FACTOR, REACH, FIRST, END = range(5)
CATEGORY, ORDINAL, AXIS = range(3)
# A stream is one polynomial being carried: where it comes from, and by which matrices.
PARENT, TABLE = range(2)
# Each carried cell ends with bounds on the size and on the error of its sums, for w and for w^2.
_BOUNDS = 4


class Stream(NamedTuple):
    channel: int
    power: int  # of the kernel
    degrees: tuple[int, ...]  # of the monomial, along the axes done so far


def streams(shape: Shape) -> list[list[Stream]]:
    """List the streams after each axis. The last list matches the shape's terms."""
    axes = range(shape.layout.axes)
    final = [
        Stream(term.channel, 1 + (term.factor == "square"), tuple(map(term.monomial.count, axes)))
        for term in shape.terms
    ]
    return [
        list(dict.fromkeys(s._replace(degrees=s.degrees[: axis + 1]) for s in final))
        for axis in axes
    ]


def radius(fit: Fit) -> float:
    """Return the bandwidths past which all rows together weigh far less than the leeway of one."""
    rows = 2.0 ** math.ceil(math.log2(max(fit.encoder.profile.rows, 2)))
    return math.sqrt(2 * math.log(100 * rows * 10.0**fit.shape.order / fit.leeway))


def reach(fit: Fit, mass: float) -> float:
    """Return the bandwidths past which no row matters to a strict sum of at least this mass."""
    if not mass > 1e-20:
        return math.inf
    weight = fit.spread.weight[0].sum() / fit.encoder.frame.weight_unit
    growth = 20.0**fit.shape.order
    return math.sqrt(2 * math.log(max(weight / mass, 1) * growth * 100 / fit.strict().leeway))


def reaches(fit: Fit, grid: Grid) -> list[int]:
    return [
        math.ceil(radius(fit) * h / width) for h, width in zip(fit.widths, grid.widths, strict=True)
    ]


def sums_from(fit: Fit, summary: Summary, queries: Queries) -> Sums:
    layout, grid = fit.layout, summary.grid
    sums = Sums.empty(fit.shape, len(queries.rows))
    if not len(queries.live):
        return sums
    everyone = len(queries.live) == len(queries.rows)
    points = queries.rows if everyone else queries.rows[queries.live]
    cells, targets = distinct(points, grid.key_columns(layout), grid.key_widths(layout))
    ranking = np.lexsort(targets.T[::-1])
    order, counts = grouped(np.argsort(ranking)[cells], len(targets))
    order = order if everyone else queries.live[order]
    if len(summary.keys):
        _from_moments(fit, summary, targets[ranking], counts, queries.rows, order, sums.values)
        # `beyond` has charged each query for the loose rows that are out of its reach.
        centres = (targets[ranking, -layout.axes :] + 0.5) * grid.widths
        near = within(centres, summary.loose, radius(fit) * fit.widths + grid.widths)
        order = order[np.repeat(near, counts)]
    # The order of cells keeps neighbours together, which is all that packs need.
    pairs = Summer(fit, "pruned", queries, sums, order)
    pairs.add(summary.loose)
    return pairs.state


def _from_moments(
    fit: Fit,
    summary: Summary,
    targets: np.ndarray,
    counts: np.ndarray,
    points: np.ndarray,
    order: np.ndarray,
    sums: np.ndarray,
) -> None:
    layout, grid, keys = fit.layout, summary.grid, summary.keys
    factors = [0.0] * layout.grouped + fit.factors
    kinds = [CATEGORY] * (layout.grouped + layout.categories) + [ORDINAL] * layout.ordinals
    levels = [
        (kind, factor, math.inf if factor else 0, 0, 0)
        for kind, factor in zip(kinds, factors, strict=True)
    ]
    links: list[tuple[int, int]] = []
    tables: list[tuple] = []
    spans, before = reaches(fit, grid), None
    for axis, carried in enumerate(streams(fit.shape)):
        levels.append((AXIS, 0, spans[axis], len(links), len(links) + len(carried)))
        needed = list(dict.fromkeys((stream.power, stream.degrees[-1]) for stream in carried))
        for stream in carried:
            parent = (
                before.index(stream._replace(degrees=stream.degrees[:-1]))
                if before
                else stream.channel
            )
            links.append((parent, len(tables) + needed.index((stream.power, stream.degrees[-1]))))
        width = grid.widths[axis] / fit.widths[axis]
        tables += [
            (axis, p, *translations(grid.order, width, max(spans), p, degree))
            for p, degree in needed
        ]
        before = carried
    matrices = np.array([matrix.reshape(len(matrix), -1) for _, _, matrix, _ in tables])
    limits = np.zeros((layout.axes, 2 * max(spans) + 1, _BOUNDS))
    for axis, power, _, found in tables:
        span = limits[axis, :, 2 * power - 2 : 2 * power]
        np.maximum(span, found, out=span)

    # Rank source cells by each tail of their keys: those with equal tails are carried to one place.
    ranks = np.zeros((keys.shape[1] + 1, len(keys)), np.int64)
    for level in reversed(range(keys.shape[1])):
        first = np.unique(keys[:, level], return_inverse=True)[1]
        ranks[level] = np.unique(first * len(keys) + ranks[level + 1], return_inverse=True)[1]
    size = grid.order**layout.axes
    weights = np.zeros((len(keys), _BOUNDS))
    weights[:, 0] = summary.moments[:, 0]
    weights[:, 2] = summary.moments[:, (layout.channels - 1) * size] * layout.squares
    cut, loose = radius(fit), summary.loose[:, layout.keys :].sum(axis=0)
    totals = weights.sum(axis=0)[::2] + np.array([loose[0], loose[-1] * layout.squares])
    beyond = totals * np.exp(-cut * cut * np.array([0.5, 1])) * cut**fit.shape.order
    _carry(
        summary.moments, weights, keys, ranks, np.argsort(ranks[0]),
        np.array(levels, float), np.array(links), matrices, limits, beyond,
        targets, counts, points, order, np.array(grid.widths), sums, size,
        routine(cell_tiles.translate, layout.axes, grid.order),
        routine(cell_tiles.evaluate, layout.axes, grid.order),
    )  # fmt: skip


@inlined
def _first_from(keys: np.ndarray, members: np.ndarray, count: int, level: int, least: float) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[members[middle], level] < least else (low, middle)
    return low


@inlined
def _destinations(
    ranks: np.ndarray,
    members: np.ndarray,
    start: int,
    stop: int,
    slots: np.ndarray,
    out: np.ndarray,
) -> int:
    """Give each distinct rank among these cells a slot, in order, and one of its cells in `out`."""
    low, high = len(slots), -1
    for index in range(start, stop):
        low, high = min(low, ranks[members[index]]), max(high, ranks[members[index]])
    slots[low : high + 1] = -1
    for index in range(start, stop):
        slots[ranks[members[index]]] = members[index]
    count = 0
    for rank in range(low, high + 1):
        if slots[rank] >= 0:
            out[count], slots[rank] = slots[rank], count
            count += 1
    return count


@compiled
def _carry(
    moments: MatrixIn,
    weights: Matrix,
    keys: MatrixIn,
    ranks: IndexMatrix,
    sorted_cells: IndicesIn,
    levels: MatrixIn,
    links: IndexMatrix,
    matrices: Tables,
    limits: Tables,
    beyond: FloatsIn,
    targets: MatrixIn,
    counts: IndicesIn,
    points: MatrixIn,
    order: IndicesIn,
    widths: FloatsIn,
    sums: Matrix,
    size: int,
    translate: int,
    evaluate: int,
) -> None:
    depth, axes, middle = len(levels), len(widths), limits.shape[1] // 2
    # Layer l holds sums over the first l key columns, each filed under one of its source cells.
    members, sizes = np.empty((depth + 1, len(keys)), np.int64), np.zeros(depth + 1, np.int64)
    sizes[0], slots = len(keys), np.empty(len(keys), np.int64)
    for index in range(len(keys)):
        members[0, index] = sorted_cells[index]
    layers = [np.empty((0, 0)) for _ in range(depth + 1)]
    local, values = np.empty((axes, LANES)), np.empty(LANES)
    stop = 0
    for target in range(len(targets)):
        shared = 0
        while target and targets[target, shared] == targets[target - 1, shared]:
            shared += 1
        for level in range(shared, depth):
            key, span, kind = targets[target, level], levels[level, REACH], levels[level, KIND]
            first, end = int(levels[level, FIRST]), int(levels[level, END])
            low = _first_from(keys, members[level], sizes[level], level, key - span)
            high = _first_from(
                keys, members[level], sizes[level], level, np.nextafter(key + span, np.inf)
            )
            if kind == AXIS and not abs(key) < FARTHEST_CELL / 2:
                high = low
            count = sizes[level + 1] = _destinations(
                ranks[level + 1], members[level], low, high, slots, members[level + 1]
            )
            length = (end - first) * size if kind == AXIS else moments.shape[1]
            if len(layers[level + 1]) < count:
                layers[level + 1] = np.empty((2 * count, length + _BOUNDS))
            source, layer = layers[level], layers[level + 1]
            layer[:count] = 0
            for index in range(low, high):
                cell = members[level, index]
                out, offset = layer[slots[ranks[level + 1, cell]]], keys[cell, level] - key
                carried = source[index, -_BOUNDS:] if level else weights[cell]
                if kind != AXIS:
                    factor = levels[level, FACTOR] ** (
                        abs(offset) if kind == ORDINAL else 1.0 * (offset != 0)
                    )
                    squares = length - size if beyond[1] else length  # where the channel w^2 starts
                    for i in range(np.uint64(length)):
                        out[i] += (source[index, i] if level else moments[cell, i]) * (
                            factor if i < squares else factor * factor
                        )
                    for i in range(_BOUNDS):
                        out[length + i] += carried[i] * (factor if i < 2 else factor * factor)
                    continue
                address, step = (
                    at(source, index) if level else at(moments, cell),
                    middle + int(offset),
                )
                for stream in range(first, end):
                    matrix = at(matrices[links[stream, TABLE]], step)
                    call(
                        translate,
                        address + 8 * size * links[stream, PARENT],
                        matrix,
                        at(out, (stream - first) * size),
                        0,
                        0,
                    )
                limit = limits[level - depth + axes, step]
                for i in range(0, _BOUNDS, 2):
                    out[length + i] += carried[i] * limit[i]
                    out[length + i + 1] += (
                        carried[i + 1] * (limit[i] + limit[i + 1]) + carried[i] * limit[i + 1]
                    )

        start, stop, layer = stop, stop + counts[target], layers[depth]
        vouched = True
        for axis in range(axes):
            vouched &= abs(targets[target, depth - axes + axis]) < FARTHEST_CELL / 2
        for index in range(start, stop):
            query = order[index]
            sums[query, SHIFT] = 0.0
            sums[query, SLACK] = (
                beyond[0] + (layer[0, -3] if sizes[depth] else 0.0) if vouched else 1e300
            )
            sums[query, SQUARE_SLACK] = beyond[1] + (layer[0, -1] if sizes[depth] else 0.0)
        for first in range(start, stop * sizes[depth], LANES):
            for axis in range(axes):
                centre, scale = (
                    (targets[target, depth - axes + axis] + 0.5) * widths[axis],
                    2 / widths[axis],
                )
                for lane in range(LANES):
                    local[axis, lane] = (
                        points[order[min(first + lane, stop - 1)], axis] - centre
                    ) * scale
            for term in range(sums.shape[1] - MASS):
                call(evaluate, at(layer[0], term * size), at(local), at(values), 0, 0)
                for lane in range(min(LANES, stop - first)):
                    sums[order[first + lane], MASS + term] = values[lane]
