"""The spread of the residuals, and a confidence interval for the local mean."""

from collections.abc import Iterator

import numpy as np

from dasknw.model.local_fit import LocalFit
from dasknw.model.signature import KernelSignature
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.student import half_width
from dasknw.model.terms import SQUARED_WEIGHT, Term
from dasknw.model.variables import Variables
from dasknw.options import Regression

_NO_FREEDOM = 1e-9  # a smaller share of the mass left for residuals is lost in rounding


class Interval(Statistic):
    option = "interval"

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        spreads = dict.fromkeys(("std_dev", "std_error", "lower", "upper"), Holds.TARGET)
        return {"n_effective": Holds.NUMBER} | spreads

    def terms(self, signature: KernelSignature) -> Iterator[Term]:
        yield from map(Term, signature.layout.of_targets(2))
        for monomial in signature.products(signature.degree, 2):
            yield Term(SQUARED_WEIGHT, monomial)

    def finish(self, local: LocalFit) -> Quantities:
        """With M = Σ W φφᵀ and M₂ = Σ W² φφᵀ, the residuals keep Σ W - tr(M⁻¹M₂) of the weight."""
        fit, sums, solution, mass = local.fit, local.sums, local.solution, local.sums.mass
        assert fit.options.interval
        squares, channels = sums.design(local.degree, SQUARED_WEIGHT), fit.layout.of_targets(2)
        total = sums.of(map(Term, channels))
        explained = np.einsum("itm,itm->tm", solution.coefficients, local.right)
        residual, left = np.maximum(total - explained, 0), 1 - solution.trace(squares) / mass
        left[left <= _NO_FREEDOM] = np.nan
        effective, varies = mass * mass / squares[0, 0], sums.high > sums.low
        std_dev = np.sqrt(residual / (mass * left)) * varies
        if fit.layout.wild:
            # Rows left out, and rounding about a distant centre, may hide a small spread.
            floor = fit.encoder.scale.floors[:, None] / sums.unit
            allowed = 100 * fit.options.tol * np.maximum(residual, mass * floor**2)
            missed = sums.bounds(fit.layout.of_targets(2, magnitude=True))
            hidden = (missed > allowed) | (residual < 1e-8 * total)
            local.imprecise.append(hidden & (std_dev >= 0) & varies)
            farthest = np.maximum(sums.high - sums.centre, sums.centre - sums.low)
            std_dev[(farthest > channels[0].largest) & (std_dev > 1e6 * floor)] = np.inf
        std_dev *= sums.unit
        influence = solution.influence
        std_error = std_dev * np.sqrt(np.einsum("im,ijm,jm->m", influence, squares, influence))
        margin = std_error * half_width(fit.options.interval, effective * left)
        found = {"n_effective": effective, "std_dev": std_dev, "std_error": std_error}
        return found | {"lower": local.prediction - margin, "upper": local.prediction + margin}
