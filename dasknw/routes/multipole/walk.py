"""Brings boxes of rows to boxes of queries, each through a grid of nodes if that is exact enough.

A grid in a box of rows holds equivalent sources. The nodes of a grid in a box of queries are
summed as queries are, and their sums are then interpolated. So all weighing is done by the
pairwise routes' tiles, and this knows nothing of terms.
"""

import math
from typing import NamedTuple

import numpy as np

from dasknw.model.signature import KernelSignature
from dasknw.model.sums import MASS, NO_SHIFT, SHIFT
from dasknw.routes.multipole import boxes, errors
from dasknw.routes.multipole.boxes import LONGEST, Boxes
from dasknw.routes.multipole.chart import embed_nodes
from dasknw.routes.multipole.errors import NONE, Accuracy
from dasknw.routes.multipole.sources import Sources
from dasknw.routes.pairwise import chebyshev, equivalents, tiles
from dasknw.routes.pairwise.chebyshev import Grid, Spreader
from dasknw.routes.pairwise.tree import LEFT, START, STOP
from dasknw.simd.compiler import (
    Floats,
    FloatsIn,
    IndexMatrix,
    IndicesIn,
    Matrix,
    borrowing,
    compiled,
)
from dasknw.simd.lanes import INTEGER, LANES, Index, Memory, Variable, constant
from dasknw.simd.routines import at, caller


class Bundles(NamedTuple):
    """Queries or nodes, eight at a time. A row of each array is one bundle's (columns, LANES)."""

    columns: Matrix
    sums: Matrix


class Tools(NamedTuple):
    """Routines, and the room that they work in."""

    parameters: FloatsIn
    add_touching: int
    add_rows: int  # for rows that lie on no query
    add_precisely: int  # a grid's weights have both signs, which magnifies errors in K
    interpolate: int
    powers: IndicesIn  # of 2^shift, in each term
    spreader: Spreader
    grids: Bundles  # the nodes in a box of queries: for each step, as many as the highest needs
    nodes: Matrix  # (most nodes, keys): those of one grid
    values: Matrix  # (most nodes, 1 + terms): their sums
    pool: Matrix  # equivalent sources that were made lately
    slots: IndexMatrix  # (boxes + 1, steps): where they are in it. Last, its start and its end
    most: Floats  # (bounded channels,): see `errors.weigh`
    sizes: Floats  # (axes,)


def interpolate(
    signature: KernelSignature,
    axes: int,
    points: Memory,
    orders: Memory,
    lines: Memory,
    values: Memory,
    sums: Memory,
) -> None:
    """Add to a bundle's sums those of a grid's nodes, which share one shift."""
    totals = [Variable(constant(0)) for _ in signature.terms]
    factor = Memory.scratch(tiles.EXP_ROWS * LANES)
    with chebyshev.each_node([points[a] for a in range(axes)], orders, lines) as (node, *factors):
        own, share = values + node * (MASS + len(totals)), factors[0] * factors[1]
        for index, total in enumerate(totals):
            total.lanes = share.fma(own.each(MASS + index), total.lanes)
    factor[0] = shift = values.each(SHIFT)
    tiles.exponentiate(signature, factor, Index(INTEGER(1)), shift, sums)
    for index, (term, total) in enumerate(zip(signature.terms, totals, strict=True)):
        sums[MASS + index] = total.lanes.fma(factor[0] ** term.channel.weights, sums[MASS + index])


_call_tile, _call_interpolate = caller(tiles.add_rows), caller(interpolate)


@borrowing
def _equivalents(
    found: Sources, tools: Tools, grid: Grid, node: int, step: int, order: int
) -> tuple[int, int]:
    """Return where a box's equivalents are in the pool, which starts afresh when it is full."""
    slots, pool, sides, count = tools.slots, tools.pool, found.boxes.sides[node], 1
    for axis in range(len(grid.orders)):
        count *= boxes.order_along(sides, axis, order)
    if slots[node, step] <= slots[-1, 0]:
        if slots[-1, 1] - slots[-1, 0] + count > len(pool):
            slots[-1, 0] = slots[-1, 1]
        slots[-1, 1] += count
        slots[node, step] = slots[-1, 1]
        out = pool[slots[-1, 1] - slots[-1, 0] - count :]
        for row in range(count):
            for column in range(pool.shape[1]):
                out[row, column] = 0
        boxes.lay(grid, sides, order)
        embed_nodes(found.chart, grid, out)
        equivalents.spread(found.condensed, node, np.bool_(True), tools.spreader, grid, out)
    end = slots[node, step] - slots[-1, 0]
    return end - count, end


@borrowing
def _set_nodes(chart: np.ndarray, tools: Tools, grid: Grid, first: int) -> int:
    """Fill bundles from `first` on with a grid's nodes, and with empty sums. Return their end."""
    count, (columns, sums) = chebyshev.size(grid), tools.grids
    embed_nodes(chart, grid, tools.nodes)
    end = first + (count + LANES - 1) // LANES
    for bundle in range(first, end):
        for lane in range(LANES):
            node = min((bundle - first) * LANES + lane, count - 1)
            for column in range(tools.nodes.shape[1]):
                columns[bundle, column * LANES + lane] = tools.nodes[node, column]
        for entry in range(sums.shape[1]):
            sums[bundle, entry] = NO_SHIFT if entry < LANES else 0.0
    return end


@borrowing
def _read_nodes(tools: Tools, count: int, first: int) -> None:
    """Copy the nodes' sums to `values`, at the greatest of their shifts."""
    sums, top = tools.grids.sums, NO_SHIFT
    for node in range(count):
        top = max(top, sums[first + node // LANES, node % LANES])
    tools.values[0, SHIFT] = top
    for node in range(count):
        bundle, lane = first + node // LANES, node % LANES
        drop = math.exp2(sums[bundle, lane] - top) if sums[bundle, lane] < top else 1.0
        for term, power in enumerate(tools.powers):
            value = sums[bundle, (MASS + term) * LANES + lane] * drop
            tools.values[node, MASS + term] = value * drop if power == 2 else value


class _Visit(NamedTuple):
    """One box of queries, while boxes of rows are brought to it."""

    first: int  # of its bundles
    end: int
    leaf: bool
    sides: np.ndarray
    levels: np.ndarray
    spent: np.ndarray  # (bounded channels,): its errors so far, as shares of its least sums
    ends: np.ndarray  # (steps,): of the bundles of each step's grid, or 0 until they are needed


@borrowing
def _add(routine: int, tools: Tools, rows: np.ndarray, to: Bundles, first: int, end: int) -> None:
    for row in range(0, len(rows), tiles.TILE):
        count = min(tiles.TILE, len(rows) - row)
        for bundle in range(first, end):
            columns, sums = at(to.columns, bundle), at(to.sums, bundle)
            _call_tile(routine, at(rows, row), count, columns, sums, at(tools.parameters))


@borrowing
def _bring(
    accuracy: Accuracy,
    found: Sources,
    tools: Tools,
    grid: Grid,
    node: int,
    steps: tuple[int, int],
    visit: _Visit,
    queries: Bundles,
) -> None:
    """Weigh a box of rows for a box of queries, each through the grid of its step, if any."""
    (source, local), first, end = steps, visit.first, visit.end
    if local != NONE:
        first, queries = local * len(tools.grids.sums) // len(visit.ends), tools.grids
        if not visit.ends[local]:
            boxes.lay(grid, visit.sides, accuracy.orders[local])
            visit.ends[local] = _set_nodes(found.chart, tools, grid, first)
        end = visit.ends[local]
    rows, start, stop = found.rows, found.boxes.nodes[node, START], found.boxes.nodes[node, STOP]
    if source != NONE:
        start, stop = _equivalents(found, tools, grid, node, source, accuracy.orders[source])
        rows = tools.pool
    routine = tools.add_rows if source == local == NONE else tools.add_precisely
    _add(routine, tools, rows[start:stop], queries, first, end)


@borrowing
def _take(
    accuracy: Accuracy,
    found: Sources,
    tools: Tools,
    grid: Grid,
    visit: _Visit,
    queries: Bundles,
    waiting: np.ndarray,
    size: int,
    handed: np.ndarray,
) -> int:
    """Skip, weigh, open or hand down each waiting box of rows. Count those that are handed down."""
    chart, rows, most, count = found.chart, found.boxes, tools.most, 0
    while size:
        size -= 1
        node, child = waiting[size], rows.nodes[waiting[size], LEFT]
        near, far, meet = boxes.separation(chart, accuracy.manhattan, rows.sides[node], visit.sides)
        gap = errors.weigh(accuracy, near, far, rows.levels[node], visit.levels, most)
        rooms = errors.rooms(accuracy, most, visit.spent)
        if min(rooms) >= 0:
            errors.spend(accuracy, most, errors.SKIPPED, visit.spent)
            continue
        source = local = errors.EXACT
        if not (meet if accuracy.manhattan else accuracy.cusp and near == 0):
            source = errors.cheapest(accuracy, chart, rows.sides[node], gap, rooms, tools.sizes)
            if visit.end - visit.first > 1:
                local = errors.cheapest(accuracy, chart, visit.sides, gap, rooms, tools.sizes)
        here = visit.leaf or local.step != NONE
        wider = rows.sides[node, LONGEST] > visit.sides[LONGEST]
        if source.step == NONE and child and (here or wider):
            waiting[size], waiting[size + 1] = child, child + 1
            size += 2
        elif here and (near or not accuracy.cusp):
            errors.spend(accuracy, most, source, visit.spent)
            errors.spend(accuracy, most, local, visit.spent)
            _bring(accuracy, found, tools, grid, node, (source.step, local.step), visit, queries)
        else:
            handed[count] = node
            count += 1
    # A row on a pole raises a query's shift, which the other routines take to be 0. So these
    # boxes, which touch the queries, come last.
    for node in handed[: count * visit.leaf]:
        start, stop = rows.nodes[node, START], rows.nodes[node, STOP]
        _add(tools.add_touching, tools, found.rows[start:stop], queries, visit.first, visit.end)
    return count


@borrowing
def _interpolate(
    accuracy: Accuracy, tools: Tools, grid: Grid, visit: _Visit, queries: Bundles, places: Matrix
) -> None:
    """Add the sums of the box's grids to those of its queries."""
    for step in range(len(visit.ends)):
        if visit.ends[step]:
            count = boxes.lay(grid, visit.sides, accuracy.orders[step])
            _read_nodes(tools, count, step * len(tools.grids.sums) // len(visit.ends))
            orders, lines, values = at(grid.orders), at(grid.lines), at(tools.values)
            for bundle in range(visit.first, visit.end):
                points, sums = at(places, bundle), at(queries.sums, bundle)
                _call_interpolate(tools.interpolate, points, orders, lines, values, sums)
            visit.ends[step] = 0


@compiled
def walk(
    accuracy: Accuracy,
    found: Sources,
    asked: Boxes,
    groups: int,
    queries: Bundles,
    places: Matrix,
    tools: Tools,
) -> Matrix:
    """Sum every row for every query. Return each box's errors, as shares of its least sums.

    The nodes of `asked` count bundles, and `places` holds those charted. Each box of queries
    takes the boxes of rows that it can, and hands the others down to its children.
    """
    nodes, levels, count = asked.nodes, asked.levels, len(found.boxes.nodes)
    grid, ends = chebyshev.new_grid(len(found.chart)), np.zeros(len(accuracy.orders), np.int64)
    spent = np.zeros(levels.shape)
    waiting, handed = np.empty(count, np.int64), np.empty(2 * count, np.int64)
    stack = np.empty((len(nodes), 3), np.int64)  # a box of queries, and its part of `handed`
    for root in range(groups):
        handed[root] = stack[root, 0] = stack[root, 1] = root
        stack[root, 2] = root + (found.boxes.nodes[root, START] < found.boxes.nodes[root, STOP])
    depth = groups
    while depth:
        depth -= 1
        box, start, stop = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        first, end, left = nodes[box, START], nodes[box, STOP], nodes[box, LEFT]
        if first == end:
            continue
        if stop + count > len(handed):
            handed = np.concatenate((handed, handed))
        for index in range(start, stop):
            waiting[index - start] = handed[index]
        visit = _Visit(first, end, left == 0, asked.sides[box], levels[box], spent[box], ends)
        kept = _take(
            accuracy, found, tools, grid, visit, queries, waiting, stop - start, handed[stop:]
        )
        _interpolate(accuracy, tools, grid, visit, queries, places)
        for child in range(left, left + 2 * (left > 0)):
            for channel in range(levels.shape[1]):
                if spent[box, channel]:
                    rise = levels[child, channel] - levels[box, channel]
                    spent[child, channel] = spent[box, channel] * math.exp2(-rise)
            stack[depth, 0], stack[depth, 1], stack[depth, 2] = child, stop, stop + kept
            depth += 1
    return spent
