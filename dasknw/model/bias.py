"""How far smoothing may have moved a prediction from the true curve.

The fit's residuals are fitted again, in ways that have less bias, and the value of that second fit
at the query estimates the first one's. A local quadratic does so along a few columns. For
all else the weights are squared, which narrows the window in every respect at once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dasknw.model.fit import SLACK
from dasknw.model.kernels import has_pole
from dasknw.model.local_fit import LocalFit
from dasknw.model.metrics import Manhattan
from dasknw.model.signature import KernelSignature
from dasknw.model.terms import WEIGHT, Channel, Monomial, Term, monomials
from dasknw.simd.compiler import Floats, Matrix, MatrixIn, compiled

# These were chosen by simulation: see `benchmarks/bands.py`.
_RIDGES = (0.0, 1e-3, 0.1)  # by a term's degree: the share by which its diagonal entry is raised
_PEAK = 3.0  # a quadratic misses more of a sharp peak than it finds
_NARROWING = 3.0  # squared weights remove about a third of the bias, or more
_UNSEEN = 0.45  # the squared bias that estimates may miss, in variances of the prediction
_MOST_COUNTED = 10  # columns, each of which adds that much where no quadratic is fitted
_MOST_CURVED = (2, 4, 0)  # by degree: the columns up to which a quadratic's sums are affordable
_LANES = 64  # queries whose matrices stay in the first-level cache


class Bias(NamedTuple):
    """The curve is within `widening` times the plain margin of `prediction + shift`, for some
    shift from `least` to `most`. Those two are (targets, queries), in the targets' units."""

    least: np.ndarray
    most: np.ndarray
    widening: np.ndarray


def _windowed(signature: KernelSignature) -> range:
    """Return the directions with a finite bandwidth, which come first."""
    return range(sum(each.start < signature.layout.axes for each in signature.directions))


def quadratic(signature: KernelSignature) -> list[Monomial]:
    """List the terms of the second fit, or none if that is not to be a quadratic."""
    windowed = _windowed(signature)
    swept = isinstance(signature.metric, Manhattan) and len(windowed) > 1  # sweeps have no moments
    unsuited = swept or signature.regressors or has_pole(signature.kernel)
    if unsuited or not 0 < len(windowed) <= _MOST_CURVED[signature.degree]:
        return []
    return list(dict.fromkeys(signature.basis(signature.degree) + monomials(windowed, 2)))


def terms(signature: KernelSignature) -> Iterator[Term]:
    """List the quadratic's sums. Those with squared weights are among the sandwich's."""
    for a in (basis := quadratic(signature)):
        yield from (Term(WEIGHT, tuple(sorted(a + b))) for b in basis)
        yield from (Term(y, a) for y in signature.layout.of_targets(1))


def estimate(local: LocalFit, error: np.ndarray) -> Bias:
    """`error` is the prediction's standard error."""
    fit, signature = local.fit, local.fit.signature
    labelled = bool(fit.layout.discrete or fit.encoder.ageing)  # categories, or a half-life
    near = far = np.zeros(error.shape)
    if basis := quadratic(signature):
        near, leverage = _refit(local, basis, 1)
        # The ratio of leverages is near that of the two fits' variances, and needs no more sums.
        excess = np.fmax(leverage / local.solution.influence[0] - 1, 0)
        surplus = np.fmax(abs(near) - error * np.sqrt(excess), 0)  # beyond its own noise
        far = near + np.copysign(_PEAK * surplus, near)
        variance = 1 + excess + np.minimum(_UNSEEN, 2 * excess)  # rows on the query have no bias
    else:
        tied = signature.degree > 0 and (local.solution.pivots[1:] == np.inf).all(axis=0)
        columns = min(len(_windowed(signature)) or fit.layout.axes, _MOST_COUNTED)
        variance = 1 + _UNSEEN * np.maximum(np.where(tied, 0, columns), labelled)
    least, most = np.minimum(near, far), np.maximum(near, far)
    if labelled or (fit.layout.axes and not basis):
        shift = _NARROWING * _refit(local, signature.basis(local.degree), 2)[0]
        least, most = least + np.minimum(shift, 0), most + np.maximum(shift, 0)
    return Bias(least, most, np.sqrt(variance))


def _refit(local: LocalFit, basis: list[Monomial], weights: int) -> tuple[np.ndarray, np.ndarray]:
    """Fit the residuals by ridge regression, with W to this power. The fit's own terms lead.

    Return the value at the query, and its variance if those weights were the rows' precisions.
    """
    sums, own, size = local.sums, local.solution.coefficients, len(basis)
    design = sums.table(basis, Channel(weights)).reshape(size * size, -1)
    diagonal = design[:: size + 1]
    ridges = diagonal * np.array([[_RIDGES[len(term)]] for term in basis])
    if local.noisy and not sums.signature.adaptive:  # with neighbours, routes only leave rows out
        doubt = (
            4
            * SLACK ** (sums.signature.order - local.fit.bounded_order)
            * sums.bounds([Channel(weights)])
        )
        np.maximum(ridges[1:], doubt - diagonal[1:], out=ridges[1:])
    diagonal += ridges + 1e-300
    influence = np.empty((size, design.shape[1]))
    _invert(design, np.empty(size * size * _LANES), influence)
    shrunk, right = ridges * influence, sums.by_target(basis, weights)
    value = np.einsum("im,itm->tm", influence, right) - own[0]
    value += np.einsum("im,itm->tm", shrunk[: len(own)], own)
    value = np.where(np.isfinite(value) & (sums.high > sums.low), value, 0) * sums.unit
    return value, influence[0] - np.einsum("im,im->m", shrunk, influence)


@compiled
def _invert(matrices: MatrixIn, room: Floats, first: Matrix) -> None:
    """Write the `first` column of each inverse, by Gaussian elimination from the last row up.

    The `matrices` are positive definite, and (size * size, queries).
    """
    size, count = first.shape
    for start in range(0, count, _LANES):
        lanes = min(_LANES, count - start)
        for i in range(size):
            for j in range(i + 1):
                entry, given = room[(i * size + j) * _LANES :], matrices[i * size + j, start:]
                for lane in range(lanes):
                    entry[lane] = given[lane]
        for k in range(size - 1, -1, -1):
            pivot = room[(k * size + k) * _LANES :]
            for lane in range(lanes):
                pivot[lane] = 1 / pivot[lane]
            for i in range(k):
                for j in range(i + 1):
                    entry = room[(i * size + j) * _LANES :]
                    a, b = room[(k * size + i) * _LANES :], room[(k * size + j) * _LANES :]
                    for lane in range(lanes):
                        entry[lane] -= a[lane] * pivot[lane] * b[lane]
        for k in range(size):
            found, pivot = first[k, start:], room[(k * size + k) * _LANES :]
            for lane in range(lanes):
                found[lane] = 0.0 if k else pivot[lane]
            for j in range(k):
                entry, known = room[(k * size + j) * _LANES :], first[j, start:]
                for lane in range(lanes):
                    found[lane] -= entry[lane] * pivot[lane] * known[lane]
