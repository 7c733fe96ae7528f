"""A family's link, traced for a bundle of queries: a step of iteratively reweighted least squares.

Each query carries the coefficients of its polynomial η. For that query a row of rate r and weight w
has the *working* weight `w v` and target `η - η(query) + (r - μ) / v`, with μ = b'(η) and
v = b''(η). Their products are linear in the row's channels, so equivalent sources serve here too.
"""

import math
from functools import reduce
from typing import NamedTuple

from dasknw.model.kernels import LOG2_E
from dasknw.model.signature import KernelSignature
from dasknw.model.terms import Term
from dasknw.routes.pairwise.weights import QueryLanes
from dasknw.simd.lanes import Lanes, Memory, constant
from dasknw.simd.powers import exp2, log2

_LARGEST = 690.0  # of η. A kernel that could make up for more has underflowed


class Working(NamedTuple):
    """What a row has for each query. The last three include K, which keeps their squares finite."""

    eta: Lanes
    kernel: Lanes
    mean: Lanes
    variance: Lanes
    cumulant: Lanes  # b(η)

    @classmethod
    def at(cls, signature: KernelSignature, eta: Lanes, kernel: Lanes) -> "Working":
        assert signature.link
        if not signature.link.bounded:
            mean = kernel * exp2(eta * LOG2_E, signature.exp_degree)
            return cls(eta, kernel, mean, mean, mean)
        odds = exp2(abs(eta) * -LOG2_E, signature.exp_degree)  # of the less likely outcome
        likelier = 1 / (1 + odds)
        mean = kernel * likelier * (eta > 0).select(1, odds)
        cumulant = kernel * log2(1 + odds).fma(math.log(2), eta.max(0))
        return cls(eta, kernel, mean, kernel * likelier * (odds * likelier), cumulant)

    def value(self, bundle: QueryLanes, channels: Memory, term: Term) -> Lanes:
        """Return `(K w v)^weights target^power`, by the binomial theorem in r."""
        channel, known = term.channel, bundle.layout.channels
        power = 1 if term.likelihood else channel.power
        total, *rest = (
            channels.each(known.index(channel._replace(power=lower))) for lower in range(power + 1)
        )
        if term.likelihood:
            return self.kernel * rest[0] * self.eta - total * self.cumulant
        offset = self.variance * (self.eta - bundle.columns[bundle.signature.centres]) - self.mean
        for lower, value in enumerate(rest, 1):
            total = total.fma(offset, value * math.comb(power, lower) * self.kernel**lower)
        if channel.per_exposure:  # the variance of a working target is 1 / (E v)
            return total * self.kernel * self.variance
        if (excess := channel.weights - power) < 0:
            return total / self.variance.max(1e-200) ** -excess
        return total * self.variance**excess if excess else total


def eta_at(bundle: QueryLanes, row: Memory) -> Lanes:
    offsets = [bundle.along(row, at) for at in range(len(bundle.signature.directions))]
    return _polynomial(bundle, offsets).min(_LARGEST).max(-_LARGEST)


def _polynomial(bundle: QueryLanes, offsets: list[Lanes]) -> Lanes:
    (total, _), *slopes = _terms(bundle)
    for coefficient, monomial in slopes:
        total = reduce(Lanes.__mul__, (offsets[at] for at in monomial)).fma(coefficient, total)
    return total


def _terms(bundle: QueryLanes) -> list[tuple[Lanes, tuple[int, ...]]]:
    signature = bundle.signature
    basis = enumerate(signature.basis(signature.degree), signature.centres)
    return [(bundle.columns[column], monomial) for column, monomial in basis]


class OverBox:
    """Bounds on η throughout a box, by interval arithmetic about its middle."""

    def __init__(self, bundle: QueryLanes, box: Memory) -> None:
        self._bundle, self._box, highs = bundle, box, box + bundle.layout.boxed
        self._halves = [
            bundle.scaled(highs.each(column) - box.each(column), column) / 2
            for column in range(bundle.layout.coordinates)
        ]
        directions = bundle.signature.directions
        middles = [
            (bundle.along(box, at) + bundle.along(highs, at)) / 2 for at in range(len(directions))
        ]
        radii = [sum((self._halves[c] for c in d.coordinates), constant(0)) for d in directions]
        self._middle = _polynomial(bundle, middles)
        self._linear = self._curved = constant(0)  # the most that each part moves η
        for coefficient, monomial in _terms(bundle)[1:]:
            if len(monomial) == 1:
                self._linear += abs(coefficient) * radii[monomial[0]]
                continue
            i, j = monomial
            crossed = abs(middles[i]) * radii[j] + abs(middles[j]) * radii[i]
            self._linear += abs(coefficient) * crossed
            self._curved += abs(coefficient) * radii[i] * radii[j]

    @property
    def largest(self) -> Lanes:
        """The greatest rate or mean of any row. The query's last column has the greatest rate."""
        bundle = self._bundle
        assert bundle.signature.link
        if bundle.signature.link.bounded:
            return constant(1)
        eta = (self._middle + self._linear + self._curved).min(_LARGEST)
        rate = bundle.columns[bundle.signature.centres + len(_terms(bundle))]
        return exp2(eta * LOG2_E, 4).max(rate)

    def remainder(self, order: int) -> Lanes:
        """Estimate the relative error of interpolating the working sums at Chebyshev nodes.

        It is `2 (s / 2)^order / order!`, where s is the rate at which derivatives grow.
        """
        bundle, axes = self._bundle, range(self._bundle.layout.axes)
        assert bundle.signature.link
        half = bundle.windowed(bundle.norm(self._halves)).u
        farthest = bundle.windowed(bundle.norm([bundle.farthest(self._box, a) for a in axes])).u
        # A Gaussian's derivatives are Hermite's polynomials, and the logistic has poles at ±iπ.
        hermite, poles = 0.9 * math.sqrt(order), order / 7 if bundle.signature.link.bounded else 1
        link = self._linear * poles + self._curved.sqrt() * (hermite * poles)
        growth = half * (farthest + hermite / math.sqrt(2)) + link
        return (growth / 2).min(1e3) ** order * (2 / math.factorial(order))
