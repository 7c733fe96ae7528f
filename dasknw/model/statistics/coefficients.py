"""The local coefficients of `regressors`, as in geographically weighted regression.

The local fit measures each regressor from the query's own value, so its constant term is the
prediction. The intercept is that less each coefficient times the query's regressor.
"""

import numpy as np

from dasknw.model.encoder import Queries
from dasknw.model.fit import Fit
from dasknw.model.local_fit import LocalFit
from dasknw.model.statistics.base import Holds, Quantities, Statistic
from dasknw.model.terms import WEIGHT
from dasknw.model.variables import Variables
from dasknw.options import Regression


class Coefficients(Statistic):
    """It has no `option`, since to switch `regressors` off would change the predictions."""

    def columns(self, options: Regression, variables: Variables) -> dict[str, Holds]:
        slopes = {f"coefficient_{each.name}": Holds.NUMBER for each in variables.regressors}
        return {"coefficient_intercept": Holds.TARGET} | slopes if slopes else {}

    def finish(self, local: LocalFit) -> Quantities:
        fit, sums, solution = local.fit, local.sums, local.solution
        if not fit.variables.regressors:
            return {}
        slopes = slice(1, 1 + len(fit.variables.regressors))
        found = np.einsum("cim,itm->ctm", contrasts(local), solution.coefficients)
        found[0] += sums.centre
        found[1:] = np.where(solution.pivots[slopes, None] == np.inf, np.nan, found[1:])
        # A coefficient may rest on a few faint rows that the prediction does not need.
        inverse = np.einsum("kim,km->im", solution.whitened[:, slopes] ** 2, 1 / solution.pivots)
        local.imprecise.append(sums.bounds([WEIGHT]) * inverse > 100 * fit.options.tol)
        return dict(zip(self.columns(fit.options, fit.variables), found * sums.unit, strict=True))

    def assemble(self, fit: Fit, queries: Queries, found: Quantities) -> Quantities:
        """Along a feature that is also a regressor, the curve rises by the coefficient too."""
        for each in fit.encoder.geometry.regressors:
            if (name := f"gradient_{each.name}") in found:
                found = found | {name: found[name] + found[f"coefficient_{each.name}"]}
        return found


def contrasts(local: LocalFit) -> np.ndarray:
    """Return each reported coefficient as a combination of the fit's: (columns, size, queries)."""
    fit, rows = local.fit, local.sums.rows
    signature, origins = fit.signature, fit.encoder.encoding.origins
    found = np.zeros((1 + len(signature.regressors), *local.solution.pivots.shape))
    found[0, 0] = 1
    for at, each in enumerate(fit.variables.regressors, 1):
        column = signature.directions[signature.regressors[at - 1]].start
        found[0, at] = -(rows[:, column] + origins.get(each.name, 0)) / fit.widths[column]
        found[at, at] = each.slope_unit / fit.widths[column]
    return found
