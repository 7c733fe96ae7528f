"""Weighted least squares from merged sums. The last axis of every array runs over queries."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

import numpy as np

from dasknw.model.fit import Fit
from dasknw.model.signature import KernelSignature
from dasknw.model.solve import solve
from dasknw.model.sums import MASS, SHIFT, bound_column, sum_column
from dasknw.model.terms import WEIGHT, Channel, Monomial, Term

Basis = Sequence[Monomial]
_NO_NOISE = np.zeros(1)


class LocalSums:
    """The sums of a batch of queries, each divided by that query's own power of two.

    `centre`, `deviation`, `low` and `high` describe each query's group, in multiples of `unit`.
    They are (targets, queries), or one column for all.
    """

    def __init__(self, fit: Fit, rows: np.ndarray, sums: np.ndarray) -> None:
        self.fit, self.signature, self.rows, self._sums = fit, fit.signature, rows, sums.T.copy()
        self.shift, self.mass, layout = self._sums[SHIFT], self._sums[MASS], fit.layout
        self.unit, table = fit.encoder.scale.units[:, None], fit.group_table
        self._group = rows[:, layout.group].astype(np.intp) if layout.grouped else None
        self.centre, self.low, self.high = (self._by_group(table[at]) for at in (0, 2, 3))
        self.faint = self._by_group(fit.faint)
        if layout.recentred:
            self.centre = rows[:, self.signature.centres :].T
        if layout.wild:  # errors are then held to the size of the targets in the window
            self.magnitude = self.of(map(Term, layout.of_targets(1, magnitude=True))) / self.mass

    def _by_group(self, table: np.ndarray) -> np.ndarray:
        """A query with no group has no sums, so any group will do for it."""
        return table if self._group is None else table.take(self._group, -1, mode="clip")

    @cached_property
    def deviation(self) -> np.ndarray:
        deviation = self._by_group(self.fit.group_table[1])
        return np.fmin(deviation, abs(self.magnitude)) if self.fit.layout.wild else deviation

    def of(self, terms: Iterable[Term]) -> np.ndarray:
        """Return the sums of these terms: (terms, queries)."""
        return self._sums[[sum_column(self.signature, term) for term in terms]]

    def bounds(self, channels: Iterable[Channel]) -> np.ndarray:
        """Return the error bounds of the sums of these channels: (channels, queries)."""
        return self._sums[[bound_column(self.signature, channel) for channel in channels]]

    @cached_property
    def exponent(self) -> np.ndarray:
        """The power of two that turns a sum of weights into the user's own."""
        unit = math.log2(self.fit.encoder.encoding.weight_unit) + self.fit.log_unit
        return np.maximum(self.shift + unit, -4000).astype(np.int32)

    def table(self, basis: Basis, channel: Channel = WEIGHT, times: Monomial = ()) -> np.ndarray:
        """Return a channel's Σ φφᵀ, where φ is the basis: (size, size, queries)."""
        return self._sums.take(_table(self.signature, tuple(basis), channel, times), axis=0)

    def by_target(self, basis: Basis, weights: int = 1, times: Monomial = ()) -> np.ndarray:
        """Return Σ W^weights φ y: (size, targets, queries). `times` is one more factor."""
        return self._sums.take(_by_target(self.signature, tuple(basis), weights, times), axis=0)

    def design(self, degree: int, channel: Channel = WEIGHT) -> np.ndarray:
        return self.table(self.signature.basis(degree), channel)

    def right(self, degree: int) -> np.ndarray:
        return self.by_target(self.signature.basis(degree))


@lru_cache(1024)
def _table(signature: KernelSignature, basis: Basis, of: Channel, times: Monomial) -> np.ndarray:
    terms = [[Term(of, tuple(sorted(a + b + times))) for a in basis] for b in basis]
    return np.array([[sum_column(signature, term) for term in row] for row in terms])


@lru_cache(1024)
def _by_target(signature: KernelSignature, basis: Basis, power: int, times: Monomial) -> np.ndarray:
    channels = signature.layout.of_targets(1, weights=power)
    terms = [[Term(y, tuple(sorted(m + times))) for y in channels] for m in basis]
    return np.array([[sum_column(signature, term) for term in row] for row in terms])


class LocalFit:
    """Each query's polynomial of one degree, which solves `design @ coefficients = right`.

    Statistics finish from it. `prediction` is (targets, queries), in the targets' own units.
    """

    def __init__(self, sums: LocalSums, degree: int, singular: float, noisy: bool) -> None:
        self.fit, self.sums, self.degree, self.right = sums.fit, sums, degree, sums.right(degree)
        self.noisy = noisy  # whether the sums may be off by their error bounds
        noise = sums.bounds([WEIGHT])[0] if noisy else _NO_NOISE
        self.solution = solve(sums.design(degree), self.right, singular, noise)
        # A statistic adds here the queries whose values it cannot trust. They are recomputed.
        self.imprecise: list[np.ndarray] = []
        prediction = self.solution.coefficients[0] + sums.centre
        held = np.minimum(np.maximum(prediction, sums.low), sums.high)
        if degree or sums.signature.regressors:
            held = np.where(sums.low == sums.high, held, prediction)
            held = np.where(np.c_[self.fit.probabilities], held.clip(0, 1), held)
        self.prediction = held * sums.unit
