"""The residuals of a local fit, and standard errors from the sandwich estimate (White's HC1).

With the design `M = Σ W φφᵀ`, a combination `cᵀβ` of the coefficients is `Σ l y`, where a row's
share is `l = W φᵀM⁻¹c`. Its variance is estimated as `Σ l² e²`, over the share of the weight that
is `left` to the residuals e. Both l and e are polynomials, so that sum expands into terms.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from dasknw.model.local_fit import LocalFit
from dasknw.model.robustness import KEPT_VARIANCE
from dasknw.model.signature import KernelSignature
from dasknw.model.terms import SQUARED_WEIGHT, Monomial, Term

_NO_FREEDOM = 1e-9  # a smaller share of the mass left for residuals is lost in rounding
_MOST_EXPANDED = 6  # terms in the basis, which then takes 203 sums for the sandwich
_MOST_CURVED = 3  # the same at degree 2: a parabola in one feature, as at a discontinuity
_MOST_WEIGHTED = 15  # which take 775 sums at degree 2, and 3,860 at degree 1


def terms(signature: KernelSignature, weighted: bool = False) -> Iterator[Term]:
    """List the sums that give each row its own e², or else pool the window's, weighted by W².

    Noise often follows sample weights, which may vary a hundredfold across one window. Pooling
    would then be far off, so `weighted` rows are worth many more sums.
    """
    layout, size = signature.layout, len(signature.basis(signature.degree))
    cheap = size <= (_MOST_EXPANDED if signature.degree < 2 else _MOST_CURVED)
    factors = 4 if cheap or (weighted and size <= _MOST_WEIGHTED) else 2
    yield from map(Term, layout.of_targets(2))
    for power in range(3):
        channels = layout.of_targets(power, weights=2) if power else [SQUARED_WEIGHT]
        for monomial in signature.products(signature.degree, factors - power):
            yield from (Term(channel, monomial) for channel in channels)


class Sandwich:
    """Arrays are (targets, queries), or (queries,) if they do not depend on the target.

    effective  the window's effective rows, (Σ W)² / Σ W²
    left       1 - tr(M⁻¹M₂) / Σ W, with M₂ = Σ W² φφᵀ; NaN if nothing is left
    std_dev    the spread of the residuals, in the targets' own units
    """

    def __init__(self, local: LocalFit) -> None:
        self.local, sums, layout = local, local.sums, local.fit.layout
        self._basis = local.fit.signature.basis(local.degree)
        self._squares = sums.design(local.degree, SQUARED_WEIGHT)
        self.effective = sums.mass * sums.mass / self._squares[0, 0]
        self.left = 1 - local.solution.trace(self._squares) / sums.mass
        self.left[self.left <= _NO_FREEDOM] = np.nan
        # It turns a sum of squares into a variance, which is exactly 0 for a constant target.
        self._kept = KEPT_VARIANCE if local.fit.encoder.factor else 1.0
        self._factor = (sums.high > sums.low) / (self.left * self._kept**2)
        total = sums.of(map(Term, layout.of_targets(2)))
        explained = np.einsum("itm,itm->tm", local.solution.coefficients, local.right)
        residual = np.maximum(total - explained, 0)
        self.std_dev = self.spread(residual / sums.mass) * self._kept**0.5
        if layout.wild:
            self._check(residual, total)

    def gain(self, influence: np.ndarray) -> np.ndarray:
        """Return Σ l². `influence` is M⁻¹c: (size, queries)."""
        return np.einsum("im,ijm,jm->m", influence, self._squares, influence)

    def pooled_error(self, gain: np.ndarray) -> np.ndarray:
        """Return the standard error if noise is even within the window."""
        return self.spread(self._pooled * (gain / self._squares[0, 0]))

    def error(self, influence: np.ndarray) -> np.ndarray:
        """Return the standard error of the combination with this influence."""
        if len(self._basis) == 1 or not self._expanded:
            return self.pooled_error(self.gain(influence))
        parts = (influence[i] * influence[j] * each for (i, j), each in self._meat.items())
        return self.spread(sum(parts, np.zeros(1)))

    @cached_property
    def _expanded(self) -> bool:
        """Whether the sums go up to fourth powers of the fit's terms."""
        signature = self.local.fit.signature
        highest = signature.basis(signature.degree)[-1]
        return Term(SQUARED_WEIGHT, tuple(sorted(4 * highest))) in signature.positions

    @cached_property
    def _pooled(self) -> np.ndarray:
        return self._residual_squares(())

    @cached_property
    def _meat(self) -> dict[tuple[int, int], np.ndarray]:
        """Σ W² e² φφᵀ, with each entry above the diagonal added to its mirror image."""
        return {
            (i, j): self._residual_squares(a + b) * (1 + (i > j))
            for i, a in enumerate(self._basis)
            for j, b in enumerate(self._basis[: i + 1])
        }

    def _residual_squares(self, times: Monomial) -> np.ndarray:
        """Return Σ W² e², with each row's part multiplied by a monomial."""
        sums, basis, layout = self.local.sums, self._basis, self.local.fit.layout
        coefficients = self.local.solution.coefficients
        fitted = np.einsum("ijm,jtm->itm", sums.table(basis, SQUARED_WEIGHT, times), coefficients)
        fitted -= 2 * sums.by_target(basis, 2, times)
        total = sums.of(Term(y, tuple(sorted(times))) for y in layout.of_targets(2, weights=2))
        return total + np.einsum("itm,itm->tm", coefficients, fitted)

    def spread(self, squares: np.ndarray) -> np.ndarray:
        """Turn a sum of squared residuals, times their shares, into a corrected deviation."""
        return np.sqrt(np.maximum(squares, 0) * self._factor) * self.local.sums.unit

    def _check(self, residual: np.ndarray, total: np.ndarray) -> None:
        """Rows left out, and rounding about a distant centre, may hide a wild target's spread."""
        fit, sums, layout = self.local.fit, self.local.sums, self.local.fit.layout
        floor, tol = fit.encoder.scale.floors[:, None] / sums.unit, 100 * fit.options.tol
        missed = sums.bounds(layout.of_targets(2, magnitude=True))
        hidden = missed > tol * np.maximum(residual, sums.mass * floor**2)
        hidden |= residual < 1e-8 * total
        # A tree bounds only Σ W m over the rows that it skips. Their Σ W² m² is below its square.
        missed = sums.bounds(layout.of_targets(2, magnitude=True, weights=2))
        missed += sums.bounds(layout.of_targets(1, magnitude=True)) ** 2
        hidden |= missed > tol * np.maximum(self._pooled, self._squares[0, 0] * floor**2)
        hidden |= self._pooled < 1e-8 * sums.of(map(Term, layout.of_targets(2, weights=2)))
        self.local.imprecise.append(hidden & (self._factor > 0))
        farthest = np.maximum(sums.high - sums.centre, sums.centre - sums.low)
        clipped = farthest > layout.of_targets(2)[0].largest
        self.std_dev[clipped & (self.std_dev > 1e6 * floor * sums.unit)] = np.inf
