"""Lagrange interpolation on a grid of Chebyshev nodes in a box, and its transpose.

The transpose spreads rows onto the nodes. There they are equivalent sources: they sum every
polynomial that the grid can interpolate exactly as the rows do.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from dasknw.simd.compiler import Matrix, borrowing, inlined
from dasknw.simd.lanes import INTEGER, LANES, WIDTH, Index, Lanes, Memory, Variable, constant, loop
from dasknw.simd.routines import at, caller, routine

MOST_ORDER = 24  # nodes along one axis
_AT_ONCE = 4 * WIDTH  # rows that share one load and store of a node's totals
_SCALES, _INVERSE, _WIDTH = MOST_ORDER, 2 * MOST_ORDER, 2 * MOST_ORDER + 1
_COUNTS = np.arange(MOST_ORDER + 1).clip(1)[:, None]
_NODES = 0.5 + 0.5 * np.cos(np.pi * (np.arange(MOST_ORDER) + 0.5) / _COUNTS)  # by order, on [0, 1]


class Grid(NamedTuple):
    """Nodes are numbered with the last axis running fastest."""

    orders: np.ndarray  # (axes,): how many nodes each has
    lines: np.ndarray  # (axes, ...): the nodes, their polynomials' scales, and 1 / the box's width


@inlined
def new_grid(axes: int) -> Grid:
    return Grid(np.ones(axes, np.int64), np.empty((axes, _WIDTH)))


def resolved(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Say on which sides of boxes nodes would differ by more than rounding, or not at all."""
    with np.errstate(invalid="ignore", over="ignore"):
        width = high - low
        return (width == 0) | ((width > 1e-12 * (abs(low) + abs(high))) & (width < 1e300))


@borrowing
def lay(grid: Grid, axis: int, low: float, high: float, order: int) -> None:
    """Place the nodes along one axis. Where the box has no width, one is enough."""
    line, width = grid.lines[axis], high - low
    order = order if width else 1
    grid.orders[axis] = order
    inverse = 1 / width if width else 0.0
    line[_INVERSE] = inverse
    for i in range(order):
        line[i] = low + width * _NODES[order, i]
    for i in range(order):
        product = 1.0  # of the nodes as they were rounded, which keeps large offsets exact
        for j in range(order):
            product *= (line[i] - line[j]) * inverse if j != i else 1.0
        line[_SCALES + i] = 1 / product


@borrowing
def size(grid: Grid) -> int:
    count = 1
    for order in grid.orders:
        count *= order
    return count


@borrowing
def write_nodes(grid: Grid, out: np.ndarray) -> None:
    """Write the nodes' coordinates in the first columns of the first rows."""
    count = run = size(grid)
    for axis, order in enumerate(grid.orders):
        run //= order
        for start in range(0, count, run * order):
            for i in range(order):
                for node in range(start + i * run, start + i * run + run):
                    out[node, axis] = grid.lines[axis, i]


@contextmanager
def each_node(
    points: list[Lanes], orders: Memory, lines: Memory
) -> Iterator[tuple[Index, Lanes, Lanes]]:
    """Trace a loop over the nodes, with each one's polynomial at some points, as two factors.

    `points` has their coordinates. The first factor stays the same along the last axis.
    """
    bases = [_basis(x, orders.integer(a), lines + a * _WIDTH) for a, x in enumerate(points)]
    with ExitStack() as loops:
        node, outer, width = Index(INTEGER(0)), points[0].like(1), points[0].width
        inner = outer
        for axis, basis in enumerate(bases):
            first, outer = node * (order := orders.integer(axis)), outer * inner
            i = loops.enter_context(loop(0, order))
            node, inner = first + i, basis.load(i * width, width)
        yield node, outer, inner


def _basis(x: Lanes, order: Index, line: Memory) -> Memory:
    """Return Lagrange's polynomials, as products over the nodes before and after each."""
    width, before, after = x.width, Variable(x.like(1)), Variable(x.like(1))
    basis, inverse = Memory.scratch(MOST_ORDER * width, zeroed=False), line.each(_INVERSE, width)
    with loop(0, order) as i:
        basis.store(i * width, before.lanes * line.each(i + _SCALES, width))
        before.lanes = before.lanes * ((x - line.each(i, width)) * inverse)
    with loop(0, order) as back:
        i = order - back - 1
        basis.store(i * width, basis.load(i * width, width) * after.lanes)
        after.lanes = after.lanes * ((x - line.each(i, width)) * inverse)
    return basis


def spread_rows(
    shape: tuple[int, int, int],
    rows: Memory,
    count: Index,
    orders: Memory,
    lines: Memory,
    totals: Memory,
) -> None:
    """Add the channels of rows to each node's totals, several vectors of rows at a time."""
    axes, channels, width = shape
    columns = [*range(axes), *range(width - channels, width)]
    lanes = Memory.scratch(len(columns) * _AT_ONCE, zeroed=False)
    parts = [[*range(first, first + LANES)] for first in range(0, _AT_ONCE, LANES)]
    with loop(0, count, _AT_ONCE) as first:
        for index, column in enumerate(
            columns
        ):  # spare lanes lie on the first row, and weigh nothing
            spare = rows.each(column, _AT_ONCE) if index < axes else constant(0, _AT_ONCE)
            lanes.store(index * _AT_ONCE, spare)
        with loop(0, (count - first).min(_AT_ONCE)) as lane:
            for index, column in enumerate(columns):
                lanes.store(lane + index * _AT_ONCE, rows.load((first + lane) * width + column, 1))
        loaded = [lanes.load(index * _AT_ONCE, _AT_ONCE) for index in range(len(columns))]
        with each_node(loaded[:axes], orders, lines) as (node, outer, inner):
            own = totals + node * (channels * LANES)
            for channel, values in enumerate(loaded[axes:]):
                total, scaled = own[channel], outer * values
                for part in parts:
                    total = scaled.shuffled(part).fma(inner.shuffled(part), total)
                own[channel] = total


def collect(shape: tuple[int, int, int], totals: Memory, count: Index, out: Memory) -> None:
    """Move each node's totals, summed over the lanes, to its channels."""
    _, channels, width = shape
    with loop(0, count) as node, loop(0, channels) as channel:
        entry, column = node * channels + channel, (node + 1) * width + channel - channels
        out.store(column, out.load(column, 1) + totals[entry].total())
        totals[entry] = constant(0)


_call_spread, _call_collect = caller(spread_rows), caller(collect)


class Spreader(NamedTuple):
    """What `spread` works with."""

    spread_rows: int  # these two are routines
    collect: int
    totals: Matrix  # (most nodes * channels, LANES), all 0 between calls


def spreader(axes: int, channels: int, width: int, order: int) -> Spreader:
    shape, totals = (axes, channels, width), aligned(order**axes * channels)
    return Spreader(routine(spread_rows, shape), routine(collect, shape), totals)


def aligned(count: int) -> np.ndarray:
    """Return (count, LANES) zeros, in which no row straddles two lines of the cache."""
    flat = np.zeros((count + 1) * LANES)
    return flat[-flat.ctypes.data // 8 % LANES :][: count * LANES].reshape(count, LANES)


@borrowing
def spread(tool: Spreader, grid: Grid, rows: np.ndarray, out: np.ndarray) -> None:
    """Add the channels of rows to those of the nodes in `out`.

    Rows start with their coordinates. Both they and the nodes end with their channels.
    """
    totals = at(tool.totals)
    _call_spread(tool.spread_rows, at(rows), len(rows), at(grid.orders), at(grid.lines), totals)
    _call_collect(tool.collect, totals, size(grid), at(out))
