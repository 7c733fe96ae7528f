"""Quantiles of the outcome. They are no sums, so `engine.quantiles` fills them in afterwards."""

from itertools import pairwise

import numpy as np

from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.variables import Variables
from dasknw.options import Regression


def quantile_names(options: Regression) -> list[str]:
    return [f"quantile_{np.format_float_positional(level)}" for level in options.quantiles]


class Quantiles(Statistic):
    option = "quantiles"

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        return dict.fromkeys(quantile_names(options), Holds.TARGET)

    def carried(self, fit: Fit) -> list[str]:
        """The mass to base 2, and any polynomial that residuals are measured from."""
        terms = len(fit.signature.basis(fit.signature.degree)) * fit.signature.has_slopes
        return ["log mass", *(f"term {at}" for at in range(terms))]

    def finish(self, local: LocalFit) -> Quantities:
        sums, (constant, *slopes) = local.sums, local.solution.coefficients
        values = [np.log2(sums.mass) + sums.shift, constant + sums.centre, *slopes]
        names = self.carried(local.fit)
        return dict.fromkeys(names, np.zeros(1)) | dict(zip(names, values, strict=False))


def polynomials(fit: Fit, found: Quantities) -> tuple[np.ndarray, np.ndarray]:
    """Return the queries' masses, to base 2, and their polynomials: (targets, terms, queries)."""
    mass, *terms = (found[name] for name in Quantiles().carried(fit))
    return mass[0], np.stack(terms, axis=1) if terms else np.empty((0, 0, 0))


def with_columns(fit: Fit, found: Quantities, residuals: np.ndarray) -> Quantities:
    """Fill in the columns from the quantiles of residuals: (queries, targets x levels)."""
    names = quantile_names(fit.options)
    values = residuals.reshape(len(residuals), fit.layout.targets, len(names)).T
    values = np.multiply(values, fit.encoder.scale.units[:, None], order="C")
    # Each is right to a tolerance on its own. Raising it to the one before keeps that.
    for lower, higher in pairwise(values):
        np.maximum(lower, higher, out=higher)
    values = values + found["prediction"] if fit.signature.has_slopes else values
    values = np.where(np.c_[fit.probabilities], values.clip(0, 1), values)
    return found | dict(zip(names, values, strict=True))
