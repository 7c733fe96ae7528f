"""Training rows in a tree, with equivalent sources for each box that holds many."""

from typing import NamedTuple

import numpy as np

from dasknw.model.fit import Fit
from dasknw.routes.distinct import merge_identical
from dasknw.routes.multipole import boxes, errors
from dasknw.routes.multipole.boxes import Boxes
from dasknw.routes.multipole.chart import chart_of, charted
from dasknw.routes.pairwise import tree
from dasknw.routes.pairwise.equivalents import Condensed, condense
from dasknw.simd.compiler import MatrixIn

LEAF = 256  # rows at most


class Sources(NamedTuple):
    chart: MatrixIn
    rows: MatrixIn  # in the order of the tree
    boxes: Boxes
    condensed: Condensed  # charted, at the highest order. Smaller grids are made from these


def gather(fit: Fit, rows: np.ndarray) -> Sources:
    rows, orders = merge_identical(rows, fit.layout.keys), errors.accuracy_for(fit).orders
    chart = chart_of(fit, rows)
    points = charted(chart, rows)
    positions, nodes = tree.ordered(fit, points, np.arange(len(rows)), LEAF)
    flat, points = points is rows, points.take(positions, axis=0)
    rows = points if flat else rows.take(positions, axis=0)
    grown = boxes.grow(fit, len(chart), points, nodes)
    condensed = condense(grown, len(chart), len(fit.layout.channels), orders[-1])
    return Sources(chart, rows, boxes.measured(chart, grown, orders), condensed)
