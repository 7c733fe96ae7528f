"""The innermost loops of cell summaries, all of them small matrix products.

Moments and local polynomials are in Chebyshev polynomials T of a cell's own coordinates, which run
from -1 to 1. A cell's moments are packed as `grid.lines` lists them, along the first axis. On
their way to a target they are dense: (order,) * axes.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, groupby, product

import numpy as np
from numpy.polynomial.chebyshev import cheb2poly

from dasknw.routes.cells.grid import QUAD, lines, tapers
from dasknw.simd.lanes import (
    LANES,
    REGISTERS,
    WIDTH,
    Index,
    Lanes,
    Memory,
    Variable,
    constant,
    loop,
    vector,
)

TILE = 128  # rows at most
_TOTALS = REGISTERS - 4  # registers that may hold running totals
_AHEAD = 512  # floats that are fetched early
_STRIP = REGISTERS // 8 * WIDTH  # the most of a line that one block takes
_STRIDE = TILE + LANES  # between arrays of rows. A power of two would crowd a few sets of the cache


def tile_rows(size: int) -> int:
    """Return how many rows wait for a cell. They take less room than its `size` moments."""
    return 16 if size < 64 else 64 if size < 512 else TILE


def _blocks(lengths: Sequence[int]) -> Iterator[list[tuple[int, range]]]:
    """Cut lines of these lengths, longest first, into blocks whose totals fill the registers."""
    for start in range(0, lengths[0], _STRIP):
        parts = [range(start, min(length, start + _STRIP), WIDTH) for length in lengths]
        total = sum(map(len, parts))
        count = -(-total // (_TOTALS + 1 - len(parts[0])))
        ends = accumulate(map(len, parts))
        blocks = groupby(enumerate(parts), lambda _: (next(ends) - 1) * count // total)  # noqa: B023
        yield from ([(line, part) for line, part in block if part] for _, block in blocks)


def _product(
    block: list[tuple[Memory, range]], stride: int, right: Memory, length: int, depth: Index
) -> list[tuple[int, int, Lanes]]:
    """For each (left, js), list its position, j and Σ left[k * stride] right[k, j], k < depth."""
    totals = [
        (at, left, start, Variable(constant(0, min(WIDTH, part.stop - start))))
        for at, (left, part) in enumerate(block)
        for start in part
    ]
    with loop(0, depth) as k:
        offset, row = k * stride, right + k * length
        for _, left, start, total in totals:
            width = (before := total.lanes).width
            total.lanes = left.each(offset, width).fma(row.load(start, width), before)
    return [(at, start, total.lanes) for at, _, start, total in totals]


def _add(out: Memory, lanes: Lanes) -> None:
    out.store(0, out.load(0, lanes.width) + lanes)


def _add_product(
    block: list[tuple[Memory, Memory, range]], stride: int, right: Memory, order: int, depth: Index
) -> None:
    """Add the `_product` for each (out, left, js) to out[j]."""
    for out, _, part in block:
        for start in part:
            (out + start).prefetch()
    for at, start, total in _product([each[1:] for each in block], stride, right, order, depth):
        _add(block[at][0] + start, total)


def _store_chebyshev(x: Lanes, order: int, out: Memory, stride: int) -> None:
    """Store T_k(x) at every `stride`, by the three-term recurrence."""
    before, value, twice = x, x.like(1), x + x
    for k in range(order):
        out.store(k * stride, value)
        before, value = value, twice.fma(value, -before)


def _quads(x: Lanes, factors: Lanes, order: int) -> list[Lanes]:
    """Return `factors` times T_k of one number, four degrees at a time and each four twice."""
    degrees, square, quads = np.arange(2 * QUAD) % QUAD, x * x, []
    scale = factors * (vector(degrees % 2) > 0).select(x, 1)
    for first in (0, QUAD):  # by Horner's rule in x²
        table = np.zeros(((first + QUAD) // 2, len(degrees)))
        for column, k in zip(table.T, (first + degrees).tolist(), strict=True):
            column[: k // 2 + 1] = cheb2poly(np.eye(k + 1)[k])[k % 2 :: 2]
        quads.append(scale * reduce(lambda a, b: a.fma(square, b), map(vector, table[::-1])))
    twice = square.fma(16, -16).fma(square, 2)  # T_{k+4} = 2 T_4 T_k - T_{k-4}
    while len(quads) < order // QUAD:
        quads.append(twice.fma(quads[-1], -quads[-2]))
    return quads


def _add_quads(outs: list[Memory], start: int, total: Lanes) -> None:
    """Add part of a line, from `start` on, in which two channels take turns by fours."""
    for lane in range(0, total.width, QUAD):
        quad, channel = divmod((start + lane) // QUAD, 2)
        _add(outs[channel] + quad * QUAD, total.shuffled([*range(lane, lane + QUAD)]))


def add_moments(
    axes: int, order: int, channels: int, tile: Memory, count: Index, moments: Memory
) -> None:
    """moments[c, i, j, k] += channel c * T_k(x) T_i(y) T_j(z), over (count, axes + channels).

    Channels go in pairs, which share the products T_i T_j and whose lines fill whole vectors.
    """
    size, width = sum(lines(order, axes).values()), axes + channels
    right = Memory.scratch(2 * order * TILE, zeroed=False)
    tables = [Memory.scratch(order * _STRIDE, zeroed=False) for _ in range(1, axes)]
    # The other axes have rows across the lanes. Lanes past `count` are never read again.
    for axis, table in enumerate(tables, 1):
        with loop(0, count) as row:
            table.store(row, tile.load(row * width + axis, 1))
        with loop(0, count, WIDTH) as row:
            _store_chebyshev(table.load(row, WIDTH), order, table + row, _STRIDE)
    partnered = Memory.scratch(2, zeroed=False)
    partnered.store(0, vector([0, 1]))
    with loop(0, channels, 2) as first:
        pair = first, (first + 1).min(channels - 1)  # an odd one out has a partner of zeros
        totals = [Variable(constant(0)) for _ in range(order // QUAD)]  # all that one axis needs
        with loop(0, count) as row:
            values = tile + row * width
            one, other = (values.each(channel + axes) for channel in pair)
            other = other * partnered.each(pair[1] - first) if channels % 2 else other
            factors = (vector(range(2 * QUAD)) < QUAD).select(one, other)
            for at, quad in enumerate(_quads(values.each(0), factors, order)):
                if axes == 1:
                    totals[at].lanes += quad
                else:
                    right.store(row * (2 * order) + at * LANES, quad)
        outs = [moments + channel * size for channel in pair]
        if axes == 1:
            for at, total in enumerate(totals):
                _add_quads(outs, at * LANES, total.lanes)
        else:
            _add_lines(order, tables, right, count, outs)


def _add_lines(
    order: int, tables: list[Memory], right: Memory, count: Index, outs: list[Memory]
) -> None:
    """Multiply the other axes' polynomials by the `_quads` of each row, and add up the rows."""
    degrees, lengths = zip(*lines(order, 1 + len(tables)).items(), strict=True)
    starts = [*accumulate(lengths, initial=0)]
    products = Memory.scratch(_TOTALS * _STRIDE, zeroed=False)
    for block in _blocks([2 * length for length in lengths]):
        lefts = [tables[0] + degrees[line][0] * _STRIDE for line, _ in block]
        if len(tables) > 1:
            lefts = [products + at * _STRIDE for at in range(len(block))]
            with loop(0, count, WIDTH) as row:
                for left, (line, _) in zip(lefts, block, strict=True):
                    pairs = zip(tables, degrees[line], strict=True)
                    first, *rest = (table.load(row + k * _STRIDE, WIDTH) for table, k in pairs)
                    left.store(row, math.prod(rest, start=first))
        for line, part in block:
            for out, start in product(outs, range(part.start // 2, part.stop // 2, LANES)):
                (out + (starts[line] + start)).prefetch()
        parts = [*zip(lefts, (part for _, part in block), strict=True)]
        for at, start, total in _product(parts, 1, right, 2 * order, count):
            _add_quads([out + starts[block[at][0]] for out in outs], start, total)


def translate_packed(
    axes: int, order: int, source: Memory, matrix: Memory, out: Memory, depths: Memory
) -> None:
    """Apply a matrix to the first axis, which becomes the last. `depths` is a row of `tapers`."""
    start, deepest = 0, tapers(order, axes).sum(axis=0)
    for length, alike in groupby(lines(order, axes).items(), lambda line: line[1]):
        places = [int(np.polyval([0, *degrees], order)) for degrees, _ in alike]
        for block in _blocks([order] * len(places)):
            each = [
                (out + places[at] * order, source + start + at * length, js) for at, js in block
            ]
            depth = depths.integer(max((places[at] for at, _ in block), key=deepest.__getitem__))
            first, end = (start + at * length + _AHEAD for at in (block[0][0], block[-1][0] + 1))
            with loop(0, depth.min(1)):
                for soon in range(first, end, LANES) if axes > 2 else ():  # these are large
                    (source + soon).prefetch()
                _add_product(each, 1, matrix, order, depth.min(length))
        start += length * len(places)


def translate(
    axes: int, order: int, source: Memory, matrix: Memory, out: Memory, depths: Memory
) -> None:
    """As `translate_packed`, from dense coefficients. So every axis has its turn."""
    rest = order ** (axes - 1)
    with loop(0, rest, order) as first:
        with loop(0, depths.integer(first) * (axes > 2)) as k:  # the hardware follows few strides
            for line in range(0, order, LANES):
                (source + (k * rest + first + 2 * order + line)).prefetch()
        for block in _blocks([order] * min(order, rest)):
            each = [(out + (first + at) * order, source + first + at, js) for at, js in block]
            depth = depths.integer(first + block[0][0])
            with loop(0, depth.min(1)):
                _add_product(each, rest, matrix, order, depth)


def evaluate(
    axes: int, order: int, polynomials: Memory, count: Index, points: Memory, out: Memory
) -> None:
    """Evaluate a cell's `count` polynomials at a bundle of points, (axes, LANES), into `out`."""
    tables = [Memory.scratch(order * LANES, zeroed=False) for _ in range(axes)]
    for axis, table in enumerate(tables):
        _store_chebyshev(points[axis], order, table, LANES)
    with loop(0, count) as term:
        total = Variable(constant(0))
        with loop(0, order ** (axes - 1)) as line:
            factor, rest = constant(1), line
            for table in reversed(tables[:-1]):
                factor, rest = factor * table[rest - rest // order * order], rest // order
            coefficients = polynomials + (term * order ** (axes - 1) + line) * order
            halves = [constant(0), constant(0)]  # two running sums halve the wait for each
            for k in range(order):
                halves[k % 2] = coefficients.each(k).fma(tables[-1][k], halves[k % 2])
            total.lanes = factor.fma(halves[0] + halves[1], total.lanes)
        out[term] = total.lanes
