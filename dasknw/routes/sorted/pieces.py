"""A kernel on a line, cut into pieces on each of which it is a polynomial times a decay.

A piece's sums are then linear in the moments of its rows. The exponential kernel is all decay, a
compact one is one polynomial on each side, and the Gaussian is approximated piece by piece.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from dasknw.model.kernels import Distance
from dasknw.model.signature import KernelSignature
from dasknw.model.terms import Channel

START, SIGN, COEFFICIENTS = range(3)  # the columns of a piece's table
_ROUNDING = 16 * np.finfo(float).eps  # of a moment, relatively
_EDGE = 2e-15  # rounding in u^2, within which a row lies on the edge of its neighbours' window
_GAUSSIAN_WIDTH, _GAUSSIAN_PIECES, _GAUSSIAN_POWERS = 2.0, 5, 18


class Form(NamedTuple):
    """The function `K(u)^weights * u^power` of a row's distance, or with `slope`, `-K'(u)`."""

    weights: int
    power: int = 0
    slope: bool = False
    bound: bool = False  # in its place, the most by which any form of these weights is wrong


class Pieces(NamedTuple):
    """The pieces, from left to right. The first axis is 1 for a query whose kernel is flat."""

    edges: np.ndarray  # (2, pieces + 1): the least value of u |u| in each piece
    tables: np.ndarray  # (2, pieces, 2 + forms * powers): in powers of |u| - start
    forms: list[Form]

    @property
    def coefficients(self) -> np.ndarray:
        """Return them as (tables, forms, powers)."""
        flat = self.tables[:, :, COEFFICIENTS:]
        return flat.reshape(2 * flat.shape[1], len(self.forms), -1)

    @property
    def powers(self) -> int:
        return self.coefficients.shape[2]


def columns(signature: KernelSignature) -> list[tuple[Form, Channel]]:
    """Return what each column of the sums holds, after the shift."""
    terms = [
        (Form(t.channel.weights, len(t.monomial), t.slope), t.channel) for t in signature.terms
    ]
    return terms + [(Form(c.weights, bound=True), c) for c in signature.layout.bounded]


@lru_cache(256)
def pieces_of(signature: KernelSignature) -> Pieces:
    forms = list(dict.fromkeys(form for form, _ in columns(signature)))
    kernel, starts, flat = signature.named, [0.0], _exact(forms, Polynomial([1.0]))
    assert kernel
    if signature.gaussian:
        starts = [_GAUSSIAN_WIDTH * piece for piece in range(_GAUSSIAN_PIECES + 1)]
        found = [*(_gaussian(forms, start) for start in starts[:-1]), _tail(forms, starts[-1])]
    elif kernel.compact and signature.layout.axes:
        u = Polynomial([0.0, 1.0])
        found = [_exact(forms, u**0 * kernel.height(Distance(u, u * u, None)))]
    else:
        found = [_exact(forms, Polynomial([1.0]), decays=True)]
    flat = np.pad(flat, [(0, 0), (0, found[0].shape[1] - flat.shape[1])])

    edges, tables = [], []
    for polynomials, closed in ((found, kernel.closed), ([flat] * len(found), True)):
        end, margin = math.inf, _EDGE * signature.adaptive
        if kernel.compact and signature.layout.axes:
            end = 1 + margin if closed else math.nextafter(1 - margin, 0)
        outward = [(start, each.ravel()) for start, each in zip(starts, polynomials, strict=True)]
        table = [np.r_[start, -1, each] for start, each in reversed(outward)]
        cuts = [-end, *(-(start**2) for start in reversed(starts[1:]))]
        if not signature.layout.past_only:
            # The kernel's slope has no sign for a row at the query's own place.
            if any(form.slope for form in forms):
                table, cuts = [*table, np.r_[0, 0, outward[0][1]]], [*cuts, 0, math.ulp(0)]
            else:
                cuts += [0]
            table += [np.r_[start, 1, each] for start, each in outward]
            cuts += [start**2 for start in starts[1:]]
        edges.append(
            [*cuts, math.inf if signature.layout.past_only else math.nextafter(end, math.inf)]
        )
        tables.append(table)
    return Pieces(np.array(edges, float), np.array(tables), forms)


def _exact(forms: list[Form], kernel: Polynomial, decays: bool = False) -> np.ndarray:
    """Return (forms, powers) for a polynomial kernel, or for one that `decays` as e^-u."""
    u, slope = Polynomial([0.0, 1.0]), kernel * float(decays) - kernel.deriv()

    def coefficients(form: Form) -> np.ndarray:
        if form.bound:  # the terms of a polynomial cancel, and those of a constant do not
            return np.abs((kernel**form.weights).coef) * _ROUNDING * (kernel.degree() > 0)
        return (slope if form.slope else kernel**form.weights * u**form.power).coef

    found = list(map(coefficients, forms))
    return np.array([np.pad(each, (0, max(map(len, found)) - len(each))) for each in found])


def _gaussian(forms: list[Form], start: float) -> np.ndarray:
    """Interpolate the kernel on one piece, and measure each form's error there.

    Powers of u stay exact, or errors would swamp a local fit to rows that lie close together.
    """
    grid, u = np.linspace(0, _GAUSSIAN_WIDTH, 257), Polynomial([start, 1.0])
    found, errors = np.zeros((2, len(forms), _GAUSSIAN_POWERS + _order(forms)))
    for at, form in enumerate(forms):

        def kernel(t: np.ndarray, form: Form = form) -> np.ndarray:
            return np.exp(-form.weights * u(t) ** 2 / 2)

        fitted = Chebyshev.interpolate(kernel, _GAUSSIAN_POWERS - 1, [0, _GAUSSIAN_WIDTH])
        polynomial = fitted.convert(kind=Polynomial) * u**form.power
        found[at, : len(polynomial.coef)] = polynomial.coef
        errors[at] = _ROUNDING * abs(found[at])
        errors[at, 0] += 2 * abs(polynomial(grid) - kernel(grid) * u(grid) ** form.power).max()
    for at, form in enumerate(forms):
        if form.bound:
            found[at] = errors[[other.weights == form.weights for other in forms]].max(axis=0)
    return found


def _tail(forms: list[Form], start: float) -> np.ndarray:
    """The rows beyond the last piece count only towards the bounds."""
    order = _order(forms)
    found = np.zeros((len(forms), _GAUSSIAN_POWERS + order))
    found[:, 0] = [f.bound * math.exp(-f.weights * start**2 / 2) * start**order for f in forms]
    return found


def _order(forms: list[Form]) -> int:
    return max(form.power for form in forms)
