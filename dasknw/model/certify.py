"""Turns the error bounds of a query's sums into a verdict on its prediction."""

import numpy as np

from dasknw.model.fit import EXP_ERRORS
from dasknw.model.kernels import has_pole
from dasknw.model.local_fit import LocalFit, LocalSums
from dasknw.model.terms import SQUARED_WEIGHT, WEIGHT, Term

_SURELY_SINGULAR = 1e-7  # a term with a smaller share of its own is not worth recomputing for
_FARTHEST = 7.0  # bandwidths, past which a row's weight outruns any power of its offset


def certified(local: LocalFit, stable: np.ndarray) -> np.ndarray:
    """Say which queries are within the promise, by a perturbation bound on least squares."""
    fit, sums, solution = local.fit, local.sums, local.solution
    tol, layout, mass = fit.options.tol, fit.layout, sums.mass
    bound, offset = sums.bounds([WEIGHT])[0], solution.coefficients[0]
    if fit.signature.has_slopes and (solution.pivots == np.inf).any():
        bound = bound + _cost_of_dropping(local, bound)
    extent, allowed = sums.high - sums.low, sums.deviation
    push = bound * np.maximum(sums.high - sums.centre - offset, sums.centre + offset - sums.low)
    if layout.wild:
        sized = sums.bounds(layout.of_targets(1, magnitude=True))
        push = np.minimum(push, sized + bound * abs(offset))
        extent = np.minimum(extent, 2 * abs(sums.magnitude))
        allowed = np.minimum(allowed, sums.magnitude / 4)
    error = solution.bound(bound, push)
    # Relative errors in the weights act only through the residuals.
    leverage = np.sqrt(solution.influence[0] * mass) if fit.signature.has_slopes else 0.5
    error += EXP_ERRORS[fit.signature.exp_degree] * extent * leverage
    sure = (stable & (error <= tol * allowed)).all(axis=0) & (bound <= 20 * tol * mass)
    if SQUARED_WEIGHT in layout.channels:  # `n_effective` is the squared mass over that sum
        room = (80 * tol - 2 * bound / mass) * sums.of([Term(SQUARED_WEIGHT)])
        sure &= (sums.bounds([SQUARED_WEIGHT]) <= room)[0]
    if has_pole(fit.signature.kernel) and not layout.masked:
        # Beside rows on the pole all others weigh nothing, so recomputing would change no sum.
        sure |= (mass > 0) & ~sums.bounds(layout.bounded).any(axis=0)
    return sure


def _cost_of_dropping(local: LocalFit, bound: np.ndarray) -> np.ndarray:
    """Return the weight that the dropped terms may misplace: infinite if one might be needed.

    A term may surely follow from the others. Or it may be along a feature whose values are whole
    steps apart, where it is 0 but for the few rows that are off the query's own value.
    """
    fit, sums, solution = local.fit, local.sums, local.solution
    doubted = (solution.pivots == np.inf) & ~(
        solution.own <= _SURELY_SINGULAR * solution.lengths**2
    )
    cost, basis = np.zeros(len(bound)), fit.signature.basis(local.degree)
    order = 2 * local.degree
    for at, (column, step, origin) in fit.lattices.items() if order else ():
        terms = [index for index, monomial in enumerate(basis) if at in monomial]
        excused = ((sums.rows[:, column] + origin % step) % step == 0) & doubted[terms].any(axis=0)
        off = abs(sums.of([Term(WEIGHT, (at,) * order)])[0]) + bound
        cost += np.where(excused, off * (_FARTHEST * fit.widths[column] / step) ** order, 0)
        doubted[terms] &= ~excused
    return np.where(doubted.any(axis=0), np.inf, cost)


def local_means(sums: LocalSums) -> np.ndarray:
    """Return a centre for each query that is no worse than the common one, or than 0."""
    layout, offset = sums.fit.layout, sums.right(0)[0] / sums.mass
    mean = sums.centre + offset
    if not layout.wild:
        return mean
    least_mass = sums.mass - 2 * sums.bounds([WEIGHT])
    known = sums.bounds(layout.of_targets(1, magnitude=True)) < abs(offset) * least_mass
    return np.where(known, mean * (abs(mean) > 1e-9 * abs(sums.centre)), sums.centre)
