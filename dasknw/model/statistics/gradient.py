"""The slope along each continuous column.

Above degree 0 it is the local polynomial's. At degree 0 it is the derivative of the curve: from
sums of the kernel's own derivative if that is known, and otherwise by finite differences.
"""

import numpy as np

from dasknw.errors import InputError
from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.signature import KernelSignature
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.terms import WEIGHT, Term
from dasknw.model.variables import Variables
from dasknw.options import Regression


class Gradient(Statistic):
    option = "gradient"

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        names = list(variables.gradient_columns)
        errors = [f"error_{name}" for name in names if options.interval and options.degree]
        if clash := next((name for name in names if name in errors), None):
            raise InputError(
                f"Two result columns would be named 'gradient_{clash}': the gradient along "
                f"{clash!r} and another's standard error. Rename that feature."
            )
        return {f"gradient_{name}": Holds.NUMBER for name in names + errors}

    def terms(self, signature: KernelSignature) -> list[Term]:
        layout, slope = signature.layout, not signature.gaussian  # there -K'(u) / u is K itself
        axes = signature.polynomial if signature.radial and not signature.has_slopes else ()
        return [Term(y, (axis,), slope) for axis in axes for y in (WEIGHT, *layout.of_targets(1))]

    def finish(self, local: LocalFit) -> Quantities:
        fit, sums, coefficients = local.fit, local.sums, local.solution.coefficients
        if fit.signature.degree:
            return {
                f"gradient_{name}": np.einsum("im,itm->tm", each, coefficients) * sums.unit
                for name, each in _slopes(local).items()
            }
        # A feature with no coordinate does not move the curve.
        found = dict.fromkeys(self.columns(fit.options, fit.variables), np.zeros(1))
        if not (terms := self.terms(fit.signature)):
            return found
        names, jacobian = fit.encoder.geometry.jacobian(sums.rows.T)
        moved = sums.of(terms).reshape(len(names), -1, len(sums.mass))
        slopes = (moved[:, 1:] - moved[:, :1] * coefficients[0]) / sums.mass
        gradients = np.einsum("fcm,ctm->ftm", jacobian, slopes) * sums.unit
        return found | {f"gradient_{n}": values for n, values in zip(names, gradients, strict=True)}

    def contrasts(self, local: LocalFit) -> dict[str, np.ndarray]:
        return {f"gradient_error_{name}": each for name, each in _slopes(local).items()}

    def assemble(self, fit: Fit, queries: Queries, found: Quantities) -> Quantities:
        """Take central differences between the moved copies of the queries, and drop those."""
        if queries.steps is None:
            return found
        columns, count = queries.steps.shape
        moved = found["prediction"][:, count:].reshape(fit.layout.targets, columns, 2, count)
        slopes = (moved[:, :, 0] - moved[:, :, 1]) / queries.steps
        return {name: values[:, :count] for name, values in found.items()} | {
            f"gradient_{name}": slopes[:, at] for at, name in enumerate(fit.encoder.steps)
        }


def _slopes(local: LocalFit) -> dict[str, np.ndarray]:
    """Return the polynomial's slope along each column, as a combination of its coefficients."""
    fit, pivots = local.fit, local.solution.pivots
    if not local.degree:
        return {}
    names, jacobian = fit.encoder.geometry.jacobian(local.sums.rows.T)
    linear = [fit.signature.basis(1).index((at,)) for at in fit.signature.polynomial]
    slopes, lost = np.zeros((len(names), *pivots.shape)), pivots[linear] == np.inf
    if fit.encoder.geometry.metric.whitens:  # each slope then needs them all
        lost = lost.any(axis=0, keepdims=True)
    slopes[:, linear] = np.where(lost[:, None], np.nan, jacobian)
    flat = dict.fromkeys(fit.variables.gradient_columns, np.zeros(pivots.shape))
    return flat | dict(zip(names, slopes, strict=True))
