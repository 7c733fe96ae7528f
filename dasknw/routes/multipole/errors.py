"""What each box of queries may spend on errors, and the cheapest grids that keep within it.

Everything here is a base-2 logarithm unless it is a share, so that no far query underflows.
"""

import math
from typing import NamedTuple

import numpy as np

from dasknw.model.fit import SLACK, Fit
from dasknw.model.metrics import Manhattan
from dasknw.routes.multipole import remainders
from dasknw.routes.multipole.boxes import (
    FIELDS,
    LONGEST,
    MOST,
    SIZE,
    WORTHWHILE,
    Boxes,
    order_along,
    separation,
)
from dasknw.routes.multipole.chart import RADIAN, dimension
from dasknw.routes.pairwise.chebyshev import MOST_ORDER
from dasknw.routes.pairwise.tree import LEFT, START, STOP
from dasknw.simd.compiler import FloatsIn, IndicesIn, MatrixIn, borrowing, compiled

_STEPS = np.array([0.55, 0.775, 1])  # the orders to choose from, as shares of the highest
_BITS = 2.2  # that each node along an axis gains, at the distance which costs least
_BITE = 1 / 28  # one grid may take this share of what is left of the error budget
_SAFETY = 2  # for errors that one axis or box passes on to the next: see docs/method.md
NONE = -1  # in place of a step: no grid is exact enough, or worthwhile
_SQUARES = MOST_ORDER + 1  # where the table's columns for K² start
_ROUNDING = -47.0  # in a sum over a grid, as a share of its greatest term
_TOUCHING = 1e-300  # a distance of 0, with a logarithm


class Choice(NamedTuple):
    """A grid for one box, and its errors in K and in K², in units of what `weigh` gives."""

    step: int
    error: float
    squared: float


EXACT, SKIPPED = Choice(NONE, -np.inf, -np.inf), Choice(NONE, 0.0, 0.0)


class Accuracy(NamedTuple):
    """All that judging a pair of boxes needs to know of a fit."""

    budget: float  # the share of each query's sums that may be wrong
    orders: IndicesIn  # by step, rising: the nodes on a box's longest side
    form: FloatsIn  # `remainders.shape`
    table: MatrixIn  # `remainders.table`
    powers: IndicesIn  # of K in the sum of each bounded channel
    monomials: int  # their highest degree
    bounded: int  # `Fit.bounded_order`
    manhattan: bool  # then K has a kink wherever a row and a query share a coordinate
    cusp: bool  # K has one at distance 0
    factor: float  # the remainder's 2, times the number of axes, times `_SAFETY`


def accuracy_for(fit: Fit) -> Accuracy:
    signature = fit.signature
    assert isinstance(signature.kernel, str)
    # Long tails make well-conditioned fits, which need less margin than narrow windows do.
    budget = fit.error_budget * (30 if signature.degree else 1.5)
    top = min(max(math.ceil(-math.log2(budget) / _BITS), 4), MOST_ORDER)
    orders = np.ceil(top * _STEPS).astype(np.int64)
    manhattan = isinstance(signature.metric, Manhattan) or signature.layout.axes == 1
    return Accuracy(
        budget,
        orders,
        np.array(remainders.shape(signature.kernel)),
        remainders.table(signature.kernel, manhattan, signature.order),
        np.array([channel.weights for channel in fit.layout.bounded]),
        signature.order,
        fit.bounded_order,
        manhattan,
        not signature.gaussian,
        math.log2(2 * dimension(fit) * _SAFETY),
    )


@borrowing
def _log_kernel(accuracy: Accuracy, u: float) -> float:
    u = max(u, _TOUCHING)
    return remainders.log_kernel(accuracy.form, u, math.log2(u))


@compiled
def least_sums(
    accuracy: Accuracy, chart: MatrixIn, rows: Boxes, queries: Boxes, roots: IndicesIn
) -> None:
    """Set the queries' levels, by a coarse walk that takes each box of rows at its far corner."""
    waiting, distances = np.empty(len(rows.nodes), np.int64), np.empty((len(rows.nodes), 2))
    for target in range(len(queries.nodes) - 1, -1, -1):
        levels, sides, left = (
            queries.levels[target],
            queries.sides[target],
            queries.nodes[target, LEFT],
        )
        for channel in range(len(levels)):
            levels[channel] = -np.inf
            if left:
                levels[channel] = min(
                    queries.levels[left, channel], queries.levels[left + 1, channel]
                )
        if left or queries.nodes[target, START] == queries.nodes[target, STOP]:
            continue
        first, count, size = roots[target], 1, 0
        while True:
            for node in range(first, first + count):
                near, far, _ = separation(chart, accuracy.manhattan, rows.sides[node], sides)
                place = size
                if node > first and near > distances[size - 1, 0]:  # the nearer one comes out first
                    place -= 1
                    waiting[size] = waiting[place]
                    distances[size, 0], distances[size, 1] = (
                        distances[place, 0],
                        distances[place, 1],
                    )
                waiting[place], distances[place, 0], distances[place, 1] = node, near, far
                size += 1
            if not size:
                break
            size -= 1
            node = waiting[size]
            most = _log_kernel(accuracy, distances[size, 0])
            least = _log_kernel(accuracy, distances[size, 1])
            first, count = rows.nodes[node, LEFT], 0
            matters = most - least > 2 and most + rows.levels[node, 0] > levels[0] - 1
            if first and matters and rows.sides[node, LONGEST] > sides[LONGEST]:
                count = 2
                continue
            for channel, power in enumerate(accuracy.powers):
                term = rows.levels[node, channel] + power * least
                if term > levels[channel] - 6:
                    levels[channel] = np.logaddexp2(levels[channel], term)


@borrowing
def weigh(
    accuracy: Accuracy,
    near: float,
    far: float,
    rows: np.ndarray,
    queries: np.ndarray,
    most: np.ndarray,
) -> tuple[float, float]:
    """Write the `most` that a box of rows adds to a query's sums, in units of their least values.

    `rows` and `queries` are the two boxes' levels. Return `near`, and its logarithm.
    """
    near = max(near, _TOUCHING)
    log_near = math.log2(near)
    kernel = remainders.log_kernel(accuracy.form, near, log_near)
    reach = accuracy.bounded * math.log2(far) if accuracy.bounded and far > 1 else 0.0
    if accuracy.monomials > accuracy.bounded and far > SLACK:
        reach += (accuracy.monomials - accuracy.bounded) * math.log2(far / SLACK)
    for channel, power in enumerate(accuracy.powers):
        most[channel] = rows[channel] + power * kernel + reach - queries[channel]
    return near, log_near


@borrowing
def rooms(accuracy: Accuracy, most: np.ndarray, spent: np.ndarray) -> tuple[float, float]:
    """Return the errors that one grid may have in K and in K², in units of the `most`."""
    plain = squared = np.inf
    for channel, power in enumerate(accuracy.powers):
        room = math.log2((accuracy.budget - spent[channel]) * _BITE) - most[channel]
        room = -np.inf if math.isnan(room) else room  # as when distances overflow
        plain, squared = (min(plain, room), squared) if power == 1 else (plain, min(squared, room))
    return plain, squared


@borrowing
def spend(accuracy: Accuracy, most: np.ndarray, choice: Choice, spent: np.ndarray) -> None:
    if choice.error > -np.inf:
        for channel, power in enumerate(accuracy.powers):
            error = choice.error if power == 1 else choice.squared
            spent[channel] += math.exp2(most[channel] + error)


@borrowing
def cheapest(
    accuracy: Accuracy,
    chart: np.ndarray,
    sides: np.ndarray,
    gap: tuple[float, float],
    rooms: tuple[float, float],
    sizes: np.ndarray,
) -> Choice:
    """Choose the smallest grid for a box. `gap` is what `weigh` returned; `sizes` is scratch."""
    choice, axes, table = EXACT, len(chart), accuracy.table
    if not sides[WORTHWHILE]:
        return choice
    row, beyond = remainders.place(gap[1])
    for axis in range(axes):
        sizes[axis] = sides[axis * FIELDS + SIZE]
        if chart[axis, RADIAN]:
            # Along a circle of radius r, a distance u leaves K analytic for only r log(1 + u/r).
            x = gap[0] / (chart[axis, RADIAN] * sides[axis * FIELDS + MOST] ** 2)
            sizes[axis] += 0.73 * x if x < 0.2 else math.log2(x / math.log1p(x))
    for step in range(int(sides[WORTHWHILE]) - 1, -1, -1):
        error = squared = _ROUNDING
        for axis in range(axes):
            order = order_along(sides, axis, accuracy.orders[step])
            size, low = accuracy.factor + order * sizes[axis], table[row, order]
            error = max(error, size + low + beyond * (table[row + 1, order] - low))
            if rooms[1] < np.inf:
                low, high = table[row, _SQUARES + order], table[row + 1, _SQUARES + order]
                squared = max(squared, size + low + beyond * (high - low))
        if not (error <= rooms[0] and squared <= rooms[1]):
            break
        choice = Choice(step, error, squared)
    return choice
