"""Equivalent sources for the boxes of a tree, and their use for compact polynomial kernels.

Inside its window such a kernel is a polynomial, and so is every term of the sums. So a box that
lies wholly inside a window is replaced by its equivalents exactly, and needs no code of its own.
"""

from typing import NamedTuple

import numpy as np

from dasknw.model.metrics import Euclidean
from dasknw.model.signature import KernelSignature
from dasknw.routes.pairwise import chebyshev
from dasknw.routes.pairwise.chebyshev import Grid, Spreader
from dasknw.routes.pairwise.tree import EQUIVALENTS, LEFT, START, STOP, Tree
from dasknw.simd.compiler import IndexMatrix, Matrix, MatrixIn, borrowing, compiled


def serves(signature: KernelSignature) -> bool:
    kernel, layout = signature.named, signature.layout
    smooth = signature.link and signature.kernel == "gaussian"  # see `links.OverBox.remainder`
    if kernel is None or not (kernel.compact or smooth) or layout.masked:
        return False
    metric = signature.metric
    euclidean = isinstance(metric, Euclidean) or layout.axes == metric.order == 1
    fits = (
        0
        < layout.axes
        == layout.coordinates
        <= (1 if not kernel.even else 2 if signature.link else 3)
    )
    return signature.boundable and euclidean and fits


def points_per_axis(signature: KernelSignature) -> int:
    assert signature.named
    if signature.link:
        return chebyshev.MOST_ORDER if signature.layout.axes == 1 else 16
    power, terms = signature.named.power, signature.terms
    return 1 + max(power * t.channel.weights + len(t.monomial) - 2 * t.slope for t in terms)


def count(signature: KernelSignature) -> int:
    return points_per_axis(signature) ** signature.layout.axes


def with_equivalents(signature: KernelSignature, tree: Tree) -> Tree:
    """Append equivalents to the rows."""
    layout = signature.layout
    found = condense(tree, layout.axes, len(layout.channels), points_per_axis(signature))
    return tree._replace(rows=np.concatenate([tree.rows, found.equivalents]))


class Condensed(NamedTuple):
    rows: MatrixIn
    nodes: IndexMatrix  # their EQUIVALENTS are numbered as if they followed the rows
    equivalents: Matrix
    each: int  # how many a box has, if it has any


def condense(tree: Tree, axes: int, channels: int, order: int) -> Condensed:
    """Make equivalents for each box with several times as many rows, and note them in its node."""
    (rows, nodes, boxes), each = tree, order**axes
    resolved = chebyshev.resolved(boxes[:, :axes], boxes[:, axes : 2 * axes]).all(axis=1)
    worthwhile = resolved & (nodes[:, STOP] - nodes[:, START] > 2 * each)
    nodes[worthwhile, EQUIVALENTS] = len(rows) + each * np.arange(worthwhile.sum())
    found = Condensed(rows, nodes, np.zeros((each * worthwhile.sum(), rows.shape[1])), each)
    _fill(found, boxes, chebyshev.spreader(axes, channels, rows.shape[1], order), axes, order)
    return found


@borrowing
def spread(
    found: Condensed, node: int, fewest: bool, tool: Spreader, grid: Grid, out: Matrix
) -> None:
    """Add a box to the nodes of a grid: its rows, or with `fewest` any equivalents that it has."""
    rows, start, stop = found.rows, found.nodes[node, START], found.nodes[node, STOP]
    if fewest and found.nodes[node, EQUIVALENTS]:
        start = found.nodes[node, EQUIVALENTS] - len(rows)
        rows, stop = found.equivalents, start + found.each
    chebyshev.spread(tool, grid, rows[start:stop], out)


@compiled
def _fill(found: Condensed, boxes: MatrixIn, tool: Spreader, axes: int, order: int) -> None:
    grid = chebyshev.new_grid(axes)
    for node in range(len(found.nodes) - 1, -1, -1):
        first, left = found.nodes[node, EQUIVALENTS] - len(found.rows), found.nodes[node, LEFT]
        if first < 0:
            continue
        out = found.equivalents[first : first + found.each]
        for axis in range(axes):
            chebyshev.lay(grid, axis, boxes[node, axis], boxes[node, axes + axis], order)
            for spare in range(len(out)):  # a flat box leaves some over, which weigh nothing
                out[spare, axis] = boxes[node, axis]
        chebyshev.write_nodes(grid, out)
        for part in range(left, left + 2) if left else range(node, node + 1):
            spread(found, part, left > 0, tool, grid, out)
