"""Gaussian exponents as matrix products: -|x - q|^2 / 2 = x.q - |x|^2 / 2 - |q|^2 / 2.

That takes one instruction for each feature, not three, but it cancels. So each batch is centred,
its worst rounding is bounded, and only a precision that keeps the promise is used.
"""

import math
from typing import NamedTuple

import numpy as np

from dasknw.model.fit import EXP_ERRORS, Fit
from dasknw.model.kernels import LOG2_E
from dasknw.model.signature import KernelSignature
from dasknw.routes.pairwise.tiles import TILE, accumulate, exponentiate
from dasknw.routes.pairwise.weights import QueryLanes
from dasknw.simd.compiler import FloatsIn, Matrix, MatrixIn, compiled
from dasknw.simd.lanes import (
    DOUBLE,
    LANES,
    SINGLE,
    WIDTH,
    Index,
    Memory,
    Variable,
    blocks,
    constant,
    loop,
)

SINGLE_ROWS = 12  # whose sums in float32 fill the registers
_RUN = 32  # products added in float32 before their sum moves to float64


def serves(signature: KernelSignature) -> bool:
    layout = signature.layout
    return signature.gaussian and not (signature.order or layout.masked or layout.recentred)


class Operands(NamedTuple):
    """Rows, centred and scaled."""

    rows: np.ndarray  # the point, its term -|x|^2 / 2, then the channels
    single: bool  # whether the points are packed as float32
    centre: np.ndarray
    most: float  # the length of the longest point
    budget: float  # the share of `tol` that rounding may take

    def queries(self, fit: Fit, rows: np.ndarray, live: np.ndarray) -> np.ndarray | None:
        """Return each query's point and term, or None if they are too far out for these rows."""
        axes = len(self.centre)
        points = _points(fit, rows, self.centre, False, rows.shape[1])
        if _precise(fit, self.most, _longest(points[live, axes]), self.budget, self.single):
            return points
        return None


def operands(fit: Fit, rows: np.ndarray, queries: np.ndarray, budget: float) -> Operands | None:
    """Prepare rows for such queries. Return None if float64 would err by `budget` of `tol`."""
    axes, keys = fit.layout.axes, fit.layout.keys
    sample = rows[:: 1 + len(rows) // 256].copy()
    centre = sample[:, :axes].mean(axis=0)
    q_most = _longest(_points(fit, queries, centre, False, queries.shape[1])[:, axes])
    # The sample rules out most precisions that would fail, before all the rows are packed.
    most = _longest(_points(fit, sample, centre, False, keys)[:, axes])
    for single in (True, False) if axes > 4 else (False,):
        if _precise(fit, most, q_most, budget, single):
            packed = _points(fit, rows, centre, single, keys)
            most = _longest(packed[:, point_words(axes, single)])
            if _precise(fit, most, q_most, budget, single):
                return Operands(packed, single, centre, most, budget)
    return None


def _points(fit: Fit, rows: np.ndarray, centre: np.ndarray, single: bool, rest: int) -> np.ndarray:
    return points(rows, centre, math.sqrt(LOG2_E) / fit.widths, single, rest)


def points(
    rows: np.ndarray, centre: np.ndarray, scale: np.ndarray, single: bool, rest: int
) -> np.ndarray:
    """Return each centred and scaled point, its term, and its columns from `rest` on."""
    words = point_words(len(centre), single)
    packed = np.empty((len(rows), words + 1 + rows.shape[1] - rest))
    _pack(np.ascontiguousarray(rows), centre, scale, words, single, packed)
    return packed


@compiled
def _pack(
    rows: MatrixIn, centre: FloatsIn, scale: FloatsIn, words: int, single: bool, out: Matrix
) -> None:
    halves = out.view(np.float32)
    for row in range(len(rows)):
        squared = 0.0
        for axis in range(len(centre)):
            x = (rows[row, axis] - centre[axis]) * scale[axis]
            squared += x * x
            if single:
                halves[row, axis] = x
            else:
                out[row, axis] = x
        out[row, words] = -0.5 * squared
        for back in range(1, out.shape[1] - words):
            out[row, -back] = rows[row, -back]


def _longest(terms: np.ndarray) -> float:
    return math.sqrt(-2 * float(terms.min(initial=0)))


def _precise(fit: Fit, x_most: float, q_most: float, budget: float, single: bool) -> bool:
    # A relative error in the weights moves a mean by that share of half the target's range.
    allowed = (4 * budget * fit.error_budget - EXP_ERRORS[fit.signature.exp_degree]) / math.log(2)
    error = 2.0**-53 * (fit.layout.axes + 8) * (x_most + q_most) * (x_most + q_most)
    if single:
        error += 2.0**-24 * (min(fit.layout.axes, _RUN) + 2) * x_most * q_most
    return error <= allowed


def point_words(axes: int, single: bool) -> int:
    return (axes + 1) // 2 if single else axes


def add_dots(query: Memory, records: list[Memory], dots: list[Variable], axes: range) -> None:
    """Add each row's product with the queries along these axes, in the queries' precision."""
    with loop(axes.start, axes.stop) as axis:
        for record, dot in zip(records, dots, strict=True):
            dot.lanes = query[axis].fma(Memory(record.pointer, query.element).each(axis), dot.lanes)


def add_rows(
    signature: KernelSignature,
    single: bool,
    rows: Memory,
    count: Index,
    columns: Memory,
    sums: Memory,
    parameters: Memory,
) -> None:
    axes = signature.layout.axes
    words = point_words(axes, single)
    width = words + 1 + len(signature.layout.channels)
    query = columns
    if single:
        query = Memory.scratch(axes * LANES, SINGLE, zeroed=False)
        with loop(0, axes) as axis:
            query[axis] = columns[axis].converted(SINGLE)
    exponents, top = Memory.scratch(TILE * LANES, zeroed=False), Variable(constant(-math.inf))
    run = _RUN if single else axes
    at_once = SINGLE_ROWS if single or WIDTH == LANES else SINGLE_ROWS // 2
    for block in blocks(count, at_once):
        records = [rows + row * width for row in block]
        for start in range(0, axes, run):
            starts = [
                exponents[row] if start else record.each(words) + columns[axes]
                for row, record in zip(block, records, strict=True)
            ]
            dots = [Variable(constant(0, element=SINGLE) if single else first) for first in starts]
            add_dots(query, records, dots, range(start, min(start + run, axes)))
            for row, first, dot in zip(block, starts, dots, strict=True):
                exponents[row] = first + dot.lanes.converted(DOUBLE) if single else dot.lanes
        highest = exponents[block[0]]
        for row in block[1:]:
            highest = highest.max(exponents[row])
        top.lanes = top.lanes.max(highest)
    exponentiate(signature, exponents, count, top.lanes, sums)
    accumulate(
        QueryLanes(signature, columns, parameters),
        rows,
        width,
        words + 1,
        count,
        {"kernel": [exponents]},
        sums,
    )
