"""The innermost loops of cell summaries. `order` counts the powers kept along each axis."""

from dasknw.routes.lanes import LANES, Index, Lanes, Memory, Variable, constant, loop

CELL_TILE = 64  # rows at most
_QUAD = 4  # orders are multiples of it


def _add_product(
    out: Memory,
    left: Memory,
    stride: int,
    height: int,
    right: Memory,
    order: int,
    depth: Index | int,
) -> None:
    """out[i, j] += the sum over k < depth of left[k * stride + i] * right[k, j], for i < height."""
    widths = {4: [4], 8: [8], 12: [12], 16: [8, 8], 20: [12, 8], 24: [12, 12]}[order]

    def block(first: Index | int, lines: int) -> None:
        spans = [(sum(widths[:i]), width) for i, width in enumerate(widths)]
        for together in [spans] if lines * order <= 48 else [[span] for span in spans]:
            cells = [(line, *span) for line in range(lines) for span in together]
            totals = [Variable(constant(0, width)) for _, _, width in cells]
            with loop(0, depth) as k:
                for (line, start, width), total in zip(cells, totals, strict=True):
                    factor = left.each(k * stride + first + line, width)
                    total.lanes = factor.fma(right.load(k * order + start, width), total.lanes)
            for (line, start, width), total in zip(cells, totals, strict=True):
                place = (first + line) * order + start
                out.store(place, out.load(place, width) + total.lanes)

    with loop(0, height // _QUAD * _QUAD, _QUAD) as first:
        block(first, _QUAD)
    if height % _QUAD:
        block(height // _QUAD * _QUAD, height % _QUAD)


def _store_powers(x: Lanes, order: int, out: Memory) -> None:
    odd, high = (
        Lanes(constant(0, _QUAD).value.type(pattern)) > 0
        for pattern in ([0.0, 1.0] * 2, [0.0, 0.0, 1.0, 1.0])
    )
    square = x * x
    quads, step = [odd.select(x, 1) * high.select(square, 1)], square * square
    while len(quads) * _QUAD < order:
        quads, step = quads + [quad * step for quad in quads], step * step
    for index, quad in enumerate(quads[: order // _QUAD]):
        out.store(index * _QUAD, quad)


def add_moments(
    axes: int, order: int, channels: int, rows: Memory, count: Index, moments: Memory
) -> None:
    """moments[c, i, j, k] += channel c * x^i y^j z^k. A row is local coordinates and channels."""
    width = axes + channels
    powers = [Memory.scratch(CELL_TILE * order) for _ in range(axes)]
    with loop(0, count) as row:
        for axis, table in enumerate(powers):
            _store_powers(rows.each(row * width + axis, _QUAD), order, table + row * order)
    if axes == 1:
        _add_product(moments, rows + axes, width, channels, powers[0], order, count)
        return
    left, planes = Memory.scratch(CELL_TILE * order), order ** (axes - 2)
    with loop(0, channels) as channel, loop(0, planes) as plane:
        with loop(0, count) as row:
            factor = rows.each(row * width + axes + channel, _QUAD)
            if axes == 3:
                factor = factor * powers[0].each(row * order + plane, _QUAD)
            for start in range(0, order, _QUAD):
                left.store(
                    row * order + start, factor * powers[-2].load(row * order + start, _QUAD)
                )
        out = moments + (channel * planes + plane) * order**2
        _add_product(out, left, order, order, powers[-1], order, count)


def translate(axes: int, order: int, source: Memory, matrix: Memory, out: Memory) -> None:
    """Apply a matrix to the first axis, which becomes the last: every axis has its turn."""
    rest = order ** (axes - 1)
    _add_product(out, source, rest, rest, matrix, order, order)


def evaluate(axes: int, order: int, polynomial: Memory, points: Memory, out: Memory) -> None:
    """Evaluate one cell's polynomial at a pack of local coordinates."""

    def line(start: Index | int) -> Lanes:
        # Four interleaved runs of Horner's rule keep the multipliers busy.
        x = points[axes - 1]
        step, runs = x**_QUAD, [polynomial.each(start + order - _QUAD + i) for i in range(_QUAD)]
        for first in range(order - 2 * _QUAD, -1, -_QUAD):
            runs = [run.fma(step, polynomial.each(start + first + i)) for i, run in enumerate(runs)]
        return runs[3].fma(x, runs[2]).fma(x * x, runs[1].fma(x, runs[0]))

    def value(axis: int, start: Index | int) -> Lanes:
        if axis == axes - 1:
            return line(start)
        total, stride = Variable(constant(0, LANES)), order ** (axes - 1 - axis)
        with loop(0, order) as index:
            inner = value(axis + 1, index * -stride + start + (order - 1) * stride)
            total.lanes = total.lanes.fma(points[axis], inner)
        return total.lanes

    out[0] = value(0, 0)
