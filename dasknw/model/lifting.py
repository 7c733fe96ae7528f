"""Moves regressors from a fit's coordinates into its channels, so that any route can sum them.

A regressor z has no part in the distance. So a row can carry products such as `w z²` and `w z y`
as if they were further targets, with z measured from one centre. The binomial theorem then moves
their sums to each query's own z. What that cancels is added to the query's error bounds.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from dasknw.model.columns import Columns
from dasknw.model.encoder import Encoder, Queries
from dasknw.model.fit import Fit
from dasknw.model.geometry import Geometry
from dasknw.model.signature import KernelSignature, RowLayout
from dasknw.model.sums import MASS, Sums, bound_column, shift_powers, sum_column
from dasknw.model.terms import SQUARED_WEIGHT, WEIGHT, Channel, Monomial, Term
from dasknw.simd.compiler import IndexMatrix, Matrix, MatrixIn, compiled

_ROUNDING = 4 * np.finfo(float).eps
_MARGIN = 30  # of the margin for slopes, which routes take back only from a polynomial's budget
# w (1 + Σ z²), which is positive and bounds every product in the design.
_SIZE = Channel(magnitude=True, power=1)


@dataclass(frozen=True)
class Lifting:
    """Converts rows and queries from a `plain` fit's form, and converts sums back to it."""

    plain: KernelSignature
    centres: tuple[float, ...]  # of the regressors that have coordinates of their own
    widths: tuple[float, ...]

    @cached_property
    def _first(self) -> int:
        """The number of the first regressor's direction."""
        return len(self.plain.polynomial)

    @cached_property
    def _products(self) -> dict[tuple[Channel, Monomial], Channel]:
        """The lifted channel for each plain one times some regressors, by their own numbers."""
        found: dict[tuple[Channel, Monomial], Channel] = {}
        for term in self.plain.terms:
            own = Channel(term.channel.weights, False, 1, self.plain.layout.targets + len(found))
            factors = self._factors(term)
            found.setdefault((term.channel, factors), own if factors else term.channel)
        return found

    def _factors(self, term: Term) -> Monomial:
        return tuple(at - self._first for at in term.monomial if at >= self._first)

    @cached_property
    def signature(self) -> KernelSignature:
        """Its terms match the plain ones in order, and one more follows."""
        plain, first = self.plain, self._first
        layout = replace(plain.layout, coordinates=plain.layout.coordinates - len(self.widths))
        bare = replace(plain, layout=layout, directions=plain.directions[:first], regressors=())
        terms = [
            term._replace(
                channel=self._products[term.channel, self._factors(term)],
                monomial=tuple(at for at in term.monomial if at < first),
            )
            for term in plain.terms
        ]
        return bare.summing([*terms, Term(_SIZE)])

    def _offsets(self, rows: np.ndarray, first: int) -> np.ndarray:
        """Return each regressor less its centre, in widths: (regressors, rows)."""
        columns = rows.T[first : first + len(self.widths)]
        centres, widths = np.array([self.centres, self.widths])[:, :, None]
        return np.ascontiguousarray((columns - centres) / widths)

    def rows(self, rows: np.ndarray, layout: RowLayout | None = None) -> np.ndarray:
        """Return plain rows in the lifted layout, or in a variant of it with other keys."""
        layout = layout or self.signature.layout
        first, keys, count = layout.coordinates, layout.keys, len(self.widths)
        lifted, offsets = np.empty((layout.width, len(rows))), self._offsets(rows, first)
        lifted[:first], lifted[first:keys] = rows.T[:first], rows.T[first + count : keys + count]
        made = dict(zip(layout.channels, lifted[keys:], strict=True))
        for at, channel in enumerate(self.plain.layout.channels):
            made[channel][:] = rows[:, keys + count + at]
        for channel, factors in sorted(self._products, key=lambda key: len(key[1])):
            if factors:
                shorter, whole = (self._products[channel, f] for f in (factors[:-1], factors))
                np.multiply(made[shorter], offsets[factors[-1]], out=made[whole])
        made[_SIZE][:] = made[WEIGHT] * (1 + np.einsum("rn,rn->n", offsets, offsets))
        return lifted.T if rows.strides[0] < rows.strides[1] else np.ascontiguousarray(lifted.T)

    def queries(self, queries: Queries) -> Queries:
        first = self.signature.layout.coordinates
        rows = np.delete(queries.rows, slice(first, first + len(self.widths)), axis=1)
        return replace(queries, rows=np.ascontiguousarray(rows))

    @cached_property
    def _steps(self) -> np.ndarray:
        """A Taylor shift, as steps `sum -= regressor * lower sum`: the columns of those three."""
        plain, steps = self.plain, []
        for regressor in range(len(self.widths)):
            direction = self._first + regressor
            terms = sorted(plain.terms, key=lambda term: -term.monomial.count(direction))
            for level in range(terms[0].monomial.count(direction)):
                for term in (term for term in terms if term.monomial.count(direction) > level):
                    at = term.monomial.index(direction)
                    lower = term._replace(monomial=term.monomial[:at] + term.monomial[at + 1 :])
                    steps.append((sum_column(plain, term), regressor, sum_column(plain, lower)))
        return np.array(steps, np.int64).reshape(-1, 3)

    @np.errstate(all="ignore")
    def lowered(self, sums: Sums, queries: Queries) -> Sums:
        """Return the plain fit's sums for these plain queries."""
        plain, lifted = self.plain, self.signature
        extra = sum_column(lifted, Term(_SIZE)), bound_column(lifted, _SIZE)
        (size, missed), values = sums.values.T[list(extra)], np.delete(sums.values, extra, axis=1)
        values = np.ascontiguousarray(values)
        if len(self._steps):
            offsets = np.nan_to_num(self._offsets(queries.rows, lifted.layout.coordinates))
            _shift(values, offsets, self._steps)
            # |z - q| |z' - q'| is at most 2 (Σ z² + Σ q²), and the same bounds a single factor.
            away, mass = np.einsum("rm,rm->m", offsets, offsets), values[:, MASS]
            size, bound = 2 * abs(size + away * mass), values[:, bound_column(plain, WEIGHT)]
            bound[:] = 2 * (missed + away * bound) + _ROUNDING * size
            if SQUARED_WEIGHT in plain.layout.channels:  # the sandwich's fourth powers cancel twice
                own = [(self._first + at,) * 2 for at in range(len(self.widths))]
                spread = abs(values[:, [sum_column(plain, Term(WEIGHT, m)) for m in own]]).min(1)
                bound = values[:, bound_column(plain, SQUARED_WEIGHT)]
                bound += _ROUNDING * abs(values[:, sum_column(plain, Term(SQUARED_WEIGHT))])
                bound *= np.fmin(size / spread, 1e50) ** 2
        return Sums(values, shift_powers(plain), sums.routes)


@compiled
def _shift(sums: Matrix, offsets: MatrixIn, steps: IndexMatrix) -> None:
    for query in range(len(sums)):
        for at in range(len(steps)):
            lower = sums[query, steps[at, 2]]
            sums[query, steps[at, 0]] -= offsets[steps[at, 1], query] * lower


@dataclass(frozen=True, eq=False)
class _Encoder(Encoder):
    lifting: Lifting = field(kw_only=True)
    whole: Geometry = field(kw_only=True)  # with the regressors

    @cached_property
    def _plain(self) -> Encoder:
        """A route may have changed this one's keys."""
        coordinates = self.layout.coordinates + len(self.lifting.widths)
        channels = self.lifting.plain.layout.channels
        layout = replace(self.layout, coordinates=coordinates, channels=channels)
        return Encoder(**_fields(self, layout=layout, geometry=self.whole))

    @property
    def identity(self) -> tuple:
        return *self._plain.identity, self.layout, self.lifting.centres, self.lifting.widths

    def rows(self, batches: Sequence[Columns]) -> np.ndarray:
        return self.lifting.rows(self._plain.rows(batches), self.layout)

    def queries(self, batches: Sequence[Columns], finite_differences: bool) -> Queries:
        return self.lifting.queries(self._plain.queries(batches, finite_differences))


def _fields(encoder: Encoder, **changes: Any) -> dict[str, Any]:
    return {each.name: getattr(encoder, each.name) for each in fields(Encoder)} | changes


def can_lift(fit: Fit) -> bool:
    """Lifted sums must be certified, which takes a `tol` well above their rounding."""
    certifiable = fit.options.tol >= 1e-12 and not (fit.layout.wild or fit.finite_differences)
    return bool(fit.encoder.geometry.regressors) and certifiable and not fit.signature.link


def lifted(fit: Fit, sample: Columns | None = None) -> tuple[Fit, Lifting]:
    """Return the fit with its regressors in channels, about the medians of a sample of rows."""
    geometry, count = copy(fit.encoder.geometry), len(fit.encoder.geometry.regressors)
    first = len(geometry.widths) - count
    widths, centres = fit.widths[first:], np.zeros(count)
    if sample and len(rows := fit.encoder.rows([sample])):
        # A coarse centre stays the same from night to night, and so do the cache's keys.
        centres = np.round(np.median(rows[:, first : first + count], axis=0) / widths) * widths + 0
    lifting = Lifting(fit.signature, tuple(centres.tolist()), tuple(widths.tolist()))
    geometry.widths, geometry.regressors, geometry.linear = geometry.widths[:first], {}, ()
    own = _fields(fit.encoder, geometry=geometry, layout=lifting.signature.layout)
    encoder = _Encoder(**own, lifting=lifting, whole=fit.encoder.geometry)
    budget = fit.error_budget * (1 if fit.signature.degree else _MARGIN)
    return replace(fit, signature=lifting.signature, encoder=encoder, error_budget=budget), lifting
