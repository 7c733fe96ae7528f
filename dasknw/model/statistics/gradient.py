"""The slope along each continuous column.

Above degree 0 it is the local polynomial's. At degree 0 it is the derivative of the curve: from
sums of the kernel's own derivative if that is known, and otherwise by finite differences.
"""

import numpy as np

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
        return {f"gradient_{name}": Holds.NUMBER for name in variables.gradient_columns}

    def terms(self, signature: KernelSignature) -> list[Term]:
        layout, slope = signature.layout, not signature.gaussian  # there -K'(u) / u is K itself
        axes = signature.polynomial if signature.radial and not signature.has_slopes else ()
        return [Term(y, (axis,), slope) for axis in axes for y in (WEIGHT, *layout.of_targets(1))]

    def finish(self, local: LocalFit) -> Quantities:
        fit, sums, solution = local.fit, local.sums, local.solution
        if fit.signature.degree and not local.degree:
            return {}
        # A feature with no coordinate does not move the curve.
        found = dict.fromkeys(self.columns(fit.options, fit.variables), np.zeros(1))
        if not (local.degree or (terms := self.terms(fit.signature))):
            return found
        names, jacobian = fit.encoder.geometry.jacobian(sums.rows.T)
        if local.degree:
            linear = [fit.signature.basis(1).index((at,)) for at in fit.signature.polynomial]
            slopes, lost = solution.coefficients[linear], solution.pivots[linear] == np.inf
        else:
            moved = sums.of(terms).reshape(len(names), -1, len(sums.mass))
            slopes = (moved[:, 1:] - moved[:, :1] * solution.coefficients[0]) / sums.mass
        gradients = np.einsum("fcm,ctm->ftm", jacobian, slopes) * sums.unit
        if local.degree:
            if fit.encoder.geometry.metric.whitens:  # each slope then needs them all
                lost = lost.any(axis=0, keepdims=True)
            gradients = np.where(lost[:, None], np.nan, gradients)
        return found | {f"gradient_{n}": values for n, values in zip(names, gradients, strict=True)}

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
